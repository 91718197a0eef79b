"""What an engine can tell of where its time goes. Each ability is optional, and no reply depends on one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Trace:
    """Totals over some decode steps, in seconds. None is what an engine cannot measure."""

    kernel_s: float | None = None
    transfer_s: float | None = None
    idle_s: float | None = None
    waits: Mapping[str, float] = field(default_factory=dict)
    kernels: Mapping[str, float] = field(default_factory=dict)
    calls: Mapping[str, int] = field(default_factory=dict)
    bytes_each_step: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class ExpertTraffic:
    """What decoding asked of the GPU's cache of experts."""

    needed: int
    missed: int
    missed_bytes: int
    held_share: float

    def figures(self, tokens: int) -> dict[str, float]:
        """Under the names that `Finished` has for them."""
        if not (self.needed and tokens):
            return {}
        figures = {"expert_hit_rate": 1 - self.missed / self.needed, "expert_held_share": self.held_share}
        return figures | {"missed_bytes_per_token": self.missed_bytes / tokens}


class Profiler:
    def trace(self, decode: Callable[[], None], depth: int) -> Trace:
        """Call `decode`, which generates from `depth` tokens on, and say where the time went."""
        decode()
        return Trace()

    def take_expert_counts(self) -> list[int] | None:
        """For each MoE layer, how many distinct experts decoding has used since the last call."""
        return None

    def take_expert_traffic(self) -> ExpertTraffic | None:
        """Since the last call, where experts are cached."""
        return None

    def read_ceiling_gb_per_s(self) -> float | None:
        """How fast the GPU can read at all."""
        return None
