"""The latest rates and sensor readings, with a short history, for whichever screen shows them."""

from collections import deque

from redkiln.app.session.session import Session
from redkiln.engine.api.events import Event, Finished, Fragment, MemoryPlan, PromptRead
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.hardware.detection import detect_gpus, select_gpus
from redkiln.engine.hardware.sensors import Reading, Sensors

READING_INTERVAL_S = 1.0
_HISTORY = 120


class Telemetry:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.reading: Reading | None = None
        self.decode_tps: float | None = None
        self.tokens_per_joule: float | None = None
        self.decode_history: deque[float] = deque(maxlen=_HISTORY)
        self.prefill_history: deque[float] = deque(maxlen=_HISTORY)
        self.latest_reply: Finished | None = None
        self._decoding = False
        self._sensors: Sensors | None = None
        self._sensors_are_for: str | None = None

    def note(self, event: Event) -> None:
        if isinstance(event, Fragment):
            self.decode_tps, self._decoding = event.decode_tps or self.decode_tps, event.decode_tps is not None
        elif isinstance(event, PromptRead):
            self.prefill_history.append(event.prefill_tps)
        elif isinstance(event, Finished):
            self.note_idle()
            self.latest_reply = event
            self.decode_history.extend([event.decode_tps] if event.decode_tps else [])

    def note_idle(self) -> None:
        self._decoding = False

    def read_sensors(self) -> Reading:
        """May block for a moment, so the UI calls it on a thread and passes the result to `record`."""
        loaded = self.session.loaded
        if self._sensors is None or (loaded and loaded.settings.gpu != self._sensors_are_for):
            try:
                self._sensors_are_for = (loaded.settings if loaded else self.session.settings()).gpu
                gpus = select_gpus(detect_gpus(), self._sensors_are_for)
                self._sensors = Sensors(next(iter(gpus), None), gpus[1:])
            except RedkilnError:  # the load reports it
                self._sensors = Sensors(None)
        runtime = self.session.runtime
        return self._sensors.read(self.session.worker_pid).seen_by(runtime.build if runtime else None)

    def record(self, reading: Reading) -> None:
        self.reading = reading
        if self._decoding and self.decode_tps:
            self.decode_history.append(self.decode_tps)
            powers, loaded = [one.card.power_watts or 0 for one in reading.each_card], self.session.loaded
            is_known = all(powers) and self._on_gpu and not (loaded and loaded.settings.remote)
            self.tokens_per_joule = self.decode_tps / sum(powers) if is_known else None

    @property
    def _on_gpu(self) -> bool:
        loaded = self.session.loaded
        return bool(loaded and loaded.settings.gpu_layers and self.session.worker_pid)

    @property
    def spilled_bytes(self) -> int:
        plan = self.session.loaded.memory_plan if self.session.loaded else None
        readings = self.reading.each_card if self.reading and self._on_gpu else ()
        return sum(spilled_bytes(reading, plan) for reading in readings) if plan else 0


def spilled_bytes(reading: Reading, plan: MemoryPlan) -> int:
    """How much of the weights and cache the driver has moved from VRAM to RAM.

    Both signs are needed, since llama.cpp keeps buffers in GTT on purpose, and not every driver counts all VRAM.
    """
    card = reading.card
    per_process = card.worker_vram is not None and card.worker_gtt is not None
    vram, gtt = (card.worker_vram, card.worker_gtt) if per_process else (card.vram_used, card.gtt_used)
    if reading.gpu is None or reading.gpu.integrated or vram is None or gtt is None:
        return 0
    expected = plan.weights + plan.cache
    if plan.devices:  # each has the same overhead beside its layers
        own = sum(part.needed for part in plan.devices if part.pci == reading.gpu.pci)
        expected = own - (plan.total - expected) // sum(bool(part.layers) for part in plan.devices)
    missing = expected - vram
    return missing if missing > plan.weights // 50 and gtt > missing // 2 else 0
