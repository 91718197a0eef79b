"""How much memory a load may have."""

from dataclasses import dataclass

from redkiln.engine.api.events import MemoryPlan
from redkiln.engine.common.units import GIB, MIB, size
from redkiln.engine.hardware.sensors import Reading
from redkiln.engine.settings import Settings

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
    reserved: int = 0
    """So much of that share does not: the free part of an APU's carve-out, where it serves beside GTT."""
    gpu_may_be_more: bool = False
    """The card's size is unknown, and `gpu` is for the smallest that it may be."""

    @property
    def for_gpu(self) -> int | None:
        """What the GPU can have, if nothing else takes RAM."""
        return min(self.gpu, self.reserved + self.ram) if self.gpu is not None and self.gpu_is_ram else self.gpu

    def describe(self, gpu_bytes: int | None) -> str:
        return f"at least {size(gpu_bytes)}" if self.gpu_may_be_more else size(gpu_bytes)

    def ram_needed(self, plan: MemoryPlan) -> int:
        return plan.host + (max(plan.total - self.reserved, 0) if self.gpu_is_ram else 0)

    def spare(self, plan: MemoryPlan) -> int:
        """By how much the GPU's share could grow."""
        limits = [] if self.gpu is None else [self.gpu]
        limits += [self.reserved + self.ram - plan.host] * self.gpu_is_ram
        return max(min(limits, default=0) - plan.total, 0)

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
    gpu, card = reading.gpu, reading.card
    if gpu is None or not (budget := gpu.memory_budget_bytes or gpu.least_vram_bytes):
        return Room(settings.vram_budget, ram, gpu_is_ram=False)
    others = max((reading.gpu_memory_used or 0) - (gpu.in_its_pools(card.worker_vram, card.worker_gtt) or 0), 0)
    free = max(budget - others - DESKTOP_RESERVE, 0)
    allowed, reserved = min(free, settings.vram_budget or free), 0
    if gpu.uses_system_ram and gpu.pools_add_up:
        others_vram = max((card.vram_used or 0) - (card.worker_vram or 0), 0)
        reserved = max((gpu.vram_bytes or 0) - others_vram - DESKTOP_RESERVE, 0)
    return Room(allowed, ram, gpu.uses_system_ram, reserved, not gpu.memory_budget_bytes and allowed == free)
