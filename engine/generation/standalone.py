"""The Python API: a model in the caller's own process."""

import os
from collections.abc import Mapping
from typing import Any

from redkiln.engine.api.events import Report, ignore_progress
from redkiln.engine.backends.opening import open_model
from redkiln.engine.generation.sequence import Backend


def open_backend(
    model: str | os.PathLike[str], settings: Mapping[str, Any] | None = None, report: Report = ignore_progress
) -> Backend:
    """Load the GGUF at `model` in this process. Use the result as a context manager.

    One process can hold only one runtime, so `engine = "auto"` runs no race here: it takes the Triton
    engine where that supports the model, fits and passes its self-check, and llama.cpp otherwise.
    """
    return Backend(open_model(model, settings or {}, report))
