"""Install runtimes. Each goes into a new folder, and replaces the old one only once it has worked on the GPU."""

import shutil
import sys
import tempfile
import threading
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from redkiln.app.session.pausing import measuring, servers_pause
from redkiln.app.setup.environments import contents, has_python_headers, remove_unused
from redkiln.app.setup.plan import PlannedRuntime, build_advice
from redkiln.app.setup.uv import NotPublished, Uv
from redkiln.engine.api.events import Event, Loaded, Progress
from redkiln.engine.common.errors import RedkilnError, Stopped, from_os_error
from redkiln.engine.common.paths import runtimes_dir, worker_log
from redkiln.engine.common.units import size
from redkiln.engine.hardware.detection import NO_GPU
from redkiln.engine.hardware.gpu import Gpu
from redkiln.engine.runtimes.installed import (
    Runtime,
    RuntimeRecord,
    has_runtime_record,
    python_in,
    read_runtime_record,
    refuse_newer_record,
    write_runtime_record,
)
from redkiln.engine.runtimes.routes import start_worker
from redkiln.engine.settings import Overrides, parse_settings
from redkiln.engine.worker.messages import Verify
from redkiln.presets.runtimes import Step, recipes


class RuntimeOutcome(Event, frozen=True):
    id: str
    title: str
    device: str | None
    """What it was verified on; None if it failed."""
    cause: str = ""
    fix: str = ""
    kept: bool = False
    """The one from before stays in use: nothing newer was found, or the new one failed."""
    can_build: bool = False
    """Its wheel is not published, and this PC has the tools to build one."""

    def describe(self) -> str:
        if self.device:
            return f"{self.title} {'is up to date, and ' if self.kept else ''}works on {self.device}."
        result = "stays as it was, because the new one failed" if self.kept else "was not installed"
        return f"{self.title} {result}. {self.cause}\n{self.fix}"


class _NoWheel(RedkilnError):
    def __init__(self, cause: str, runtime: PlannedRuntime) -> None:
        self.can_build, advice = build_advice(runtime)
        super().__init__(cause, advice)


class Installer:
    def __init__(self, gpu: Gpu | None, overrides: Overrides, from_source: bool = False) -> None:
        self._gpu, self._overrides, self._from_source = gpu, overrides, from_source
        self._stop = threading.Event()
        self._log = worker_log().with_name("setup.log")
        self._uv = Uv(self._log, self._stop)

    def install(self, runtimes: Sequence[PlannedRuntime]) -> Iterator[Event]:
        """Yield progress, and a `RuntimeOutcome` for each runtime. One's failure does not stop the next."""
        for folder in (runtimes_dir(), self._log.parent):
            folder.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(runtimes_dir() / "setup.lock", timeout=0, thread_local=False).acquire()
        except Timeout as error:
            raise RedkilnError("Another `redkiln setup` is running.", "Wait for it to end.") from error
        with lock:
            self._log.write_text("")
            for runtime in runtimes:
                try:
                    yield from self._install_one(runtime)
                except (RedkilnError, OSError) as error:
                    failure = from_os_error(error) if isinstance(error, OSError) else error
                    kept = read_runtime_record(runtime.id) is not None
                    can_build = isinstance(error, _NoWheel) and error.can_build
                    yield RuntimeOutcome(runtime.id, runtime.title, None, failure.cause, failure.fix, kept, can_build)

    def cancel(self) -> None:
        """From any thread. uv and the compilers that it started end now, even if the app is about to exit."""
        self._stop.set()
        self._uv.kill()

    def _install_one(self, runtime: PlannedRuntime) -> Iterator[Event]:
        refuse_newer_record(runtime.id)
        home, old = runtimes_dir() / runtime.id, read_runtime_record(runtime.id)
        home.mkdir(exist_ok=True)
        if old or not has_runtime_record(runtime.id):  # a damaged record may yet be restored
            remove_unused(home, old.folder if old else None)
        if (free := shutil.disk_usage(home).free) < runtime.disk_bytes:
            raise RedkilnError(f"It needs about {size(runtime.disk_bytes)} in {home}, which has {size(free)} free.")
        from_source = self._from_source or runtime.from_source
        candidate = Path(tempfile.mkdtemp(prefix="env-", dir=home))
        try:
            yield from self._fill(runtime, candidate, from_source)
            # A race or a tune holds for the folder that it was measured on, so one as good as new is kept.
            may_stay = old and runtime.only_if_newer and (old.gfx, old.from_source) == (runtime.gfx, from_source)
            chosen, device = yield from self._choose(
                runtime, candidate, home / old.folder if old and may_stay else None
            )
        except BaseException:
            shutil.rmtree(candidate, ignore_errors=True)
            raise
        record = RuntimeRecord(
            folder=chosen.name, packages=runtime.packages, gfx=runtime.gfx, base=runtime.base, from_source=from_source
        )
        write_runtime_record(runtime.id, record)
        remove_unused(home, chosen.name)
        yield RuntimeOutcome(runtime.id, runtime.title, device, kept=chosen != candidate)

    def _fill(self, runtime: PlannedRuntime, environment: Path, from_source: bool) -> Iterator[Event]:
        yield Progress(f"{runtime.title}: making its environment")
        create = ["venv", "--python", runtime.python or sys.executable, str(environment)]
        self._uv.run(create, "Making its environment")
        if runtime.engine == "triton" and not has_python_headers(environment):
            yield Progress(f"{runtime.title}: getting a Python that has its headers")
            fix = f"Install the headers of this PC's Python {runtime.python}: on Debian or Ubuntu, python3-dev."
            self._uv.run([*create, "--clear", "--managed-python"], "Getting a Python that has its headers", fix)
        steps = [*runtime.steps, Step(recipes().worker_packages)]
        yield Progress(f"{runtime.title}: checking that all of its packages are published")
        # The largest is first, and so is resolved last: a server that cannot send part of a file sends all of it.
        for step in reversed(steps):
            self._run_step(runtime, step, environment, from_source, "--dry-run")
        for step in steps:
            action = "building (this takes many minutes)" if from_source and step.cmake else "downloading"
            what = "the Python packages that it needs" if step is steps[-1] else ", ".join(step.packages)
            yield Progress(f"{runtime.title}: {action} {what}")
            self._run_step(runtime, step, environment, from_source)

    def _run_step(self, runtime: PlannedRuntime, step: Step, environment: Path, from_source: bool, *flags: str) -> None:
        building = from_source and bool(step.cmake)
        is_wheel = bool(step.cmake) and not building
        source = "the package index" if building or not step.index else step.index
        fix = f"The build needs {runtime.build_needs}." if building else build_advice(runtime)[1] if is_wheel else ""
        arguments = ["pip", "install", "--python", str(environment), *flags, *_step_arguments(step, building)]
        try:
            self._uv.run(arguments, f"Installing from {source}", fix)
        except NotPublished as error:
            if not is_wheel:
                raise
            cause = f"{', '.join(step.packages)} is not published for this system at {source}."
            raise _NoWheel(cause, runtime) from error

    def _choose(self, runtime: PlannedRuntime, new: Path, old: Path | None) -> Generator[Event, None, tuple[Path, str]]:
        """The environment to use from now on, and the device on which it worked."""
        yield Progress(f"{runtime.title}: checking it on the GPU")
        with measuring():
            for progress in servers_pause():
                if self._stop.is_set():
                    raise Stopped
                yield progress
            if old and contents(old) == contents(new):
                with suppress(RedkilnError):  # it is broken, and the new one may put that right
                    return old, self._verify(runtime, old)
            return new, self._verify(runtime, new)

    def _verify(self, runtime: PlannedRuntime, environment: Path) -> str:
        candidate = Runtime(runtime.id, runtime.title, runtime.engine, str(python_in(environment)), runtime.id, "")
        wanted = parse_settings(self._overrides).gpu
        # Of several cards the first, since the Triton engine takes only one.
        card = wanted.partition(",")[0] if wanted and wanted not in NO_GPU else "auto"
        settings = {"engine": runtime.engine, "gpu": card}
        try:
            with start_worker(candidate, self._gpu, parse_settings(settings).gpu) as worker:
                *_, loaded = worker.run(Verify(settings), self._stop)
        except RedkilnError as failure:
            needs = f"It needs {runtime.needs}. " if runtime.needs else ""
            raise RedkilnError(failure.cause, f"{needs}See `redkiln doctor`, and {worker_log()}.") from failure
        assert isinstance(loaded, Loaded)
        return loaded.device


def _step_arguments(step: Step, building: bool) -> list[str]:
    if building:
        # As config settings, not CMAKE_ARGS: uv's cache then tells a Vulkan build from a HIP one.
        return [
            "--no-deps",
            "--no-binary",
            "llama-cpp-python",
            *(f"-Ccmake.define.{option}" for option in step.cmake),
            *([f"-Ccmake.args=-G{step.generator}"] if step.generator else []),
            *step.packages,
        ]
    index = ["--default-index", step.index] if step.index else []
    # llama-cpp-python's indexes hold nothing else, so its needs come with the worker's.
    return [*index, *(["--no-deps", "--only-binary", ":all:"] if step.cmake else []), *step.packages]
