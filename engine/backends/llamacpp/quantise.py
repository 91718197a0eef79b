"""llama.cpp's quantiser."""

import ctypes
import locale
import os
import sys
from pathlib import Path

from redkiln.engine.backends.llamacpp.library import llama, log
from redkiln.engine.common.storage import replacing
from redkiln.engine.hardware.cpu import usable_cores


def quantise_file(source: Path, target: Path, quant: str) -> None:
    """Rewrite `source` in `quant`. To F32 this expands a quantised file exactly."""
    parameters = llama.llama_model_quantize_default_params()
    parameters.ftype = getattr(llama, "LLAMA_FTYPE_ALL_F32" if quant == "F32" else f"LLAMA_FTYPE_MOSTLY_{quant}")
    parameters.nthread = usable_cores()
    parameters.allow_requantize = quant == "F32"
    if sys.platform == "win32":  # llama.cpp reads a path as UTF-8, but writes to one in the C runtime's encoding
        locale.setlocale(locale.LC_CTYPE, ".UTF-8")
    log.clear()
    with replacing(target) as aside:
        if llama.llama_model_quantize(os.fsencode(source), os.fsencode(aside), ctypes.byref(parameters)):
            raise log.failure(f"quantise to {quant}")
