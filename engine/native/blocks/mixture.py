"""A mixture of experts. The routing never leaves the device."""

import torch
import triton.language as tl
from msgspec.structs import replace

from redkiln.engine.native.blocks.base import Chunk, Materials, Norms, Step, Update, flops_of
from redkiln.engine.native.blocks.feed_forward import FeedForwardBlock
from redkiln.engine.native.spec import FeedForward, Mixture
from redkiln.engine.native.weights import Half
from redkiln.kernels.expert_gemm import grouped_down, grouped_gate_up
from redkiln.kernels.expert_matvec import expert_down, expert_gate_up
from redkiln.kernels.routing import Experts, Routing, Sorted, route, sort_choices
from redkiln.kernels.rows import Rows
from redkiln.presets.preset import MatrixTile, Preset


def expert_tile(spec: Mixture, preset: Preset, tokens: int) -> MatrixTile:
    """A tile that is taller than an expert's share of the tokens would mostly multiply padding."""
    heights = (height for most, height in preset.expert_heights if tokens * spec.used <= most * spec.experts)
    return replace(preset.expert_gemm, tokens=min(next(heights, preset.expert_gemm.tokens), preset.expert_gemm.tokens))


class MixtureBlock:
    def __init__(self, spec: Mixture, materials: Materials) -> None:
        self._spec, gating = spec, tl.constexpr(spec.gating)
        self._routers = tuple(map(materials.matrix, ["ffn_gate_inp"] + ["ffn_gate_inp_shexp"] * spec.shared))
        self._router_bias = materials.floats("ffn_gate_inp.bias", spec.biases)
        if spec.fused:
            gate, up = (materials.matrix("ffn_gate_up_exps", Half(index, spec.width)) for index in (0, 1))
        else:
            gate, up = materials.matrix("ffn_gate_exps"), materials.matrix("ffn_up_exps")
        gate_bias, up_bias, down_bias = (
            materials.floats(f"ffn_{name}_exps.bias", spec.biases) for name in ("gate", "up", "down")
        )
        self._experts = Experts(gate, up, materials.matrix("ffn_down_exps"), gate_bias, up_bias, down_bias, gating)
        self._shared = (
            FeedForwardBlock(FeedForward(spec.width, spec.gating), materials, "_shexp") if spec.shared else None
        )
        shared = self._shared
        self._shared_expert = Experts(shared.gate, shared.up, shared.down, None, None, None, gating) if shared else None
        self.uses = torch.zeros(spec.experts, dtype=torch.int32, device=materials.weights.device)
        """How often decoding has chosen each expert."""

    @property
    def flops_per_token(self) -> int:
        return 2 * self._spec.used * flops_of(self._experts.gate)

    def decode(self, step: Step, norms: Norms) -> None:
        spec, preset, networks = self._spec, step.preset, (self._experts, self._shared_expert)
        assert norms.own is None
        shared_weights = step.tensor("shared weights") if spec.shared else None
        routing = Routing(
            step.tensor("experts", spec.used, kind=torch.int32), step.tensor("weights", spec.used), shared_weights
        )
        gated = (
            step.activation("gated", spec.used * spec.width),
            step.activation("shared", spec.width) if spec.shared else None,
        )
        scores = Rows(step.project(self._routers, preset.matvec_router), None)
        step.run(route, routing, scores, self._router_bias, self.uses, preset.routing)
        step.run(expert_gate_up, *gated, *networks, step.normed, routing, step.epsilon, preset.matvec_expert_gate_up)
        tiles = preset.matvec_expert_down, preset.quantise
        step.run(expert_down, step.residual, step.normed, norms.next, *networks, *gated, routing, *tiles)

    def prefill(self, chunk: Chunk, normed: Rows) -> list[Update]:
        spec, preset, arena, count = self._spec, chunk.preset, chunk.arena, chunk.count
        choices, tile = count * spec.used, expert_tile(spec, preset, count)
        shared_weights = arena.take(count, kind=torch.float32) if spec.shared else None
        routing = Routing(
            arena.take(count, spec.used, kind=torch.int32),
            arena.take(count, spec.used, kind=torch.float32),
            shared_weights,
        )
        by_expert = Sorted(arena.take(choices, kind=torch.int32), arena.take(spec.experts, kind=torch.int32))
        chunk.run(
            route,
            routing,
            chunk.multiply(self._routers, normed, torch.float32),
            self._router_bias,
            None,
            preset.routing,
        )
        chunk.run(sort_choices, by_expert, routing.experts, preset.rowwise)

        gated, results = (
            arena.take(choices, spec.width, kind=torch.float32),
            arena.rows(choices, self._experts.down.rows),
        )
        chunk.run(grouped_gate_up, gated, self._experts, normed, by_expert, tile)
        chunk.run(grouped_down, results, self._experts, chunk.rescaled(gated), routing.weights, by_expert, tile)
        if self._shared is None or shared_weights is None:
            return [Update(results)]
        ((shared, _),) = self._shared.prefill(chunk, normed)
        assert shared.scales is not None
        return [Update(results), Update(Rows(shared.scaled, shared.scales.mul_(shared_weights)))]
