"""Load a model in this process, on the first engine that takes it."""

import dataclasses
import os
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from redkiln.engine.api.backend import Model
from redkiln.engine.api.events import Progress, Report
from redkiln.engine.backends.choice import choose_engines, without_triton
from redkiln.engine.common.errors import DoesNotFit, RedkilnError
from redkiln.engine.gguf.header import Header, read_header
from redkiln.engine.hardware.placement import Placement, place
from redkiln.engine.hardware.variables import variables_in
from redkiln.engine.memory.needs import draft_model_settings
from redkiln.engine.models.refusals import Unsupported
from redkiln.engine.settings import Settings, parse_settings
from redkiln.presets.variables import UNSET


def open_model(path: str | os.PathLike[str], overrides: Mapping[str, Any], report: Report) -> Model:
    settings = parse_settings(overrides)
    for name, value in settings.env.items():
        if variables_in(os.environ).get(name, UNSET) != value:
            raise RedkilnError(f"{name} is read at start-up, so it cannot change now.", "Set it before Python starts.")
    header, placement = read_header(Path(path)), place(settings)
    model = _open(header, settings, placement, report)
    if model.settings.speculation == "model":
        try:
            model.draft_model = _open_draft_model(model, settings, placement, report)
        except BaseException:
            model.close()
            raise
    return model


def _open_draft_model(model: Model, asked: Settings, placement: Placement, report: Report) -> Model:
    """On the model's engine: one process can hold only one."""
    assert model.settings.draft_model
    settings = replace(draft_model_settings(asked), engine=model.loaded.engine, context=model.context, gpu_layers=None)
    settings = replace(settings, vision=False, remote=(), gpu=asked.gpu and asked.gpu.partition(",")[0])
    placement = dataclasses.replace(placement, others=())
    if model.loaded.engine == "llamacpp" and not model.settings.gpu_layers:
        settings = replace(settings, gpu_layers=0)

    def titled(progress: Progress) -> None:
        report(replace(progress, stage=f"Draft model: {progress.stage}"))

    return _open(read_header(Path(model.settings.draft_model)), settings, placement, titled)


def _open(header: Header, settings: Settings, placement: Placement, report: Report) -> Model:
    choice = choose_engines(header, settings, placement)
    if "triton" in choice.engines:
        try:
            return _open_triton(
                header, settings, placement, choice.reason or "it supports this card and this model", report
            )
        except (Unsupported, DoesNotFit) as refusal:
            if "llamacpp" not in choice.engines:
                raise
            choice = without_triton(refusal)
    from redkiln.engine.backends.llamacpp.model import LlamaCppModel

    return LlamaCppModel(header, settings, placement, choice.reason, report)


def _open_triton(header: Header, settings: Settings, placement: Placement, reason: str, report: Report) -> Model:
    if missing := [name for name in ("torch", "triton") if find_spec(name) is None]:
        raise Unsupported(f"needs {' and '.join(missing)} to be installed")
    report(Progress("Starting torch and Triton"))
    from redkiln.engine.backends.triton.model import TritonModel

    return TritonModel(header, settings, placement, reason, report)
