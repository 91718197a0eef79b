"""Tuned profiles: what was adopted for a model on a card, with its evidence, and how it lies under the settings."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import msgspec

from redkiln.app.library.store import LocalModel
from redkiln.app.tuner.trial import Goal, Result, Trial
from redkiln.engine.cache import kernels_fingerprint
from redkiln.engine.hardware.gpu import Gpu
from redkiln.engine.paths import profiles_dir
from redkiln.engine.runtimes.installed import Runtime
from redkiln.engine.settings import EngineName, Overrides, parse_settings, spelled, value_of
from redkiln.engine.storage import read_record, write_record

_FORMAT_VERSION = 1
_SAMPLED_BYTES = 2**20


class Profile(msgspec.Struct, frozen=True, kw_only=True):
    created: str
    engine: EngineName
    runtime: str
    chooses_engine: bool
    """Whether its runtime was compared with the others."""
    software: dict[str, str]
    settings: Overrides
    replaces: Overrides = {}
    """Values of the config file that the user agreed to have replaced. Any other value there wins as usual."""
    goal: Goal = "balanced"
    depth: int | None = None
    knobs: tuple[Trial, ...] = ()
    """The trials behind `settings`, those of earlier tunes too."""
    refused: tuple[Trial, ...] = ()
    result: Result | None = None

    def runs_on(self, runtime: Runtime) -> bool:
        return (self.engine, self.runtime) == (runtime.engine, runtime.id)

    def updated_since(self, gpu: Gpu | None, runtime: Runtime) -> list[str]:
        return [part for part, version in software_of(gpu, runtime).items() if self.software.get(part) != version]


class _History(msgspec.Struct, frozen=True, kw_only=True):
    format_version: int = _FORMAT_VERSION
    model: str
    card: str
    profiles: tuple[Profile, ...]
    """Oldest first."""


def software_of(gpu: Gpu | None, runtime: Runtime) -> dict[str, str]:
    kernels = {"kernels": kernels_fingerprint()[:16]} if runtime.engine == "triton" else {}
    return {"driver": (gpu and gpu.driver) or "", "runtime": runtime.version, **kernels}


class ProfileStore:
    """Of one model on one card. The model is known by its content, so it may be moved or renamed."""

    def __init__(self, model: LocalModel, gpu: Gpu | None) -> None:
        self._model, self._card = model.name, f"{gpu.name} {gpu.gfx}" if gpu else "CPU"
        with Path(model.path).open("rb") as file:
            size, start = Path(model.path).stat().st_size, file.read(_SAMPLED_BYTES)
            file.seek(max(size - _SAMPLED_BYTES, 0))
            key = hashlib.sha256(f"{self._card} {size}".encode() + start + file.read()).hexdigest()[:24]
        self.path = profiles_dir() / f"{key}.json"

    def history(self) -> tuple[Profile, ...]:
        return read_record(self.path, _History, _FORMAT_VERSION).profiles if self.path.exists() else ()

    def latest_for(self, runtime: Runtime) -> Profile | None:
        return next((profile for profile in reversed(self.history()) if profile.runs_on(runtime)), None)

    def adopt(self, profile: Profile) -> None:
        self._write((*self.history(), profile))

    def undo(self) -> Profile | None:
        """Remove the latest profile, and return it."""
        if history := self.history():
            self._write(history[:-1])
        return history[-1] if history else None

    def _write(self, profiles: tuple[Profile, ...]) -> None:
        write_record(self.path, _History(model=self._model, card=self._card, profiles=profiles))


@dataclass(frozen=True)
class Layered:
    """A profile under the config file and the command line."""

    profile: Profile
    overrides: Overrides
    overridden: dict[str, str]
    """For each tuned key that has no effect, a sentence that says why."""

    @property
    def knobs_in_force(self) -> list[Trial]:
        return [trial for trial in self.profile.knobs if trial.change.keys().isdisjoint(self.overridden)]


def lay_under(profile: Profile, config: Overrides, command_line: Overrides) -> Layered:
    config = {key: value for key, value in config.items() if profile.replaces.get(key, object()) != value}
    overrides = profile.settings | config | command_line
    tuned, final = parse_settings(profile.settings), parse_settings(overrides)
    overridden = {
        key: f"{'--set' if key in command_line else 'The config file'} has {key}={spelled(value_of(final, key))}, "
        f"which overrides the tuned {key}={spelled(value)}."
        for key, value in profile.settings.items()
        if value_of(final, key) != value_of(tuned, key)
    }
    return Layered(profile, overrides, overridden)


def describe_change(change: Overrides) -> str:
    return ", ".join(f"{key}={spelled(value)}" for key, value in change.items())
