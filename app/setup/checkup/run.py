"""A checkup from start to end: which runtimes, in which order, and going on past each failure."""

import shutil
import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from msgspec.structs import replace

from redkiln.app.common.display import rate
from redkiln.app.config.file import layered_overrides
from redkiln.app.session.pausing import measuring, servers_pause
from redkiln.app.setup.checkup.checks import RuntimeChecks
from redkiln.app.setup.checkup.machine import describe_machine
from redkiln.app.setup.checkup.models import ON_CPU, ON_GPU, TimedModel, largest_within
from redkiln.app.setup.checkup.results import Check, Checkup, Timing, shareable
from redkiln.app.setup.doctor import diagnose
from redkiln.engine.api.events import Event, Progress
from redkiln.engine.common.errors import RedkilnError, from_os_error
from redkiln.engine.common.paths import data_dir, worker_log
from redkiln.engine.common.units import GIB, MIB, size
from redkiln.engine.convert.shapes import MIX
from redkiln.engine.convert.synthetic import write_synthetic
from redkiln.engine.hardware.detection import NO_GPU
from redkiln.engine.hardware.masks import vulkan_index
from redkiln.engine.hardware.placement import place
from redkiln.engine.hardware.sensors import Sensors
from redkiln.engine.memory.room import measure_room
from redkiln.engine.runtimes.installed import APP, Runtime, damaged_runtime_records
from redkiln.engine.runtimes.routes import allowed_runtimes, drives
from redkiln.engine.settings import Overrides, parse_settings

Step = Generator[Progress, None, str]
"""Returns a check's detail, or raises."""
_FROM_CONFIG = ("gpu", "vram_budget", "ram_budget", "threads")
"""These describe the PC. Its owner's other settings would make reports unlike each other."""
_BESIDE_WEIGHTS = 2 * GIB
_SPARE_DISK = 512 * MIB
_UNKNOWN_CARD_FILE = 2 * GIB
_LOG_LINES, _LOG_BYTES = 30, 8192


class CheckStarted(Event, frozen=True):
    """A view saves the report now, so that it names this check even if the PC freezes."""

    name: str


class CheckupRun:
    def __init__(self, command_line: Overrides) -> None:
        configured = layered_overrides([], {})
        self._overrides = {key: configured[key] for key in _FROM_CONFIG if key in configured} | command_line
        if "," in (cards := parse_settings(self._overrides).gpu or ""):  # it checks one card at a time
            self._overrides["gpu"] = cards.partition(",")[0]
        self._settings = parse_settings(self._overrides)
        self._placement = place(self._settings)
        self._runtimes = [
            one for one in allowed_runtimes(self._settings) if self._settings.engine in (None, one.engine)
        ]
        self.result = Checkup(unfinished="Machine")

    def run(self) -> Generator[Event, None, None]:
        """Yield progress, and `CheckStarted` and a `Check` for each check. `result` is up to date at each."""
        self._started = time.monotonic()
        with measuring(), _models_folder() as folder:
            yield from servers_pause()
            yield from self._check("Machine", self._describe())
            runtimes = yield from self._usable_runtimes()
            for runtime in runtimes:
                yield from self._check(f"{runtime.title}: verify", runtime.verify())
                yield from self._check(f"{runtime.title}: bandwidth", self._bandwidth(runtime))
            for on_gpu, names in ((True, ON_GPU), (False, ON_CPU)):
                if those := [runtime for runtime in runtimes if runtime.on_gpu == on_gpu]:
                    for name in names:
                        yield from self._on_model(name, those, folder / f"{name}.gguf")
        self.result.unfinished = None

    def _check(self, name: str, step: Step) -> Generator[Event, None, bool]:
        self.result.unfinished = name
        yield CheckStarted(name)
        yield Progress(name)
        log_start = _log_size()
        try:
            while True:
                progress = next(step)
                yield replace(progress, stage=f"{name}: {progress.stage}")
        except StopIteration as end:
            check = Check(name, True, end.value)
        except Exception as error:  # even a fault of our own belongs in the report
            check = Check(name, False, shareable(_explained(error)), shareable(_log_since(log_start)))
        finally:
            step.close()
        yield self._recorded(check)
        return check.ok

    def _recorded(self, check: Check) -> Check:
        self.result.checks.append(check)
        self.result.seconds = round(time.monotonic() - self._started, 1)
        return check

    def _describe(self) -> Step:
        yield Progress("asking the doctor")
        diagnosis, gpu = diagnose(self._settings, for_report=True), self._placement.gpu
        self.result.machine = describe_machine(diagnosis, gpu, self._overrides)
        self.result.findings = diagnosis.findings
        if gpu or vulkan_index(self._settings.gpu) is not None:
            return f"The checks run on {f'the {gpu.name}' if gpu else self._settings.gpu}."
        return "No GPU was found or chosen, so the checks run on the CPU."

    def _usable_runtimes(self) -> Generator[Event, None, list[RuntimeChecks]]:
        gpu, usable = self._placement.gpu, []
        for damage in damaged_runtime_records():
            yield self._recorded(Check("A runtime's record", False, shareable(_explained(damage))))
        for runtime in self._runtimes:
            if (on_gpu := self._uses_gpu(runtime)) or (runtime.id, runtime.engine) == (APP, "llamacpp"):
                usable.append(RuntimeChecks(runtime, gpu if on_gpu else None, on_gpu, self._overrides))
            elif runtime.id != APP and (gpu or self._settings.gpu is None):
                cause = f"It was not installed for the {gpu.name}." if gpu else "It is installed, but no GPU was found."
                yield self._recorded(Check(f"{runtime.title}: verify", False, f"{cause} See `redkiln doctor`."))
        wants_gpu = gpu or self._settings.gpu not in (None, *NO_GPU)
        if not usable or (wants_gpu and not any(one.on_gpu for one in usable)):
            detail = f"No installed runtime can use {f'the {gpu.name}' if gpu else 'this device'}. Run `redkiln setup`."
            yield self._recorded(Check("Runtimes", False, detail))
        return usable

    def _uses_gpu(self, runtime: Runtime) -> bool:
        if vulkan_index(self._settings.gpu) is not None:
            return runtime.build == "vulkan"
        is_refused = runtime.engine == "triton" and self._placement.preset.triton_objection
        return drives(runtime, self._placement.gpu) and not is_refused

    def _bandwidth(self, runtime: RuntimeChecks) -> Step:
        gb_per_s, best = (yield from runtime.bandwidth()), self.result.bandwidth_gb_per_s
        best[_place_of(runtime)] = max(gb_per_s, best.get(_place_of(runtime), 0.0))
        return f"It reads {rate(gb_per_s)} GB/s."

    def _on_model(self, name: str, runtimes: list[RuntimeChecks], path: Path) -> Iterator[Event]:
        """One file at a time is on the disk."""
        written: list[TimedModel] = []

        def write() -> Step:
            model = largest_within(name, self._limits(path.parent, runtimes[0].on_gpu))
            yield Progress(size(model.file_bytes))
            write_synthetic(path, name, model.shape, MIX)
            written.append(model)
            return f"{model.title} takes {size(model.file_bytes)}, and is deleted after the timings."

        if (yield from self._check(f"Write {name}", write())):
            for runtime in runtimes:
                if runtime.runtime.engine == "triton":
                    yield from self._check(f"{runtime.title}: self-check on {name}", runtime.self_check(path))
                yield from self._check(f"{runtime.title}: time {name}", self._time(runtime, written[0], path))
        with suppress(OSError):  # a virus scanner may hold it; the folder goes at the end
            path.unlink()

    def _limits(self, folder: Path, on_gpu: bool) -> dict[str, int]:
        limits = {"the data folder's disk": shutil.disk_usage(folder).free - _SPARE_DISK}
        if on_gpu:
            room = measure_room(Sensors(self._placement.gpu).read(), self._settings, on_gpu)
            limits["the GPU"] = _UNKNOWN_CARD_FILE if room.for_gpu is None else room.for_gpu - _BESIDE_WEIGHTS
        return limits

    def _time(self, runtime: RuntimeChecks, model: TimedModel, path: Path) -> Step:
        rates = yield from runtime.time(path)
        bandwidth = self.result.bandwidth_gb_per_s.get(_place_of(runtime))
        share = rates.decode_gb_per_s / bandwidth if bandwidth else None
        self.result.timings.append(
            Timing(runtime.title, model.title, rates.prefill_tps, rates.decode_tps, rates.decode_gb_per_s, share)
        )
        detail = f"Prefill {rate(rates.prefill_tps)} tok/s, decode {rate(rates.decode_tps)} tok/s"
        return f"{detail}." if share is None else f"{detail}: {share:.0%} of the measured bandwidth."


def _place_of(runtime: RuntimeChecks) -> str:
    return "gpu" if runtime.on_gpu else "cpu"


def _explained(error: Exception) -> str:
    failure = from_os_error(error) if isinstance(error, OSError) else error
    if isinstance(failure, RedkilnError):
        return f"{failure.cause} {failure.fix}".strip()
    return f"redkiln itself failed: {type(failure).__name__}: {failure}"


@contextmanager
def _models_folder() -> Iterator[Path]:
    """Always the same one, so that the next checkup clears what a killed one left. /tmp may be in RAM."""
    folder = data_dir() / "cache" / "checkup"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as held:
        try:
            held.enter_context(FileLock(folder.with_suffix(".lock"), timeout=0))
        except Timeout as error:
            raise RedkilnError("Another `redkiln checkup` is running.", "Wait for it to end.") from error
        held.callback(shutil.rmtree, folder, ignore_errors=True)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(exist_ok=True)
        yield folder


def _log_size() -> int:
    try:
        return worker_log().stat().st_size
    except OSError:
        return 0


def _log_since(start: int) -> str:
    """Only this check's lines: earlier ones may name the user's models."""
    end = _log_size()
    start = start if start <= end else 0  # the log was begun anew
    with suppress(OSError), worker_log().open("rb") as log:
        first = log.seek(max(start, end - _LOG_BYTES))
        lines = log.read().decode(errors="replace").splitlines()[first > start :]  # a cut path would not be known
        return "\n".join(lines[-_LOG_LINES:])
    return ""
