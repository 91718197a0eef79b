"""Run in a worker: how fast its runtime can read the memory of the GPU, or of the PC."""

import ctypes
import statistics
import time
from contextlib import ExitStack
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p

import numpy as np
from gguf import GGMLQuantizationType

from redkiln.engine.backends.llamacpp.library import ggml_function
from redkiln.engine.backends.llamacpp.loading import choose_devices
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.common.units import MIB
from redkiln.engine.hardware.cpu import usable_cores
from redkiln.engine.hardware.placement import place
from redkiln.engine.settings import Settings

# Each matrix is larger than any Infinity Cache, and small enough for one Vulkan buffer.
_ROWS, _COLUMNS, _MATRICES_ON_GPU = 16_384, 4096, 4
_ROUNDS_ON_GPU = 8
"""In one graph, so that submitting it takes no share of the time."""
_TIMED_RUNS = 7
_DEVICE_TYPE_CPU = 0


class _ContextParameters(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


def measure_bandwidth(settings: Settings) -> float:
    """In GB/s."""
    gpu = place(settings).gpu
    if settings.engine == "triton":
        from redkiln.engine.backends.triton.device import (
            choose_target,  # imports torch, which llama.cpp's runtimes lack
        )
        from redkiln.engine.backends.triton.kernel_bench import read_ceiling

        return read_ceiling(choose_target(gpu).device) / 1e9
    device = next(iter(choose_devices([gpu] if gpu else [], settings)[0]), None)
    if gpu and not device:
        raise RedkilnError("It does not see the GPU.", "See `redkiln doctor`.")
    with ExitStack() as held:
        return _ggml_bytes_per_s(device.handle if device else None, settings.threads or usable_cores(), held) / 1e9


def _ggml_bytes_per_s(gpu: int | None, threads: int, held: ExitStack) -> float:
    """Float32 matrices times a vector: the operation of ggml that does least with each byte that it reads."""

    def made(name: str, *pointers: int | None, free: str = "") -> int:
        if not (result := ggml_function(name, c_void_p, *[c_void_p] * len(pointers))(*pointers)):
            raise RedkilnError(f"llama.cpp's {name} failed.", "Close other programs that use the GPU.")
        if free:
            held.callback(ggml_function(free, None, c_void_p), result)
        return int(result)

    device = gpu or ggml_function("ggml_backend_dev_by_type", c_void_p, c_int)(_DEVICE_TYPE_CPU)
    backend = made("ggml_backend_dev_init", device, None, free="ggml_backend_free")
    if not gpu:
        find = ggml_function("ggml_backend_reg_get_proc_address", c_void_p, c_void_p, c_char_p)
        set_threads = find(made("ggml_backend_dev_backend_reg", device), b"ggml_backend_set_n_threads")
        ctypes.CFUNCTYPE(None, c_void_p, c_int)(set_threads)(backend, threads)
    context = ggml_function("ggml_init", c_void_p, _ContextParameters)(_ContextParameters(MIB, None, True))
    held.callback(ggml_function("ggml_free", None, c_void_p), context)

    new_tensor = ggml_function("ggml_new_tensor_2d", c_void_p, c_void_p, c_int, c_int64, c_int64)
    count, rounds = (_MATRICES_ON_GPU, _ROUNDS_ON_GPU) if gpu else (2, 1)
    matrices = [new_tensor(context, GGMLQuantizationType.F32, _COLUMNS, _ROWS) for _ in range(count)]
    vector, graph = new_tensor(context, GGMLQuantizationType.F32, _COLUMNS, 1), made("ggml_new_graph", context)
    append = ggml_function("ggml_build_forward_expand", None, c_void_p, c_void_p)
    for matrix in matrices * rounds:
        append(graph, made("ggml_mul_mat", context, matrix, vector))
    made("ggml_backend_alloc_ctx_tensors", context, backend, free="ggml_backend_buffer_free")

    # Random data, because a card may compress zeros.
    piece = np.random.default_rng(0).random((_ROWS // 16, _COLUMNS), np.float32)
    upload = ggml_function("ggml_backend_tensor_set", None, c_void_p, c_void_p, c_size_t, c_size_t)
    upload(vector, piece.ctypes.data, 0, piece[0].nbytes)
    matrix_bytes = _ROWS * _COLUMNS * piece.itemsize
    for matrix in matrices:
        for offset in range(0, matrix_bytes, piece.nbytes):
            upload(matrix, piece.ctypes.data, offset, piece.nbytes)

    compute, times = ggml_function("ggml_backend_graph_compute", c_int, c_void_p, c_void_p), []
    for _ in range(1 + _TIMED_RUNS):
        started = time.perf_counter()
        if status := compute(backend, graph):
            raise RedkilnError(f"llama.cpp could not multiply a matrix (status {status}).")
        times.append(time.perf_counter() - started)
    return count * rounds * matrix_bytes / statistics.median(times[1:])  # the first run builds the shader
