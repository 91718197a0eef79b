"""Some of a layer's experts, as one piece of memory that is cut into their planes."""

from collections.abc import Iterator

import torch

from redkiln.kernels.formats.matrix import Matrix
from redkiln.kernels.moe.routing import Experts


def _tensors(experts: Experts) -> Iterator[torch.Tensor]:
    for field in experts:
        planes = field.planes if isinstance(field, Matrix) else (field,)
        yield from (plane for plane in planes if isinstance(plane, torch.Tensor))


def as_words(experts: Experts) -> tuple[torch.Tensor, ...]:
    """Each plane and bias, as int32 with a row for each expert."""
    return tuple(plane.view(experts.gate.experts, -1).view(torch.int32) for plane in _tensors(experts))


def words_each(experts: Experts) -> int:
    return sum(plane.shape[1] for plane in as_words(experts))


def laid_out(like: Experts, count: int, memory: torch.Tensor) -> Experts:
    """Room for `count` such experts in `memory`, which is int32."""
    sizes = [count * plane.shape[1] for plane in as_words(like)]
    pieces = iter(memory[: sum(sizes)].split(sizes))

    def placed(plane: torch.Tensor | None) -> torch.Tensor | None:
        return None if plane is None else next(pieces).view(plane.dtype).view(-1, plane.shape[1])

    gate, up, down = (Matrix._make((*map(placed, one.planes), *one[4:])) for one in (like.gate, like.up, like.down))
    return Experts(gate, up, down, placed(like.gate_bias), placed(like.up_bias), placed(like.down_bias), like.GATING)
