"""Open a model on the engine that suits it, and say why that one."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from redkiln.engine.backend import Backend
from redkiln.engine.events import Report, ignore_progress
from redkiln.engine.files.header import read_header
from redkiln.engine.placement import place
from redkiln.engine.settings import parse_settings


def open_backend(
    model: str | os.PathLike[str], settings: Mapping[str, Any] | None = None, report: Report = ignore_progress
) -> Backend:
    """Load the GGUF at `model` in this process. Use the result as a context manager."""
    from redkiln.engine.llamacpp.backend import LlamaCppBackend

    chosen = parse_settings(settings or {})
    return LlamaCppBackend(read_header(Path(model)), chosen, place(chosen), "", report)
