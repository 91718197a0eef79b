"""The two lines that always say what is running where, how fast, and in how much memory."""

from textual.app import ComposeResult
from textual.containers import Grid
from textual.widgets import Static

from redkiln.app.common.display import ENGINE_TITLES, printable, rate, used_of
from redkiln.app.measure.telemetry import Telemetry
from redkiln.engine.common.units import MISSING

_REDRAW_S = 0.2


class StatusBar(Grid):
    DEFAULT_CSS = """
    StatusBar { height: 2; grid-size: 2 2; grid-columns: 1fr auto; grid-gutter: 0 2; padding: 0 1; background: $panel; }
    StatusBar Static { text-wrap: nowrap; text-overflow: ellipsis; }
    StatusBar #model { text-style: bold; }
    StatusBar #rate { text-style: bold; color: $text-accent; text-align: right; }
    StatusBar.spilled #memory { color: $text-error; text-style: bold; }
    """

    def __init__(self, telemetry: Telemetry) -> None:
        super().__init__()
        self._telemetry = telemetry
        self._cells = {name: Static(text, id=name, markup=False) for name, text in self._texts().items()}

    def compose(self) -> ComposeResult:
        yield from self._cells.values()

    def on_mount(self) -> None:
        self.set_interval(_REDRAW_S, self.redraw)

    def redraw(self) -> None:
        self.set_class(bool(self._telemetry.spilled_bytes), "spilled")
        for name, text in self._texts().items():
            if self._cells[name].content != text:
                self._cells[name].update(text)

    def _texts(self) -> dict[str, str]:
        session, reading = self._telemetry.session, self._telemetry.reading
        loaded = session.loaded if session.worker_pid else None
        vram = ram = MISSING
        if reading:
            pools = ((one.gpu_memory_used, one.gpu.memory_budget_bytes) for one in reading.each_card if one.gpu)
            vram = " + ".join(used_of(*pool) for pool in pools) or MISSING
            ram = used_of(reading.ram_used, reading.ram_total)
        return {
            "model": printable(session.model.short_name if session.model else session.spec),
            "rate": f"decode {rate(self._telemetry.decode_tps)} tok/s",
            "engine": f"{ENGINE_TITLES[loaded.engine]} · {loaded.device}" if loaded else "not loaded",
            "memory": f"VRAM {vram}{' spilled' if self._telemetry.spilled_bytes else ''} · RAM {ram}",
        }
