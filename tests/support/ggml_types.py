"""What llama.cpp's own C code knows of a tensor type. The gguf package lacks the newest types."""

import ctypes

import numpy as np

from redkiln.engine.backends.llamacpp.library import ggml_function
from redkiln.presets.formats import tensor_types


class _Traits(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("block_weights", ctypes.c_int64),
        ("interleave", ctypes.c_int64),
        ("block_bytes", ctypes.c_size_t),
        ("is_quantised", ctypes.c_bool),
        ("to_float", ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)),
    )


def ggml_type(number):
    return ggml_function("ggml_get_type_traits", ctypes.POINTER(_Traits), ctypes.c_int)(number).contents


def dequantised(blocks, format_name):
    """The weights in some uint8 blocks, flat."""
    blocks, traits = np.ascontiguousarray(blocks), ggml_type(tensor_types()[format_name].number)
    if format_name == "F32":
        return blocks.view(np.float32).ravel()
    values = np.empty(blocks.size // traits.block_bytes * traits.block_weights, np.float32)
    traits.to_float(blocks.ctypes.data, values.ctypes.data, values.size)
    return values
