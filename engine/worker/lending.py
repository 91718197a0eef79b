"""The worker's side of `redkiln share`."""

import errno
import socket
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress

from redkiln.engine.backends.llamacpp.devices import cpu_device
from redkiln.engine.backends.llamacpp.loading import choose_devices
from redkiln.engine.backends.llamacpp.rpc import LOOPBACK, lend
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.hardware.cpu import usable_cores
from redkiln.engine.hardware.peers import greet
from redkiln.engine.hardware.placement import place
from redkiln.engine.settings import parse_settings
from redkiln.engine.worker.messages import Share, Sharing
from redkiln.engine.worker.serving import Send


def share(job: Share, send: Send) -> None:
    settings = parse_settings(job.settings)
    devices, notes = choose_devices(place(settings).gpus, settings)
    if notes:
        raise RedkilnError("This build of llama.cpp cannot use the GPU.", "Run `redkiln setup`, or use --set gpu=none.")
    devices, port = devices or [cpu_device()], _free_port(job.port)
    lending = ThreadPoolExecutor(1).submit(lend, devices, port, settings.threads or usable_cores(), job.cache)
    while not wait([lending], timeout=0.05).done:
        with suppress(RedkilnError):  # it does not listen yet
            greet(address := f"{LOOPBACK}:{port}")
            send(Sharing(address, tuple(device.title for device in devices)))
            break
    raise lending.result()


def _free_port(wanted: int) -> int:
    """llama.cpp does not say why it cannot listen, nor which port it was given for 0."""
    try:
        with socket.create_server((LOOPBACK, wanted)) as trial:
            return int(trial.getsockname()[1])
    except OSError as error:
        why = "another program uses it" if error.errno == errno.EADDRINUSE else error.strerror
        raise RedkilnError(f"Cannot listen on port {wanted}: {why}.", "Choose another with --port.") from error
