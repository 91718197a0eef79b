"""Install runtimes. Each goes into a new folder, and replaces the old one only once it has worked on the GPU."""

import os
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import psutil
from filelock import FileLock, Timeout
from uv import find_uv_bin

from redkiln.app.setup.plan import PlannedRuntime
from redkiln.engine.errors import RedkilnError, Stopped
from redkiln.engine.events import Event, Loaded, Progress
from redkiln.engine.hardware.gpu import Gpu
from redkiln.engine.paths import runtimes_dir, worker_log
from redkiln.engine.runtimes.installed import Runtime, RuntimeRecord, python_in, write_runtime_record
from redkiln.engine.runtimes.routes import start_worker
from redkiln.engine.settings import Overrides, parse_settings
from redkiln.engine.units import size
from redkiln.engine.worker.messages import Verify
from redkiln.presets.runtimes import Step, recipes

_NETWORK_WORDS = ("dns error", "failed to fetch", "error sending request", "timed out", "failed to download")
_POLL_S = 0.2


class RuntimeOutcome(Event, frozen=True):
    id: str
    title: str
    device: str | None
    """What it was verified on; None if it failed."""
    cause: str = ""
    fix: str = ""

    def describe(self) -> str:
        return (
            f"{self.title} works on {self.device}."
            if self.device
            else f"{self.title} was not installed. {self.cause}\n{self.fix}"
        )


class Installer:
    def __init__(self, gpu: Gpu | None, overrides: Overrides, from_source: bool = False) -> None:
        self._gpu, self._overrides, self._from_source = gpu, overrides, from_source
        self._stop = threading.Event()
        self._process: psutil.Popen | None = None
        self._log = worker_log().with_name("setup.log")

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
                except RedkilnError as failure:
                    yield RuntimeOutcome(runtime.id, runtime.title, None, failure.cause, failure.fix)

    def _install_one(self, runtime: PlannedRuntime) -> Iterator[Event]:
        home = runtimes_dir() / runtime.id
        home.mkdir(exist_ok=True)
        if (free := shutil.disk_usage(home).free) < runtime.disk_bytes:
            raise RedkilnError(f"It needs about {size(runtime.disk_bytes)} in {home}, which has {size(free)} free.")
        environment = Path(tempfile.mkdtemp(prefix="env-", dir=home))
        try:
            yield from self._fill(runtime, environment)
            device = yield from self._verify(runtime, environment)
        except BaseException:
            shutil.rmtree(environment, ignore_errors=True)
            raise
        write_runtime_record(
            runtime.id, RuntimeRecord(folder=environment.name, packages=runtime.packages, gfx=runtime.gfx)
        )
        for old in set(home.glob("env-*")) - {environment}:
            shutil.rmtree(old, ignore_errors=True)
        yield RuntimeOutcome(runtime.id, runtime.title, device)

    def _fill(self, runtime: PlannedRuntime, environment: Path) -> Iterator[Event]:
        yield Progress(f"{runtime.title}: making its environment")
        self._uv(["venv", "--python", runtime.python or sys.executable, str(environment)], "Making its environment")
        install = ["pip", "install", "--python", str(environment)]
        for step in runtime.steps:
            building = self._from_source and bool(step.cmake)
            action = "building (this takes many minutes)" if building else "downloading"
            yield Progress(f"{runtime.title}: {action} {', '.join(step.packages)}")
            command = f"redkiln setup --only {runtime.id} --from-source"
            from_source = f"To build it here, install {runtime.build_needs}, and run `{command}`."
            fix = f"The build needs {runtime.build_needs}." if building else from_source if step.cmake else ""
            source = "the package index" if building or not step.index else step.index
            self._uv([*install, *_step_arguments(step, building)], f"Installing from {source}", fix)
        yield Progress(f"{runtime.title}: installing what a worker needs")
        self._uv([*install, *recipes().worker_packages], "Installing from the package index")

    def _verify(self, runtime: PlannedRuntime, environment: Path) -> Generator[Event, None, str]:
        yield Progress(f"{runtime.title}: checking it on the GPU")
        candidate = Runtime(runtime.id, runtime.title, runtime.engine, str(python_in(environment)), runtime.id, "")
        settings = {"engine": runtime.engine, "gpu": parse_settings(self._overrides).gpu or "auto"}
        try:
            with start_worker(candidate, self._gpu, parse_settings(settings).gpu) as worker:
                *_, loaded = worker.run(Verify(settings), self._stop)
        except RedkilnError as failure:
            needs = f"It needs {runtime.needs}. " if runtime.needs else ""
            raise RedkilnError(failure.cause, f"{needs}See `redkiln doctor`, and {worker_log()}.") from failure
        assert isinstance(loaded, Loaded)
        return loaded.device

    def _uv(self, arguments: list[str], what: str, fix: str = "") -> None:
        # An extra index of the user's would outrank ours, and could bring a CUDA torch.
        variables = {
            name: value for name, value in os.environ.items() if name not in ("UV_INDEX", "UV_EXTRA_INDEX_URL")
        }
        with self._log.open("a+", encoding="utf-8", errors="replace") as log:
            start = log.tell()
            command = [find_uv_bin(), "--no-config", *arguments]
            process = psutil.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=variables)
            if self._wait(process) == 0:
                return
            log.seek(start)
            output = log.read()
        unreachable = any(word in output.lower() for word in _NETWORK_WORDS)
        first_error = next((line.strip(" ×") for line in output.splitlines() if "error" in line or "×" in line), "")  # noqa: RUF001
        cause = f"{what} failed: {'it is out of reach' if unreachable else first_error.removeprefix('error: ')}."
        raise RedkilnError(cause, f"{fix} The log is {self._log}.".strip())

    def _wait(self, process: psutil.Popen) -> int | None:
        self._process = process
        try:
            while not self._stop.is_set():
                with suppress(psutil.TimeoutExpired):
                    code = process.wait(_POLL_S)
                    if not self._stop.is_set():
                        return code
            raise Stopped
        except BaseException:
            self.cancel()
            raise

    def cancel(self) -> None:
        """From any thread. uv and the compilers that it started end now, even if the app is about to exit."""
        self._stop.set()
        with suppress(psutil.NoSuchProcess):
            for started in (*self._process.children(recursive=True), self._process) if self._process else ():
                with suppress(psutil.NoSuchProcess):
                    started.kill()


def _step_arguments(step: Step, building: bool) -> list[str]:
    if building:
        # As config settings, not CMAKE_ARGS: uv's cache then tells a Vulkan build from a HIP one.
        return [
            "--no-deps",
            "--no-binary",
            "llama-cpp-python",
            *(f"-Ccmake.define.{option}" for option in step.cmake),
            *step.packages,
        ]
    index = ["--default-index", step.index] if step.index else []
    # llama-cpp-python's indexes hold nothing else, so its needs come with the worker's.
    return [*index, *(["--no-deps", "--only-binary", ":all:"] if step.cmake else []), *step.packages]
