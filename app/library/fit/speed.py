"""An estimate of the decode rate, which is bound by reading the weights once for each token."""

import statistics
from collections.abc import Sequence

import psutil

from redkiln.engine.gguf.header import Header
from redkiln.engine.hardware.gpu import Gpu
from redkiln.engine.memory.planner import Choice
from redkiln.engine.memory.traffic import token_traffic

RAM_GB_PER_S = 60
"""Assumed, as the system does not tell: two channels, between DDR4 and DDR5."""
_CORE_GB_PER_S, _DISK_GB_PER_S = 8, 2
_SHARE_OF_PEAK = 0.85
# With the share above, these give the 68% of peak that llama.cpp is reported to reach on an RX 7900 XTX with a dense
# 7B model, and the 83% on a Radeon 8060S. A mixture's layer has about twice the launches.
_LAYER_S, _MIXTURE_LAYER_S = 40e-6, 80e-6


def bandwidth(gpu: Gpu | None) -> int | None:
    """In GB/s; None for a card that is not in our table."""
    if gpu is None:
        return min(RAM_GB_PER_S, _CORE_GB_PER_S * (psutil.cpu_count(logical=False) or 1))
    return gpu.gb_per_s or (RAM_GB_PER_S if gpu.integrated else None)


def estimate_decode(header: Header, choice: Choice, gpus: Sequence[Gpu], spare_ram: int) -> float | None:
    """Tokens a second at the start of a chat. `gpus` are those that are used; `spare_ram` caches files."""
    weight_bytes, layers = token_traffic(header).weight_bytes, _count(header, "block_count")
    rated = [bandwidth(gpu) or 0 for gpu in gpus] or [bandwidth(None) or 0]
    if not all(rated) or not weight_bytes:
        return None
    # Split cards take turns, so their times add up.
    gb_per_s = statistics.harmonic_mean(rated, [one.layers for one in choice.plan.devices] or None)
    experts = _count(header, "expert_count")
    # Of experts outside the GPU, as if each were chosen equally often. A cache of the popular ones does better.
    chosen, offloaded = _count(header, "expert_used_count") / (experts or 1), choice.plan.offloaded_experts
    mapped = offloaded * choice.offload.mapped_layers / (choice.offload.layers or 1) if choice.offload else 0
    in_ram, on_disk = offloaded * chosen, max(mapped - spare_ram, 0) * chosen
    if choice.gpu_layers is not None:
        in_ram += (weight_bytes - in_ram) * max(1 - choice.gpu_layers / (layers + 1), 0)
    nanoseconds = (weight_bytes - in_ram) / gb_per_s + in_ram / RAM_GB_PER_S + on_disk / _DISK_GB_PER_S
    reading_s = nanoseconds / (1e9 * _SHARE_OF_PEAK)
    return 1 / (reading_s + layers * (_MIXTURE_LAYER_S if experts else _LAYER_S))


def _count(header: Header, key: str) -> int:
    return value if isinstance(value := header.hyperparameter(key), int) else 0
