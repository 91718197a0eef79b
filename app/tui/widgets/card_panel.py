"""One card in the monitor."""

import re

from textual.app import ComposeResult
from textual.containers import VerticalGroup
from textual.content import Content
from textual.widgets import Static

from redkiln.app.common.display import measure, used_of
from redkiln.app.tui.widgets.meters import UsageMeter
from redkiln.engine.api.events import Loaded
from redkiln.engine.common.units import size
from redkiln.engine.hardware.sensors import Reading

_LABEL = re.compile(r"\b[A-Z][a-z]+\.?(?=  )")


def labelled(text: str) -> Content:
    """With its labels as muted as the meters' are."""
    return Content(text).highlight_regex(_LABEL, style="$foreground-muted")


class CardPanel(VerticalGroup):
    def __init__(self) -> None:
        super().__init__()
        self._memory, self._load, self._sensors = UsageMeter("VRAM"), UsageMeter("Load"), Static(markup=False)
        self._memory.display = False

    def compose(self) -> ComposeResult:
        yield from (self._memory, self._load, self._sensors)

    def show(self, reading: Reading, loaded: Loaded | None, tokens_per_joule: float | None) -> None:
        gpu, card = reading.gpu, reading.card
        preset = f"preset {loaded.settings.preset}" if loaded else None
        self._show_load(reading, [gpu.name, gpu.gfx, preset] if gpu else ["No GPU"])
        self._memory.display = False
        whole_chip = " with the CPU" if gpu and gpu.integrated and card.power_watts is not None else ""
        energy = measure(tokens_per_joule, " tokens per joule", digits=2)
        lines = (
            f"Power    {measure(card.power_watts, ' W') + whole_chip:<22}Energy   {energy}",
            f"Core     {measure(card.core_mhz, ' MHz'):<22}Memory   {measure(card.memory_mhz, ' MHz')}",
            f"Temp.    {measure(card.temperature_celsius, ' °C')}",
        )
        self._sensors.update(labelled("\n".join(lines)))

    def show_as_one_of_several(self, reading: Reading, loaded: Loaded | None) -> None:
        """With its own memory and its part of the model, and short enough that two fit a small terminal."""
        gpu, card = reading.gpu, reading.card
        assert gpu
        parts = loaded.memory_plan.devices if loaded and loaded.memory_plan else ()
        own = (f"{one.layers} layers · plan {size(one.needed)}" for one in parts if one.pci == gpu.pci)
        self._show_load(reading, [gpu.name, gpu.pci, next(own, None)])
        used, total = reading.gpu_memory_used, gpu.memory_budget_bytes
        ours = gpu.in_its_pools(card.worker_vram, card.worker_gtt)
        self._memory.display = True
        self._memory.show(used_of(used, total), used, total, f"this model {size(ours)}")
        figures = {
            "Power  ": measure(card.power_watts, " W"),
            "Core": measure(card.core_mhz, " MHz"),
            "Memory": measure(card.memory_mhz, " MHz"),
            "Temp.": measure(card.temperature_celsius, " °C"),
        }
        self._sensors.update(labelled("   ".join(f"{name}  {figure}" for name, figure in figures.items())))

    def _show_load(self, reading: Reading, title: list[str | None]) -> None:
        self.border_title = " · ".join(filter(None, [*title, "asleep" if reading.card.asleep else None]))
        self._load.show(measure(reading.card.load_percent, "%"), reading.card.load_percent, 100)
