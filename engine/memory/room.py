"""How much memory a load may have."""

from dataclasses import dataclass

from redkiln.engine.events import MemoryPlan
from redkiln.engine.hardware.sensors import Reading
from redkiln.engine.settings import Settings
from redkiln.engine.units import GIB, MIB

DESKTOP_RESERVE = 512 * MIB
"""Left free on the card, beyond what the desktop holds already."""
RAM_RESERVE = 1 * GIB


@dataclass(frozen=True)
class Room:
    gpu: int | None
    """None where no GPU is used, or its memory is unknown."""
    ram: int
    gpu_is_ram: bool
    """The GPU's share comes out of RAM as well: an APU on GTT, or no GPU at all."""

    def ram_needed(self, plan: MemoryPlan) -> int:
        return plan.host + (plan.total if self.gpu_is_ram else 0)

    def gpu_shortfall(self, plan: MemoryPlan) -> int:
        return 0 if self.gpu is None else max(plan.total - self.gpu, 0)

    def ram_shortfall(self, plan: MemoryPlan) -> int:
        return max(self.ram_needed(plan) - self.ram, 0)

    def holds(self, plan: MemoryPlan) -> bool:
        return not self.gpu_shortfall(plan) and not self.ram_shortfall(plan)


def measure_room(reading: Reading, settings: Settings, on_gpu: bool) -> Room:
    """`reading` is of this process: what it holds already is part of the plan, so it counts as free."""
    spare_ram = reading.ram_available + (reading.worker_ram or 0) - min(RAM_RESERVE, reading.ram_total // 10)
    ram = max(min(spare_ram, settings.ram_budget or spare_ram), 0)
    if not on_gpu:
        return Room(None, ram, gpu_is_ram=True)
    gpu, limits = reading.gpu, [settings.vram_budget] if settings.vram_budget else []
    if gpu and gpu.memory_budget_bytes:
        own = reading.card.worker_gtt if gpu.uses_system_ram else reading.card.worker_vram
        others = max((reading.gpu_memory_used or 0) - (own or 0), 0)
        limits.append(max(gpu.memory_budget_bytes - others - DESKTOP_RESERVE, 0))
    return Room(min(limits, default=None), ram, gpu_is_ram=bool(gpu and gpu.uses_system_ram))
