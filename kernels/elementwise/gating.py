"""How a feed-forward network joins its gate and its up projection."""

from typing import Literal

import torch
import triton.language as tl

from redkiln.kernels.core.launch import Block, jit

Gating = Literal["swiglu", "geglu", "clamped swiglu"]


@jit
def sigmoid(values: Block) -> Block:
    # Clamped, so that the exponential of a large negative value stays finite.
    return 1.0 / (1.0 + tl.exp(tl.minimum(-values, 80.0)))


@jit
def silu(values: Block) -> Block:
    return values * sigmoid(values)


@jit
def gated(gate: Block, up: Block, GATING: tl.constexpr) -> Block:
    if GATING == "swiglu":
        return silu(gate) * up
    elif GATING == "geglu":
        return gate * sigmoid(1.5957691216057308 * gate * (1.0 + 0.044715 * gate * gate)) * up
    else:
        gate = tl.minimum(gate, 7.0)
        return gate * sigmoid(1.702 * gate) * (tl.minimum(tl.maximum(up, -7.0), 7.0) + 1.0)


def gated_reference(gate: torch.Tensor, up: torch.Tensor, gating: Gating) -> torch.Tensor:
    if gating == "swiglu":
        return torch.nn.functional.silu(gate) * up
    if gating == "geglu":
        return torch.nn.functional.gelu(gate, approximate="tanh") * up
    gate = gate.clamp(max=7)
    return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-7, 7) + 1)
