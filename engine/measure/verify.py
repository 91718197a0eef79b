"""Run in a new runtime's worker: does it really compute on the GPU, and get what the CPU gets?"""

import tempfile
from pathlib import Path

import numpy as np

from redkiln.engine.api.events import Loaded, Report
from redkiln.engine.backends.llamacpp.layout import check_layout
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.convert.shapes import MIX, SHAPES
from redkiln.engine.convert.synthetic import write_synthetic
from redkiln.engine.generation.standalone import open_backend
from redkiln.engine.hardware.detection import NO_GPU
from redkiln.engine.settings import Overrides

_PROMPT, _STEPS = list(range(300, 340)), list(range(300, 304))
_REINSTALL = "Install llama-cpp-python again on this PC, without pip's or uv's cache."
_TOLERANCE = 0.15  # of the logits' deviation; rounding gives about 0.04, and a wrong kernel about 1


def verify_runtime(settings: Overrides, report: Report) -> Loaded:
    """The reference takes the tokens one by one, so with `gpu=none` the CPU's two ways check each other."""
    check_layout()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "tiny.gguf"
        write_synthetic(path, "tiny-qwen3", SHAPES["tiny-qwen3"], MIX)
        with open_backend(path, {"engine": "llamacpp", "gpu": "none"}, report) as backend:
            expected = np.stack([*map(backend.step, _PROMPT + _STEPS)][len(_PROMPT) - 1 :])
        with open_backend(path, settings, report) as backend:
            found = np.stack([backend.prefill(_PROMPT), *map(backend.step, _STEPS)])
    is_right = (found - expected).std() < _TOLERANCE * expected.std()
    if backend.settings.gpu in NO_GPU:
        if not is_right:
            raise RedkilnError("Its results for a prompt differ from those for single tokens.", _REINSTALL)
    elif not backend.settings.gpu_layers:
        raise RedkilnError("It does not see the GPU.", "See `redkiln doctor`.")
    elif not is_right:
        raise RedkilnError(f"Its results on {backend.loaded.device} differ from the CPU's.", "Update the GPU driver.")
    return backend.loaded
