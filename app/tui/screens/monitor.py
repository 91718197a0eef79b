"""Live rates, memory and sensors. The chat goes on behind it."""

from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalGroup, VerticalScroll
from textual.screen import Screen
from textual.widgets import Static

from redkiln.app.common.display import describe_decoding, describe_devices, describe_plan, describe_spill, used_of
from redkiln.app.measure.telemetry import Telemetry
from redkiln.app.tui.widgets.card_panel import CardPanel, labelled
from redkiln.app.tui.widgets.footer import FittedFooter
from redkiln.app.tui.widgets.meters import RateMeter, UsageMeter
from redkiln.app.tui.widgets.status import StatusBar
from redkiln.engine.api.events import DevicePlan
from redkiln.engine.common.units import size
from redkiln.engine.hardware.sensors import Reading

_REDRAW_S = 0.5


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
        self._usage = {name: UsageMeter(name) for name in ("VRAM", "GTT", "RAM")}
        self._texts = {name: Static(id=name, markup=False) for name in ("spill", "decoding", "plan")}
        self._cards = [CardPanel()]

    def compose(self) -> ComposeResult:
        speed = VerticalGroup(*self._rates.values(), self._texts["decoding"])
        memory = VerticalGroup(*self._usage.values(), self._texts["plan"])
        speed.border_title, memory.border_title = "Speed", "Memory"
        yield VerticalScroll(self._texts["spill"], speed, memory, *self._cards)
        yield from (StatusBar(self._telemetry), FittedFooter())

    def on_mount(self) -> None:
        self.call_after_refresh(self._redraw)
        self.set_interval(_REDRAW_S, self._redraw)

    async def _redraw(self) -> None:
        telemetry = self._telemetry
        prefills, loaded = telemetry.prefill_history, telemetry.session.loaded
        self._rates["Decode"].show(telemetry.decode_tps, telemetry.decode_history)
        self._rates["Prefill"].show(prefills[-1] if prefills else None, prefills)
        self._texts["decoding"].update(decoding := labelled(describe_decoding(telemetry.latest_reply)))
        self._texts["decoding"].display = bool(decoding)
        parts = loaded.memory_plan.devices if loaded and loaded.memory_plan else ()
        elsewhere = describe_devices([part for part in parts if not self._has_panel(part)])
        self._texts["plan"].update("\n".join([describe_plan(loaded) if loaded else "No model is loaded.", *elsewhere]))
        self._texts["spill"].update(describe_spill(telemetry.spilled_bytes))
        self._texts["spill"].display = bool(telemetry.spilled_bytes)
        if telemetry.reading:
            self._show_memory(telemetry.reading)
            while len(self._cards) < len(telemetry.reading.each_card):
                self._cards.append(panel := CardPanel())
                await self.query_one(VerticalScroll).mount(panel)
            self._show_cards(telemetry.reading)

    def _has_panel(self, part: DevicePlan) -> bool:
        reading = self._telemetry.reading
        return bool(part.pci and reading and reading.others)

    def _show_memory(self, reading: Reading) -> None:
        gpu, card = reading.gpu, reading.card
        pools = {
            "VRAM": (card.vram_used, gpu.vram_bytes if gpu else None, card.worker_vram),
            "GTT": (card.gtt_used, gpu.gtt_bytes if gpu else None, card.worker_gtt),
            "RAM": (reading.ram_used, reading.ram_total, reading.worker_ram),
        }
        for name, (used, total, ours) in pools.items():
            self._usage[name].show(used_of(used, total), used, total, f"this model {size(ours)}")

    def _show_cards(self, reading: Reading) -> None:
        readings, loaded = reading.each_card, self._telemetry.session.loaded
        for pool in ("VRAM", "GTT"):
            self._usage[pool].display = len(readings) == 1
        for at, panel in enumerate(self._cards):
            panel.display = at < len(readings)
        for panel, one in zip(self._cards, readings, strict=False):
            if len(readings) > 1:
                panel.show_as_one_of_several(one, loaded)
            else:
                panel.show(one, loaded, self._telemetry.tokens_per_joule)
