"""What a block is built from, and what it is given to run with."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, NamedTuple, Protocol, TypeVar

import torch

from redkiln.engine.backends.triton.weights import Half, WeightSource
from redkiln.engine.models.parts import Rope
from redkiln.engine.models.spec import SHORT_CHUNK, SPLIT_FLOATS
from redkiln.kernels.core.launch import Runner, ceil_div
from redkiln.kernels.elementwise.activation import Activation, NormedUpdate, add_normed, empty_activation
from redkiln.kernels.elementwise.rows import Rows, rescale_rows
from redkiln.kernels.formats.matrix import Matrix
from redkiln.kernels.matmul.dequantise import dequantise
from redkiln.kernels.matmul.gemm import gemm, vendor_gemm
from redkiln.kernels.matmul.matvec import add_residual, project
from redkiln.kernels.matmul.router_scores import Scores
from redkiln.kernels.matmul.split_gemm import split_gemm
from redkiln.kernels.streams.mixer import Streams
from redkiln.presets.preset import MatvecTile, Preset

Buffer = TypeVar("Buffer")

LAUNCH_FLOPS = 1e12
"""A home GPU also draws the desktop, and its driver resets it after a long launch."""
_ALIGNMENT = 256
_KEPT_VIEWS = 128


@dataclass(frozen=True)
class LayerWeights:
    """One layer's weights, under their short names."""

    source: WeightSource
    prefix: str
    epsilon: float
    capacity: int
    kv_type: str
    rotations: Callable[[Rope, int], torch.Tensor]

    def matrix(self, name: str, half: Half | None = None) -> Matrix:
        return self.source.matrix(f"{self.prefix}{name}.weight", half)

    def floats(self, name: str, if_present: bool = True) -> Any:
        return self.source.floats(self.prefix + name) if if_present else None


class Routers(NamedTuple):
    """A mixture's, for the block before it to apply."""

    matrices: tuple[Matrix, ...]
    place: int
    """In a step's `score_sums`."""


class Norms(NamedTuple):
    own: torch.Tensor | None
    """Of a block's result, before that joins the residual."""
    next: torch.Tensor
    residual_scale: torch.Tensor | None = None
    """A factor on the residual, where `own` has it too."""
    routers: Routers | None = None


class Update(NamedTuple):
    """What a block adds to a chunk's residual."""

    rows: Rows
    bias: torch.Tensor | None = None


@dataclass
class Step:
    """A decode step. Its buffers are made at their first use and then stay, so a graph can replay it."""

    run: Runner
    preset: Preset
    epsilon: float | None
    """None where mixers take the place of norms."""
    length: torch.Tensor
    residual: torch.Tensor
    normed: Activation
    queue: torch.Tensor
    """The persistent kernel's."""
    snapshots: torch.Tensor | None = None
    """The model's recurrent state after each token but the last."""
    layer_embeddings: torch.Tensor | None = None
    streams: Streams | None = None
    score_sums: dict[int, torch.Tensor] = field(default_factory=dict)
    _buffers: dict[Hashable, Any] = field(default_factory=dict)

    def buffer(self, key: Hashable, make: Callable[[], Buffer]) -> Buffer:
        if key not in self._buffers:
            self._buffers[key] = make()
        kept: Buffer = self._buffers[key]
        return kept

    def tensor(self, role: str, *sizes: int, kind: torch.dtype = torch.float32) -> torch.Tensor:
        shape = len(self.residual), *sizes
        return self.buffer((role, shape), lambda: torch.zeros(shape, dtype=kind, device=self.residual.device))

    def activation(self, role: str, columns: int) -> Activation:
        return self.buffer((role, columns), lambda: empty_activation(len(self.residual), columns, self.residual.device))

    def project(self, matrices: tuple[Matrix, ...], tile: MatvecTile, x: Activation | None = None) -> torch.Tensor:
        out = self.tensor("projected", sum(matrix.rows for matrix in matrices))
        self.run(project, out, matrices, x or self.normed, self.epsilon, tile)
        return out

    def scores(self, routers: Routers) -> Scores:
        return Scores(self.score_sums[routers.place], routers.matrices)

    def finish(
        self, matrix: Matrix, x: Activation, norms: Norms, tile: MatvecTile, bias: torch.Tensor | None = None
    ) -> None:
        """A block's last product, into the residual and on through the next norm."""
        residual, quantise = self.residual, self.preset.quantise
        if norms.own is None:
            scores = self.scores(norms.routers) if norms.routers else None
            self.run(add_residual, residual, self.normed, norms.next, matrix, x, tile, quantise, bias, scores)
        else:
            assert bias is None
            update = self.tensor("update", matrix.rows)
            self.run(project, update, (matrix,), x, None, self.preset.matvec_qkv)
            self.add_normed((update,), norms)

    def add_normed(
        self, results: tuple[torch.Tensor, ...], norms: Norms, own: tuple[torch.Tensor, ...] | None = None
    ) -> None:
        assert norms.own is not None and self.epsilon is not None
        update = NormedUpdate(results, own, norms.own, norms.residual_scale)
        self.run(add_normed, self.residual, self.normed, norms.next, update, self.epsilon, self.preset.quantise)


class Arena:
    """Prefill's scratch, in one piece that every block uses from its start. The spec gives its size."""

    def __init__(self, memory: torch.Tensor) -> None:
        self.used, self.size = 0, len(memory)
        """So many bytes are taken, and so many may be."""
        # Making a view takes microseconds, and every layer asks for the same ones.
        self._view = lru_cache(_KEPT_VIEWS)(partial(_view, memory))

    def take(self, *shape: int, kind: torch.dtype = torch.float16) -> torch.Tensor:
        start, size = self.used, math.prod(shape) * kind.itemsize
        assert start + size <= self.size, "a block takes more scratch than its spec declares"
        self.used += ceil_div(size, _ALIGNMENT) * _ALIGNMENT
        return self._view(start, size, shape, kind)

    def rows(self, count: int, columns: int) -> Rows:
        return Rows(self.take(count, columns), self.take(count, kind=torch.float32))


def _view(memory: torch.Tensor, start: int, size: int, shape: tuple[int, ...], kind: torch.dtype) -> torch.Tensor:
    return memory[start : start + size].view(kind).view(shape)


@dataclass(frozen=True)
class Chunk:
    """Some tokens of the prompt, and perhaps padding after them. Kernels read its extent from the device."""

    run: Runner
    preset: Preset
    arena: Arena
    start: int
    """`length` as far as the host knows it. In a graph, that is 0."""
    length: torch.Tensor
    """The tokens before it."""
    filled: torch.Tensor
    """How many of its `count` tokens are no padding."""
    residual: torch.Tensor
    launch_flops: float = LAUNCH_FLOPS
    layer_embeddings: torch.Tensor | None = None
    streams: Streams | None = None

    @property
    def count(self) -> int:
        return len(self.residual)

    def last_rows(self, rows: torch.Tensor, count: int) -> torch.Tensor:
        """Those before the padding, of `rows` whose last ones are its tokens'."""
        end = len(rows) - self.count
        return rows.index_select(0, torch.arange(end - count, end, device=rows.device) + self.filled)

    @property
    def is_short(self) -> bool:
        return self.count <= SHORT_CHUNK

    def split_scratch(self) -> torch.Tensor:
        """For one launch of a short chunk."""
        mark, scratch = self.arena.used, self.arena.take(SPLIT_FLOATS, kind=torch.float32)
        self.arena.used = mark
        return scratch

    def multiply(self, matrices: Sequence[Matrix], x: Rows, kind: torch.dtype = torch.float16) -> Rows:
        preset, widths = self.preset, [matrix.rows for matrix in matrices]
        out = self.arena.take(self.count, sum(widths), kind=kind)
        if self.is_short:
            tiling = preset.short_gemm, preset.short_chunk_programs
            self.run(split_gemm, out, tuple(matrices), x.scaled, self.split_scratch(), *tiling)
            return Rows(out, x.scales)
        if kind == torch.float32:  # a router's or a mixer's few rows, which fill the GPU only together
            self.run(split_gemm, out, tuple(matrices), x.scaled, out.new_empty(1), preset.short_gemm, 1)
            return Rows(out, x.scales)
        for matrix, columns in zip(matrices, out.split(widths, dim=1), strict=True):
            if matrix.rows <= preset.gemm.rows:
                self.run(gemm, columns, matrix, x.scaled, preset.short_gemm)
            elif preset.prefill_gemm == "triton" or self.count <= preset.longest_fused_chunk:
                self.run(gemm, columns, matrix, x.scaled, preset.gemm)
            else:
                mark, weights = self.arena.used, self.arena.take(matrix.rows, matrix.columns)
                self.run(dequantise, weights, matrix, preset.dequantise)
                self.run(vendor_gemm, columns, weights, x.scaled)
                self.arena.used = mark
        return Rows(out, x.scales)

    def rescaled(self, values: torch.Tensor) -> Rows:
        out = self.arena.rows(*values.shape)
        self.run(rescale_rows, out, values, self.preset.rowwise)
        return out


class Block(Protocol):
    def decode(self, step: Step, norms: Norms) -> None: ...

    def prefill(self, chunk: Chunk, normed: Rows) -> list[Update]: ...

    @property
    def flops_per_token(self) -> int:
        """Of its largest product."""
        ...


def flops_of(*matrices: Matrix) -> int:
    return 2 * max(matrix.rows * matrix.columns for matrix in matrices)
