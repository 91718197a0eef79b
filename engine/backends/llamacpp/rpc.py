"""llama.cpp's RPC back end: using the devices that other PCs lend, and lending this one's."""

import ctypes
import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from redkiln.engine.backends.llamacpp.devices import Device, described
from redkiln.engine.backends.llamacpp.library import ggml_function, log
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.hardware.peers import LOST_PEER_EXIT_CODE, greet

LOOPBACK = "127.0.0.1"
"""The protocol has no authentication, and lets a client write to the lender's memory."""
_HANDLE, _TEXT, _SIZE = ctypes.c_void_p, ctypes.c_char_p, ctypes.c_size_t


def remote_devices(addresses: Sequence[str]) -> list[Device]:
    devices = []
    for number, address in enumerate(addresses, start=1):
        add_server = _rpc_function("ggml_backend_rpc_add_server", _HANDLE, _TEXT)
        ggml_function("ggml_set_abort_callback", _HANDLE, type(_on_abort))(_on_abort)
        greet(address)
        log.clear()
        if not (registry := add_server(address.encode())):
            raise log.failure(f"use the PC at {address}", "Run the same version of redkiln on both PCs.")
        count = ggml_function("ggml_backend_reg_dev_count", _SIZE, _HANDLE)(registry)
        for index in range(count):
            device = described(ggml_function("ggml_backend_reg_dev_get", _HANDLE, _HANDLE, _SIZE)(registry, index))
            # Not by its address, since a device's name goes into reports.
            devices.append(replace(device, description=f"remote {number}" + f".{index + 1}" * (count > 1)))
    return devices


def lend(devices: Sequence[Device], port: int, threads: int, cache: str | None) -> RedkilnError:
    """It returns only if it fails, with the cause."""
    start = _rpc_function("ggml_backend_rpc_start_server", None, _TEXT, _TEXT, _SIZE, _SIZE, _HANDLE)
    handles = (_HANDLE * len(devices))(*(device.handle for device in devices))
    log.clear()
    start(f"{LOOPBACK}:{port}".encode(), cache and os.fsencode(cache), threads, len(devices), handles)
    return log.failure(f"share on port {port}")


def _rpc_function(name: str, result: Any, *arguments: Any) -> Any:
    os.environ["GGML_RPC_NO_RDMA"] = "1"  # which would go around the tunnel
    if not (registry := ggml_function("ggml_backend_reg_by_name", _HANDLE, _TEXT)(b"RPC")):
        raise RedkilnError("This build of llama.cpp has no RPC, which talks to other PCs.", "Build it with GGML_RPC.")
    find = ggml_function("ggml_backend_reg_get_proc_address", _HANDLE, _HANDLE, _TEXT)
    return ctypes.CFUNCTYPE(result, *arguments)(find(registry, name.encode()))


def _leave_if_a_peer_was_lost(message: bytes) -> None:
    """llama.cpp aborts for that. An exit code says so, and dumps no core."""
    print(message.decode(errors="replace"), file=sys.stderr, flush=True)
    if b"RPC server" in message:
        os._exit(LOST_PEER_EXIT_CODE)


_on_abort = ctypes.CFUNCTYPE(None, _TEXT)(_leave_if_a_peer_was_lost)
