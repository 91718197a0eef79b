"""Live rates, memory and sensors. The chat goes on behind it."""

import re
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalGroup, VerticalScroll
from textual.content import Content
from textual.screen import Screen
from textual.widgets import Static

from redkiln.app.common.display import describe_decoding, describe_plan, describe_spill, measure, used_of
from redkiln.app.measure.telemetry import Telemetry
from redkiln.app.tui.widgets.footer import FittedFooter
from redkiln.app.tui.widgets.meters import RateMeter, UsageMeter
from redkiln.app.tui.widgets.status import StatusBar
from redkiln.engine.common.units import size
from redkiln.engine.hardware.sensors import Reading

_REDRAW_S = 0.5
_LABEL = re.compile(r"\b[A-Z][a-z]+\.?(?=  )")


def _labelled(text: str) -> Content:
    """With its labels as muted as the meters' are."""
    return Content(text).highlight_regex(_LABEL, style="$foreground-muted")


class MonitorScreen(Screen[None]):
    DEFAULT_CSS = """
    MonitorScreen VerticalScroll { padding: 0 1; scrollbar-size-vertical: 1; }
    MonitorScreen VerticalGroup { border: round $panel-lighten-2; border-title-color: $primary; padding: 0 1; }
    MonitorScreen #spill { color: $text-error; padding: 0 1; }
    MonitorScreen #plan { color: $text-muted; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,f2", "dismiss", "Back", id="back", tooltip="Go back")]

    def __init__(self, telemetry: Telemetry) -> None:
        super().__init__()
        self._telemetry = telemetry
        self._rates = {name: RateMeter(name) for name in ("Decode", "Prefill")}
        self._usage = {name: UsageMeter(name) for name in ("VRAM", "GTT", "RAM", "Load")}
        self._texts = {name: Static(id=name, markup=False) for name in ("spill", "decoding", "plan", "sensors")}
        self._card = VerticalGroup(self._usage["Load"], self._texts["sensors"])

    def compose(self) -> ComposeResult:
        speed = VerticalGroup(*self._rates.values(), self._texts["decoding"])
        memory = VerticalGroup(*(self._usage[name] for name in ("VRAM", "GTT", "RAM")), self._texts["plan"])
        speed.border_title, memory.border_title = "Speed", "Memory"
        yield VerticalScroll(self._texts["spill"], speed, memory, self._card)
        yield from (StatusBar(self._telemetry), FittedFooter())

    def on_mount(self) -> None:
        self.call_after_refresh(self._redraw)
        self.set_interval(_REDRAW_S, self._redraw)

    def _redraw(self) -> None:
        telemetry = self._telemetry
        prefills, loaded = telemetry.prefill_history, telemetry.session.loaded
        self._rates["Decode"].show(telemetry.decode_tps, telemetry.decode_history)
        self._rates["Prefill"].show(prefills[-1] if prefills else None, prefills)
        self._texts["decoding"].update(decoding := _labelled(describe_decoding(telemetry.latest_reply)))
        self._texts["decoding"].display = bool(decoding)
        self._texts["plan"].update(describe_plan(loaded) if loaded else "No model is loaded.")
        self._texts["spill"].update(describe_spill(telemetry.spilled_bytes))
        self._texts["spill"].display = bool(telemetry.spilled_bytes)
        if telemetry.reading:
            self._show_memory(telemetry.reading)
            self._show_card(telemetry.reading)

    def _show_memory(self, reading: Reading) -> None:
        gpu, card = reading.gpu, reading.card
        pools = {
            "VRAM": (card.vram_used, gpu.vram_bytes if gpu else None, card.worker_vram),
            "GTT": (card.gtt_used, gpu.gtt_bytes if gpu else None, card.worker_gtt),
            "RAM": (reading.ram_used, reading.ram_total, reading.worker_ram),
        }
        for name, (used, total, ours) in pools.items():
            self._usage[name].show(used_of(used, total), used, total, f"our worker {size(ours)}")

    def _show_card(self, reading: Reading) -> None:
        gpu, card, loaded = reading.gpu, reading.card, self._telemetry.session.loaded
        title = (
            [gpu.name, gpu.gfx, loaded and f"preset {loaded.settings.preset}", card.asleep and "asleep"]
            if gpu
            else ["No GPU"]
        )
        self._card.border_title = " · ".join(str(part) for part in title if part)
        self._usage["Load"].show(measure(card.load_percent, "%"), card.load_percent, 100)
        whole_chip = " with the CPU" if gpu and gpu.integrated and card.power_watts is not None else ""
        energy = measure(self._telemetry.tokens_per_joule, " tokens per joule", digits=2)
        lines = (
            f"Power    {measure(card.power_watts, ' W') + whole_chip:<22}Energy   {energy}",
            f"Core     {measure(card.core_mhz, ' MHz'):<22}Memory   {measure(card.memory_mhz, ' MHz')}",
            f"Temp.    {measure(card.temperature_celsius, ' °C')}",
        )
        self._texts["sensors"].update(_labelled("\n".join(lines)))
