"""RoPE's table of cosines and sines, with the file's scaling applied."""

import math

import torch

from redkiln.engine.native.spec import Rope

_YARN_FAST_TURNS, _YARN_SLOW_TURNS = 32, 1


def rotation_table(rope: Rope, rotary: int, positions: int, divisors: torch.Tensor | None) -> torch.Tensor:
    """float32 [positions, 2, rotary / 2]. Angles are float64: float32 loses them late in a long context."""
    pairs = torch.arange(rotary // 2, dtype=torch.float64)
    frequencies = rope.base ** (-2 * pairs / rotary)
    if divisors is not None:
        frequencies /= divisors.cpu()
    slowed, magnitude = torch.ones_like(pairs), rope.magnitude
    if rope.scaling == "yarn":
        # Pairs that turn often within the original context keep their speed.
        def pair_turning(turns: int) -> float:
            return rotary * math.log(rope.original_context / (2 * math.pi * turns)) / (2 * math.log(rope.base))

        first = max(0, math.floor(pair_turning(_YARN_FAST_TURNS)))
        last = min(rotary - 1, math.ceil(pair_turning(_YARN_SLOW_TURNS)))
        slowed = ((pairs - first) / max(last - first, 1e-3)).clamp(0, 1)
        magnitude *= 1 + 0.1 * math.log(max(rope.factor, 1))
    angles = torch.outer(
        torch.arange(positions, dtype=torch.float64), frequencies * (1 - slowed + slowed / rope.factor)
    )
    return torch.stack([(magnitude * wave(angles)).float() for wave in (torch.cos, torch.sin)], dim=1)
