"""Load a model on the fastest runtime that works. The first time, that is found by a short race."""

import threading
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from pathlib import Path

import msgspec

from redkiln.engine.api.events import Event, Finished, Loaded, Progress
from redkiln.engine.common.cached_results import CachedResult, kernels_fingerprint
from redkiln.engine.common.errors import DoesNotFit, RedkilnError, Stopped
from redkiln.engine.gguf.header import read_header
from redkiln.engine.gguf.parts import file_stamps
from redkiln.engine.hardware.gpu import Gpu
from redkiln.engine.hardware.peers import named_peers
from redkiln.engine.hardware.placement import place
from redkiln.engine.memory.split_offer import split_offer
from redkiln.engine.runtimes.installed import Runtime, installed_runtimes
from redkiln.engine.runtimes.routes import find_routes, start_worker
from redkiln.engine.settings import Overrides, Sampling, parse_settings, without_sampling
from redkiln.engine.worker.client import Worker
from redkiln.engine.worker.messages import Load, Measure

WorkerStarter = Callable[[Runtime, Gpu | None, str | None, Mapping[str, str]], Worker]
"""Takes the runtime, the card, and the settings `gpu` and `env`."""
_RACING = "Finding the fastest engine: "
_PROMPT_TOKENS, _REPLY_TOKENS = 512, 48
_TYPICAL_REPLY_TOKENS = 512
_LAP_LIMIT_S = 6.0
_RACE_LIMIT_S = 40.0
_LAP_PATIENCE_S = 180.0  # enough to build shaders; a contender that is silent for longer has hung


class Lap(msgspec.Struct, frozen=True):
    prefill_tps: float
    decode_tps: float

    @property
    def turn_s(self) -> float:
        return _PROMPT_TOKENS / self.prefill_tps + _TYPICAL_REPLY_TOKENS / self.decode_tps


class Launch:
    """One attempt to get a model loaded. `worker` is the process that holds it, or is trying to."""

    def __init__(
        self,
        path: str,
        overrides: Overrides,
        start: WorkerStarter = start_worker,
        tuned: Mapping[Runtime, Overrides] | None = None,
    ) -> None:
        """A runtime in `tuned` takes those overrides instead."""
        self._path, self._overrides, self._start, self._tuned = path, overrides, start, tuned or {}
        self._settings = parse_settings(overrides)
        self._placement = place(self._settings)
        self._routes = find_routes(header := read_header(Path(path)), self._settings, self._placement)
        self._offer = split_offer(header, self._settings)
        self._runtimes = installed_runtimes()
        self._failures: dict[Runtime, RedkilnError] = {}
        self._running: tuple[Runtime, Loaded] | None = None
        self.worker: Worker | None = None

    def run(self, stop: threading.Event | None = None) -> Iterator[Event]:
        """Yield progress, and at last `Loaded` with the reason for the choice."""
        try:
            laps = yield from self._laps(stop)
            ranked = sorted(
                self._routes.contenders, key=lambda one: laps[one.title].turn_s if one.title in laps else 1e9
            )
            for runtime in (*ranked, *filter(None, [self._routes.last_resort])):
                if runtime not in self._failures and (loaded := (yield from self._load(runtime, stop))):
                    settings = msgspec.structs.replace(loaded.settings, runtime=runtime.id)
                    notes = *loaded.notes, *filter(None, [self._offer])
                    yield msgspec.structs.replace(loaded, reason=self._reason(laps), settings=settings, notes=notes)
                    return
            # The first llama.cpp to be tried runs the most models on the most cards, so its cause says most.
            failure = self._failures[min(self._failures, key=lambda runtime: runtime.engine != "llamacpp")]
            if isinstance(failure, DoesNotFit):
                failure.fix = f"{self._offer} {failure.fix}".strip()
            raise named_peers(failure, self._settings.remote)
        except BaseException:
            self.close()
            raise

    @property
    def runtime(self) -> Runtime | None:
        return self._running[0] if self._running else None

    def is_outdated(self) -> bool:
        """Whether a runtime was installed or replaced since."""
        return installed_runtimes() != self._runtimes

    def close(self) -> None:
        self._running = None
        if self.worker:
            self.worker.close()

    def _load(
        self, runtime: Runtime, stop: threading.Event | None, prefix: str = ""
    ) -> Generator[Event, None, Loaded | None]:
        if self._running and self._running[0] == runtime:
            return self._running[1]
        self.close()
        yield Progress(f"{prefix}Starting {runtime.title}")
        overrides = self._tuned.get(runtime, self._overrides) | {"engine": runtime.engine}
        self.worker = self._start(runtime, self._placement.gpu, self._settings.gpu, parse_settings(overrides).env)
        try:
            for event in self.worker.run(Load(self._path, overrides), stop):
                if isinstance(event, Loaded):
                    self._running = runtime, event
                elif isinstance(event, Progress):
                    yield msgspec.structs.replace(event, stage=prefix + event.stage)
        except RedkilnError as failure:
            self._failures[runtime] = failure
        return self._running[1] if self._running else None

    def _laps(self, stop: threading.Event | None) -> Generator[Event, None, dict[str, Lap]]:
        contenders = self._routes.contenders
        if len(contenders) < 2:
            return {}
        gpu = self._placement.gpu
        setup = without_sampling(self._overrides)
        machine = gpu and (gpu.name, gpu.pci, gpu.driver), contenders, kernels_fingerprint()
        cache = CachedResult("races", dict[str, Lap], machine, file_stamps(Path(self._path)), setup, self._tuned)
        # Only times are kept. A contender that failed or was left out gets another try at the next load.
        laps, started = cache.get() or {}, time.monotonic()
        for runtime in [contender for contender in contenders if contender.title not in laps]:
            alone = len(self._failures) == len(contenders) - 1
            if alone or (len(laps) >= 2 and time.monotonic() - started > _RACE_LIMIT_S):
                break
            if loaded := (yield from self._load(runtime, stop, _RACING)):
                yield Progress(f"{_RACING}Timing {runtime.title}")
                try:
                    laps[runtime.title] = self._time_lap(loaded, stop)
                except RedkilnError as failure:
                    self._failures[runtime] = failure
                    self.close()
                else:
                    cache.put(laps)
        return laps

    def _time_lap(self, loaded: Loaded, stop: threading.Event | None) -> Lap:
        assert self.worker and loaded.settings.context
        prompt_tokens = min(_PROMPT_TOKENS, loaded.settings.context // 2)
        figures, patience_s = [], self.worker.patience_s
        self.worker.patience_s = patience_s or _LAP_PATIENCE_S
        # Twice, since a runtime builds shaders or picks algorithms for a shape when it first meets it.
        for job in 2 * [Measure(prompt_tokens, Sampling(max_tokens=1)), Measure(4, Sampling(max_tokens=_REPLY_TOKENS))]:
            timer = threading.Timer(_LAP_LIMIT_S / 4, (enough := threading.Event()).set)
            timer.start()
            try:
                *_, finished = self.worker.run(job, stop, enough)
            finally:
                timer.cancel()
            if stop and stop.is_set():  # a lap that was cut short must not be kept
                raise Stopped
            assert isinstance(finished, Finished)
            figures.append(finished)
        self.worker.patience_s = patience_s
        # A runtime that managed no second token in its time gets the highest rate that it could have.
        return Lap(figures[2].prefill_tps or 1.0, figures[3].decode_tps or 4 / _LAP_LIMIT_S)

    def _reason(self, laps: dict[str, Lap]) -> str:
        parts = [self._routes.reason]
        parts += [
            f"{runtime.title} was passed over ({failure.cause.rstrip('.')})"
            for runtime, failure in self._failures.items()
        ]
        if len(laps) > 1:
            rates = (f"{title} {lap.decode_tps:,.0f} and {lap.prefill_tps:,.0f}" for title, lap in laps.items())
            parts.append(f"the fastest in a short race (decode and prefill tok/s: {', '.join(rates)})")
            waiting = (one for one in self._routes.contenders if one.title not in laps and one not in self._failures)
            parts += [f"{runtime.title} will be timed at the next load" for runtime in waiting]
        return "; ".join(filter(None, parts)) or "it is the only installed engine that can use this GPU"
