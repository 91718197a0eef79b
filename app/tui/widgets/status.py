"""The two lines that always say what is running where, how fast, and in how much memory."""

import asyncio

from textual import work
from textual.app import ComposeResult
from textual.containers import Grid
from textual.widgets import Static

from redkiln.app.chat.runner import ModelRunner
from redkiln.app.display import ENGINE_TITLES, printable, rate, used_of
from redkiln.engine.errors import RedkilnError
from redkiln.engine.hardware.detection import detect_gpus, select_gpu
from redkiln.engine.hardware.sensors import Sensors

_READING_INTERVAL_S = 1.0


class StatusBar(Grid):
    DEFAULT_CSS = """
    StatusBar { height: 2; grid-size: 2 2; grid-columns: 1fr auto; grid-gutter: 0 2; padding: 0 1; background: $panel; }
    StatusBar Static { text-wrap: nowrap; text-overflow: ellipsis; }
    StatusBar #model { text-style: bold; }
    StatusBar #rate { text-style: bold; color: $text-accent; text-align: right; }
    """

    def __init__(self, runner: ModelRunner) -> None:
        super().__init__()
        self._runner = runner
        self._cells = {name: Static(id=name, markup=False) for name in ("model", "rate", "engine", "memory")}

    def compose(self) -> ComposeResult:
        yield from self._cells.values()

    def on_mount(self) -> None:
        self.update_model()
        self.show_rate(None)
        self._watch_sensors()

    def show_rate(self, decode_tps: float | None) -> None:
        self._cells["rate"].update(f"{rate(decode_tps)} tok/s", layout=False)

    def update_model(self) -> None:
        model, loaded = self._runner.model, self._runner.loaded
        self._cells["model"].update(printable(model.short_name if model else self._runner.spec))
        running = loaded and self._runner.worker_pid and f"{ENGINE_TITLES[loaded.engine]} · {loaded.device}"
        self._cells["engine"].update(running or "not loaded")

    @work
    async def _watch_sensors(self) -> None:
        sensors = await asyncio.to_thread(self._open_sensors)
        while True:
            reading = await asyncio.to_thread(sensors.read, self._runner.worker_pid)
            vram = used_of(reading.gpu_memory_used, reading.gpu.memory_budget_bytes if reading.gpu else None)
            self._cells["memory"].update(f"VRAM {vram} · RAM {used_of(reading.ram_used, reading.ram_total)}")
            self.update_model()
            await asyncio.sleep(_READING_INTERVAL_S)

    def _open_sensors(self) -> Sensors:
        try:
            return Sensors(select_gpu(detect_gpus(), self._runner.settings().gpu))
        except RedkilnError:  # the load reports it
            return Sensors(None)
