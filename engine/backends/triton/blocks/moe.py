"""A mixture of experts. The routing never leaves the device."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import torch
import triton.language as tl
from msgspec.structs import replace

from redkiln.engine.backends.triton.blocks.base import Chunk, LayerWeights, Norms, Routers, Step, Update, flops_of
from redkiln.engine.backends.triton.blocks.feed_forward import FeedForwardBlock
from redkiln.engine.backends.triton.blocks.stream_mixer import StreamMixerBlock
from redkiln.engine.backends.triton.expert_cache.cache import ExpertCache
from redkiln.engine.backends.triton.expert_cache.layer import CachedExperts
from redkiln.engine.backends.triton.weights import Half
from redkiln.engine.models.parts import FeedForward, Moe
from redkiln.kernels.elementwise.activation import Activation
from redkiln.kernels.elementwise.rows import Rows
from redkiln.kernels.formats.matrix import FLOAT_TYPES
from redkiln.kernels.matmul.matvec import project
from redkiln.kernels.matmul.router_scores import LateNorm
from redkiln.kernels.moe.expert_cache import Moves, admit_experts, admit_guesses, no_moves
from redkiln.kernels.moe.expert_gemm import grouped_down, grouped_gate_up
from redkiln.kernels.moe.expert_matvec import expert_down, expert_gate_up
from redkiln.kernels.moe.routing import Experts, Router, Routing, Sorted, route, sort_choices
from redkiln.presets.preset import MatrixTile, Preset


def expert_tile(spec: Moe, preset: Preset, tokens: int) -> MatrixTile:
    """A tile that is taller than an expert's share of the tokens would mostly multiply padding."""
    heights = (height for most, height in preset.expert_heights if tokens * spec.used <= most * spec.experts)
    height = min(next(heights, preset.expert_gemm.tokens), preset.expert_gemm.tokens)
    if height <= preset.short_expert_gemm.tokens:
        return replace(preset.short_expert_gemm, tokens=height)
    # With its area kept, each thread still decodes weights of its own.
    tile = preset.expert_gemm
    return replace(tile, tokens=height, rows=tile.rows * (tile.tokens // height))


def _read_experts(
    spec: Moe, weights: LayerWeights, biases: list[torch.Tensor | None], which: Sequence[int] | None
) -> Experts:
    """With None, all of them."""
    fused = [("ffn_gate_up_exps", Half(index, spec.width)) for index in (0, 1)]
    names = [*(fused if spec.fused else [("ffn_gate_exps", None), ("ffn_up_exps", None)]), ("ffn_down_exps", None)]
    if which is None:
        gate, up, down = (weights.matrix(name, half) for name, half in names)
    else:
        gate, up, down = (weights.source.experts(f"{weights.prefix}{name}.weight", half, which) for name, half in names)
        biases = [None if bias is None else bias[list(which)] for bias in biases]
    return Experts(gate, up, down, biases[0], biases[1], biases[2], tl.constexpr(spec.gating))


class _Guess(NamedTuple):
    """The experts that a layer is to fetch ahead."""

    layer: CachedExperts
    moves: Moves
    await_choice: Callable[[], None]


class MoeBlock:
    def __init__(self, spec: Moe, weights: LayerWeights, expert_cache: ExpertCache | None, layer: int) -> None:
        self._spec, gating = spec, tl.constexpr(spec.gating)
        self._routers = tuple(
            map(weights.matrix, ["ffn_gate_inp"] + ["ffn_gate_inp_shexp"] * (spec.shared and spec.gates_shared))
        )
        bias = weights.floats("exp_probs_b.bias" if spec.sigmoid else "ffn_gate_inp.bias", spec.sigmoid or spec.biases)
        scales = weights.floats("ffn_down_exps.scale", spec.scales_each)
        if spec.weight_scale != 1:
            scales = torch.full((spec.experts,), spec.weight_scale, device=weights.source.device)
        sigmoid, gates_shared = tl.constexpr(spec.sigmoid), tl.constexpr(spec.gates_shared)
        self._router = partial(Router, bias=bias, expert_scales=scales, SIGMOID=sigmoid, GATES_SHARED=gates_shared)
        biases = [weights.floats(f"ffn_{name}_exps.bias", spec.biases) for name in ("gate", "up", "down")]
        read = partial(_read_experts, spec, weights, biases)
        self._expert_cache, self._cached = expert_cache, expert_cache.add_layer(read, layer) if expert_cache else None
        self._source = self._cached or read(None)
        self._shared = (
            FeedForwardBlock(FeedForward(spec.width, spec.gating), weights, "_shexp") if spec.shared else None
        )
        shared = self._shared
        self._shared_expert = Experts(shared.gate, shared.up, shared.down, None, None, None, gating) if shared else None
        self.uses = torch.zeros(spec.experts, dtype=torch.int32, device=weights.source.device)
        """How often decoding has chosen each expert."""
        self._following: MoeBlock | None = None
        self._mixer: StreamMixerBlock | None = None
        self._scored_before: Routers | None = None

    @property
    def _experts(self) -> Experts:
        return self._source.cache if isinstance(self._source, CachedExperts) else self._source

    def hand_over_routers(self, place: int) -> Routers | None:
        """None where the choice depends on the norm, which no program of the block before knows."""
        if self._spec.sigmoid or self._spec.biases or any(one.format not in FLOAT_TYPES for one in self._routers):
            return None
        self._scored_before = Routers(self._routers, place)
        return self._scored_before

    def guess_for(self, following: "MoeBlock", mixer: StreamMixerBlock | None) -> None:
        """`following` comes next, with no work for the host in between. `mixer` makes its input."""
        if all(block._cached and block._cached.records is not None for block in (self, following)):
            self._following, following._mixer = following, mixer

    @property
    def flops_per_token(self) -> int:
        return 2 * self._spec.used * flops_of(self._experts.gate)

    def decode(self, step: Step, norms: Norms) -> None:
        assert norms.own is None
        self.decode_into(step.residual, norms.next, step, step.normed, step.normed)

    def decode_into(
        self, out: torch.Tensor, next_norm: torch.Tensor | None, step: Step, x: Activation, for_router: Activation
    ) -> None:
        """With a `next_norm`, `out` is the residual. With none it gets the result alone."""
        spec, preset, networks = self._spec, step.preset, (self._experts, self._shared_expert)
        shared_weights = step.tensor("shared weights") if spec.shared else None
        routing = Routing(
            step.tensor("experts", spec.used, kind=torch.int32), step.tensor("weights", spec.used), shared_weights
        )
        gated = (
            step.activation("gated", spec.used * spec.width),
            step.activation("shared", spec.width) if spec.shared else None,
        )
        ahead = self._following._guess(step, for_router) if self._following else None
        router = self._scored(step, for_router)
        if routes_apart := bool(self._cached or spec.sigmoid):
            step.run(route, routing, router, preset.routing)
        if self._cached:
            self._fetch(step, routing, ahead)
        tile, unrouted = preset.matvec_expert_gate_up, None if routes_apart else router
        step.run(expert_gate_up, *gated, *networks, x, routing, step.epsilon, tile, unrouted)
        if ahead:
            ahead.await_choice()  # it reads what the next launch overwrites
        tiles, normed = (preset.matvec_expert_down, preset.quantise), None if next_norm is None else step.normed
        step.run(expert_down, out, normed, next_norm, *networks, *gated, routing, *tiles)

    def _scored(self, step: Step, x: Activation) -> Router:
        if self._scored_before is None:
            return self._router(Rows(step.project(self._routers, step.preset.matvec_router, x), None), uses=self.uses)
        norm = LateNorm(x.squares, tl.constexpr(x.squares.shape[1]), tl.constexpr(step.epsilon))
        return self._router(Rows(step.scores(self._scored_before).sums, None), uses=self.uses, late_norm=norm)

    def _guess(self, step: Step, earlier: Activation) -> _Guess | None:
        """A layer changes the residual little, so this router's scores for the `earlier` layer's input are a guess."""
        assert self._expert_cache and self._cached
        spec, preset, cache = self._spec, step.preset, self._expert_cache
        if not (most := min(cache.guesses, spec.used) * len(step.residual)):
            return None
        with cache.link.beside():
            scores, guesses = (
                step.tensor("guessed scores", spec.experts),
                step.tensor("guesses", spec.used, kind=torch.int32),
            )
            likely = Routing(guesses, step.tensor("guessed weights", spec.used), None)
            moves = step.buffer(("guessed moves", most), lambda: no_moves(most, scores.device))
            x = self._mixer.peek(step) if self._mixer else earlier
            step.run(project, scores, self._routers[:1], x, step.epsilon, preset.matvec_router)
            step.run(route, likely, self._router(Rows(scores, None), uses=None), preset.routing)
            step.run(admit_guesses, guesses, moves, self._cached.residency, preset.expert_admission)
        return _Guess(self._cached, moves, cache.link.mark())

    def _fetch(self, step: Step, routing: Routing, ahead: _Guess | None) -> None:
        """The link goes from this layer's misses straight on to the next one's guesses, while this computes."""
        assert self._expert_cache and self._cached
        cached, preset, link = self._cached, step.preset, self._expert_cache.link
        moves = step.buffer("moves", lambda: no_moves(routing.experts.numel(), cached.device))
        step.run(admit_experts, routing, moves, cached.residency, preset.expert_admission)
        cached.admit(moves, step.run, preset.expert_fetch)
        if ahead:
            ahead.layer.admit_beside(link, ahead.moves, step.run, preset.expert_fetch_ahead)

    def prefill(self, chunk: Chunk, normed: Rows, for_router: Rows | None = None) -> list[Update]:
        spec, preset, arena, count = self._spec, chunk.preset, chunk.arena, chunk.count
        choices, tile = count * spec.used, expert_tile(spec, preset, count)
        shared_weights = arena.take(count, kind=torch.float32) if spec.shared else None
        routing = Routing(
            arena.take(count, spec.used, kind=torch.int32),
            arena.take(count, spec.used, kind=torch.float32),
            shared_weights,
        )
        by_expert = Sorted(arena.take(choices, kind=torch.int32), arena.take(spec.experts, kind=torch.int32))
        scores = chunk.multiply(self._routers, for_router or normed, torch.float32)
        chunk.run(route, routing, self._router(scores, uses=None), preset.routing, chunk.filled)
        chunk.run(sort_choices, by_expert, routing.experts, preset.rowwise)

        gated, results = (
            arena.take(choices, spec.width, kind=torch.float32),
            arena.rows(choices, self._experts.down.rows),
        )
        waves: Iterable[tuple[Experts, torch.Tensor | None]] = [(self._experts, None)]
        if self._expert_cache and self._cached:
            waves = self._expert_cache.streamer.waves(self._cached, by_expert, chunk.run, preset.expert_streaming)
            gated.zero_()  # all rows are rescaled after each wave
        mark = arena.used
        for experts, slots in waves:
            arena.used, held = mark, by_expert._replace(slots=slots)
            chunk.run(grouped_gate_up, gated, experts, normed, held, tile)
            chunk.run(grouped_down, results, experts, chunk.rescaled(gated), routing.weights, held, tile)
        if self._shared is None or shared_weights is None:
            return [Update(results)]
        ((shared, _),) = self._shared.prefill(chunk, normed)
        assert shared.scales is not None
        return [Update(results), Update(Rows(shared.scaled, shared.scales.mul_(shared_weights)))]
