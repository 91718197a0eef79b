"""The setup behind a sweep, with nothing private in it."""

import platform
import threading
from collections.abc import Generator
from datetime import date
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import psutil
from msgspec.structs import asdict

from redkiln.app.common.privacy import is_own_repo, without_private
from redkiln.app.config.allow_list import is_shared
from redkiln.app.library.hub.obtain import SYNTHETIC
from redkiln.app.library.local.hashing import sha256_of
from redkiln.app.library.local.naming import quant_inside, quant_of
from redkiln.app.library.local.store import LocalModel, list_models
from redkiln.app.rates.record import AdoptedKnob, Device, Hardware, Model, Record, Software
from redkiln.app.session.session import Session
from redkiln.app.stats.verdict import Grade
from redkiln.engine.api.events import DevicePlan, Progress
from redkiln.engine.gguf.header import read_header
from redkiln.engine.hardware.cpu import cpu_name, usable_cores
from redkiln.engine.hardware.gpu import Gpu
from redkiln.engine.hardware.placement import place
from redkiln.engine.settings import Overrides, flattened


def describe_model(model: LocalModel, stop: threading.Event | None = None) -> Generator[Progress, None, Model]:
    header = read_header(Path(model.path))
    parts = [header, *header.further_parts()]
    name, quant, source = model.name, quant_inside(parts), None
    if model in list_models()[0]:
        name, _, quant = model.short_name.removeprefix(SYNTHETIC).rpartition(":")
        # An import's name is the user's own.
        is_public = model.name.startswith(SYNTHETIC) or ("/" in model.name and not is_own_repo(model.name))
        source = model.name if is_public else None
    elif quant and name.upper().endswith(quant) and len(name) > len(quant) + 1:
        name = name[: -len(quant)].rstrip("-_. ")
    if not source:
        name, quant = without_private(name, [header.architecture]), without_private(quant, [quant_of(quant)])
    return Model(
        name=name,
        quant=quant,
        source=source,
        revision=model.revision,
        sha256=(yield from sha256_of(header.path, stop)),
        bytes=model.bytes,
        synthetic=str(header.metadata.get("general.name", "")).startswith("synthetic "),
    )


def describe_setup(session: Session, model: Model) -> Record:
    """A record with no runs yet."""
    loaded, runtime = session.loaded, session.runtime
    assert loaded and runtime
    on_gpu = bool(loaded.settings.gpu_layers)
    gpus = place(session.settings()).gpus if on_gpu else ()
    gpu, parts = next(iter(gpus), None), loaded.memory_plan.devices if loaded.memory_plan else ()
    devices = tuple(_device(part, gpus, runtime.build) for part in parts)
    effective = {key: value for key, value in flattened(asdict(loaded.settings)).items() if is_shared(key)}
    settings = {key: value for key, value in effective.items() if value is not None} | {"runtime": runtime.build}
    asked = {key for key, value in session.overrides().items() if value != "auto"}
    asked |= {key for key in settings if key.startswith("env.")}  # those that the shell passed on, too
    tuned = session.tuned
    in_force = tuned.knobs_in_force if tuned else []
    together = tuned.profile.result if tuned and not tuned.overridden else None
    return Record(
        created=date.today().isoformat(),
        hardware=Hardware(
            cpu_only=not on_gpu,
            gpu=" + ".join(one.name for one in devices) or (gpu.name if gpu else loaded.device if on_gpu else None),
            gfx=gpu.gfx if gpu else None,
            driver=without_private(gpu.driver) if gpu and gpu.driver else None,
            vram_bytes=gpu.seen_by(runtime.build).memory_budget_bytes if gpu else None,
            cpu=cpu_name(),
            cores=usable_cores(),
            ram_bytes=psutil.virtual_memory().total,
            devices=devices,
        ),
        software=Software(
            redkiln=_own_version(),
            engine=loaded.engine,
            runtime=runtime.build if on_gpu else "cpu",
            versions=loaded.versions,
            system=f"{platform.system()} {platform.release().partition('-')[0].partition('+')[0]}",
        ),
        model=model,
        settings=settings | ({} if on_gpu else {"runtime": "cpu"}),
        chosen=tuple(key for key in settings if key in asked and key not in ("engine", "runtime")),
        adopted=tuple(_graded(trial.knob, trial.change, trial.grade) for trial in in_force),
        grade=_graded("together", {}, together.grade) if together and len(in_force) > 1 else None,
        runs=(),
    )


def _device(part: DevicePlan, gpus: tuple[Gpu, ...], build: str) -> Device:
    if gpu := next((gpu for gpu in gpus if part.pci and gpu.pci == part.pci), None):
        return Device(name=part.name, gfx=gpu.gfx, vram_bytes=gpu.seen_by(build).memory_budget_bytes)
    return Device(name=part.name)


def _graded(knob: str, change: Overrides, grade: Grade | None) -> AdoptedKnob:
    assert grade, "nothing is adopted without a grade"
    name = without_private(knob)
    return AdoptedKnob(knob=name, change=change, verdict=grade.verdict, kl_mean=grade.kl_mean, top1=grade.top1)


def _own_version() -> str | None:
    try:
        return version("redkiln")
    except PackageNotFoundError:
        return None
