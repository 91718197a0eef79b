"""The synthetic models that a checkup times: a dense one and a hybrid mixture, cut down until they fit."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.common.units import GIB, size
from redkiln.engine.convert.shapes import MIX, SHAPES, Shape
from redkiln.engine.convert.synthetic import synthetic_header

ON_GPU = ("qwen3-8b", "qwen35-35b-a3b")
ON_CPU = ("tiny-qwen3", "tiny-qwen35moe")
_LARGEST_FILE = 7 * GIB
"""Writing and loading more would take minutes on a slow disk."""
_FEWEST_EXPERTS = 32
_LAYER_STEP = 4  # a hybrid repeats its kinds of layer in fours


@dataclass(frozen=True)
class TimedModel:
    name: str
    shape: Shape

    @property
    def file_bytes(self) -> int:
        return sum(tensor.size or 0 for tensor in synthetic_header(self.shape, MIX).tensors.values())

    @property
    def title(self) -> str:
        whole, shape = SHAPES[self.name], self.shape
        counts = {"layers": (shape.layers, whole.layers), "experts": (shape.experts, whole.experts)}
        cuts = [f"{kept} of {of} {what}" for what, (kept, of) in counts.items() if kept != of]
        return f"{self.name} ({', '.join(cuts)})" if cuts else self.name


def largest_within(name: str, limits: dict[str, int]) -> TimedModel:
    """`limits` are the bytes that the file may have, by the place that limits it."""
    place, limit = min(limits.items(), key=lambda entry: entry[1])
    for shape in _ever_smaller(SHAPES[name]):
        if (model := TimedModel(name, shape)).file_bytes <= min(limit, _LARGEST_FILE):
            return model
    cause = f"The smallest {name} takes {size(model.file_bytes)}, and {place} has room for {size(max(limit, 0))}."
    raise RedkilnError(cause, "Free some, and run the checkup again.")


def _ever_smaller(shape: Shape) -> Iterator[Shape]:
    """Experts go first: a token reads as many as before, so decoding does the same work."""
    yield shape
    while shape.experts > _FEWEST_EXPERTS:
        yield (shape := replace(shape, experts=shape.experts // 2))
    while shape.layers > _LAYER_STEP:
        yield (shape := replace(shape, layers=shape.layers - _LAYER_STEP))
