"""What a vision projector adds to a model's needs."""

from pathlib import Path

from msgspec.structs import replace

from redkiln.engine.api.events import MemoryPlan
from redkiln.engine.common.units import MIB
from redkiln.engine.gguf.header import Header, read_header
from redkiln.engine.memory.needs import Footprint
from redkiln.engine.memory.offload import Offload
from redkiln.engine.settings import EngineName, Settings
from redkiln.presets.preset import Preset

_USUAL_MERGE = 2
_PIXEL_COPIES = 256 * MIB
"""Of one image, while it is scaled and cut."""


class FootprintWithProjector(Footprint):
    """With none, unless `settings` have vision on."""

    projector_in_ram = False

    def __init__(self, header: Header, engine: EngineName, settings: Settings, preset: Preset) -> None:
        super().__init__(header, engine, settings, preset)
        path = settings.projector if settings.vision and engine == "llamacpp" else None
        self._projector_bytes = projector_bytes(read_header(Path(path)), settings.image_tokens) if path else 0

    def plan(self, context: int, gpu_layers: int | None, offload: Offload | None = None) -> MemoryPlan:
        plan = super().plan(context, gpu_layers, offload)
        if not self._projector_bytes:
            return plan
        if gpu_layers == 0 or self.projector_in_ram:
            return replace(plan, host=plan.host + _PIXEL_COPIES + self._projector_bytes)
        return replace(plan, host=plan.host + _PIXEL_COPIES, projector=self._projector_bytes)


def projector_bytes(header: Header, image_tokens: int) -> int:
    def number(key: str, default: int = 0) -> int:
        return value if type(value := header.metadata.get(f"clip.vision.{key}")) is int and value > 0 else default

    patches = (number("image_size") // number("patch_size", 14)) ** 2
    if "v.position_embd.weight" not in header.tensors or number("spatial_merge_size") or not patches:
        patches = max(patches, image_tokens * number("spatial_merge_size", _USUAL_MERGE) ** 2)
    per_patch = 6 * number("embedding_length") + 2 * number("feed_forward_length") + 9 * number("patch_size") ** 2
    return header.file_bytes + 4 * patches * per_patch
