"""llama.cpp's CPU threads. Without a pool, a build that lacks OpenMP starts them anew for each part of a step."""

import ctypes
from typing import Any

from redkiln.engine.backends.llamacpp.library import ggml_function
from redkiln.engine.common.errors import RedkilnError

_MOST_THREADS = 512
_CPU_DEVICE = 0
_HANDLE = ctypes.c_void_p


class _Parameters(ctypes.Structure):
    _fields_ = (
        ("cpumask", ctypes.c_bool * _MOST_THREADS),
        ("n_threads", ctypes.c_int),
        ("prio", ctypes.c_int),
        ("poll", ctypes.c_uint32),
        ("strict_cpu", ctypes.c_bool),
        ("paused", ctypes.c_bool),
    )


class ThreadPool:
    def __init__(self, threads: int, has_work: bool) -> None:
        """Threads poll for work as in llama.cpp's own programs, but sleep where the GPU runs the whole model."""
        parameters = _Parameters()
        ggml_function("ggml_threadpool_params_init", None, ctypes.POINTER(_Parameters), ctypes.c_int)(
            parameters, threads
        )
        parameters.poll *= has_work
        self._handle = _cpu_function("ggml_threadpool_new", _HANDLE, ctypes.POINTER(_Parameters))(parameters)
        if not self._handle:
            raise RedkilnError(f"llama.cpp could not start {threads} threads.", "Use fewer with --set threads=N.")

    def attach(self, context: Any) -> None:
        ggml_function("llama_attach_threadpool", None, _HANDLE, _HANDLE, _HANDLE)(context, self._handle, None)

    def close(self) -> None:
        """After the contexts that it was attached to: they remember it."""
        _cpu_function("ggml_threadpool_free", None, _HANDLE)(self._handle)


def _cpu_function(name: str, result: Any, *arguments: Any) -> Any:
    """Through ggml's registry, since a build may load its CPU code as a library of its own."""
    device = ggml_function("ggml_backend_dev_by_type", _HANDLE, ctypes.c_int)(_CPU_DEVICE)
    registry = ggml_function("ggml_backend_dev_backend_reg", _HANDLE, _HANDLE)(device)
    find = ggml_function("ggml_backend_reg_get_proc_address", _HANDLE, _HANDLE, ctypes.c_char_p)
    return ctypes.CFUNCTYPE(result, *arguments)(find(registry, name.encode()))
