"""An estimate of the decode rate, which is bound by reading the weights once for each token."""

from redkiln.engine.files.header import Header
from redkiln.engine.hardware.gpu import Gpu
from redkiln.engine.memory.planner import Choice
from redkiln.engine.memory.traffic import token_traffic

RAM_GB_PER_S = 60
"""Assumed, as the system does not tell: two channels, between DDR4 and DDR5."""
_SHARE_OF_PEAK = 0.85
# With the share above, these give the 68% of peak that llama.cpp is reported to reach on an RX 7900 XTX with a dense
# 7B model, and the 83% on a Radeon 8060S. A mixture's layer has about twice the launches.
_LAYER_S, _MIXTURE_LAYER_S = 40e-6, 80e-6


def bandwidth(gpu: Gpu | None) -> int | None:
    """In GB/s; None for a card that is not in our table."""
    return RAM_GB_PER_S if gpu is None else gpu.gb_per_s or (RAM_GB_PER_S if gpu.integrated else None)


def estimate_decode(header: Header, choice: Choice, gpu: Gpu | None) -> float | None:
    """Tokens a second at the start of a chat. `gpu` is None where none is used."""
    weight_bytes, layers = token_traffic(header).weight_bytes, _count(header, "block_count")
    if not (gb_per_s := bandwidth(gpu)) or not weight_bytes:
        return None
    experts = _count(header, "expert_count")
    in_ram = choice.plan.offloaded_experts * _count(header, "expert_used_count") / (experts or 1)
    if choice.gpu_layers is not None:
        in_ram += (weight_bytes - in_ram) * max(1 - choice.gpu_layers / (layers + 1), 0)
    reading_s = ((weight_bytes - in_ram) / gb_per_s + in_ram / RAM_GB_PER_S) / (1e9 * _SHARE_OF_PEAK)
    return 1 / (reading_s + layers * (_MIXTURE_LAYER_S if experts else _LAYER_S))


def _count(header: Header, key: str) -> int:
    return value if isinstance(value := header.hyperparameter(key), int) else 0
