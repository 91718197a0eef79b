"""RoPE's table of cosines and sines, with the file's scaling applied."""

import math

import torch

from redkiln.engine.models.parts import Attention, Rope


def rotation_table(rope: Rope, rotary: int, positions: int, divisors: torch.Tensor | None) -> torch.Tensor:
    """float32 [positions, 2, rotary / 2]. Angles are float64: float32 loses them late in a long context."""
    pairs = torch.arange(rotary // 2, dtype=torch.float64)
    frequencies = rope.base ** (-2 * pairs / rotary)
    if divisors is not None and not divisors.is_meta:
        frequencies /= divisors.cpu()
    slowed, magnitude = torch.ones_like(pairs), rope.magnitude
    if rope.scaling == "yarn":
        # Pairs that turn often within the original context keep their speed.
        def pair_turning(turns: float) -> float:
            return rotary * math.log(rope.original_context / (2 * math.pi * turns)) / (2 * math.log(rope.base))

        first, last = pair_turning(rope.fast_turns), pair_turning(rope.slow_turns)
        if rope.truncates:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, rotary - 1)
        slowed = ((pairs - first) / max(last - first, 1e-3)).clamp(0, 1)
        magnitude *= 1 + 0.1 * math.log(max(rope.factor, 1))
    angles = torch.outer(
        torch.arange(positions, dtype=torch.float64), frequencies * (1 - slowed + slowed / rope.factor)
    )
    return torch.stack([(magnitude * wave(angles)).float() for wave in (torch.cos, torch.sin)], dim=1)


def query_scales(attention: Attention, positions: int) -> torch.Tensor:
    contexts = torch.arange(positions) // attention.rope.original_context
    return 1 + attention.temperature * contexts.log1p()
