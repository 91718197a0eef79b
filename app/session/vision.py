"""What a load needs so that its model can read images."""

from pathlib import Path

from redkiln.app.library.local.headers import local_header
from redkiln.app.library.local.projectors import find_projector, named_projector
from redkiln.app.library.local.store import LocalModel
from redkiln.engine.api.errors import NoVision
from redkiln.engine.api.events import Loaded, ReloadedForImages
from redkiln.engine.hardware.placement import place
from redkiln.engine.runtimes.routes import find_routes
from redkiln.engine.settings import Overrides, parse_settings


def vision_overrides(model: LocalModel, asked: Overrides, is_needed: bool, may_come: bool = True) -> Overrides:
    """To lay over `asked`. Where no image is needed but one `may_come`, the plan counts the projector if it fits."""
    settings, path = parse_settings(asked), Path(model.path)
    if settings.vision is False and is_needed:
        raise NoVision("The setting vision is off, so no image is read.", "Use --set vision=auto, or send text alone.")
    is_needed = is_needed or bool(settings.vision)
    if settings.vision is False or not (is_needed or may_come):
        return {"projector": "auto"} if settings.projector else {}
    if not (projector := named_projector(path, settings.projector) if settings.projector else find_projector(path)):
        if not is_needed:
            return {}
        fix = "Choose a model with vision. If this one has it, put its mmproj file beside it, or pull it again."
        raise NoVision(f"{model.short_name} cannot read images: it came with no projector.", fix)
    return {"projector": str(projector)} | ({"vision": True} if is_needed else {})


def require_vision(model: LocalModel, asked: Overrides) -> None:
    settings = parse_settings(asked, vision_overrides(model, asked, is_needed=True))
    find_routes(local_header(Path(model.path)), settings, place(settings))


def describe_reload(before: Loaded, after: Loaded) -> ReloadedForImages:
    if before.engine == "triton":
        message = "The model has moved from the Triton engine to llama.cpp, which alone reads images."
    else:
        message = "The model was loaded again, with room for the projector that reads images."
    if (context := after.settings.context) != before.settings.context:
        message += f" The context is now {context:,} tokens."
    return ReloadedForImages(message)
