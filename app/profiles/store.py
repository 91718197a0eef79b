"""Tuned profiles: what was adopted for a model on a card, with its evidence, and how it lies under the settings."""

import hashlib
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import msgspec

from redkiln.app.config.file import layered_overrides
from redkiln.app.library.local.hashing import sha256_of
from redkiln.app.library.local.store import LocalModel, spellings
from redkiln.app.profiles.trial import Goal, Result, TimedText, Trial
from redkiln.engine.api.events import Progress
from redkiln.engine.common.cached_results import kernels_fingerprint
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.common.paths import profiles_dir
from redkiln.engine.common.storage import locked, move, read_record, require_not_newer, write_record
from redkiln.engine.hardware.gpu import Gpu
from redkiln.engine.hardware.placement import place
from redkiln.engine.runtimes.installed import Runtime
from redkiln.engine.settings import EngineName, Overrides, Settings, parse_settings, spelled, value_of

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
    timed_on: TimedText = "mixed"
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


def _card_name(gpu: Gpu | None) -> str:
    return f"{gpu.name} {gpu.gfx}" if gpu else "CPU"


class ProfileStore:
    """Of one model's weights on one set of cards. They are known by their content, so the file may be moved or renamed.

    A file's name starts with a digest of the model's two ends, so that only a model that was tuned is hashed whole.
    """

    def __init__(self, model: LocalModel, gpu: Gpu | None, others: Sequence[str] = ()) -> None:
        """`others` name the further devices that the model is split over."""
        self._model, self._card = model.name, " + ".join([_card_name(gpu), *others])
        self._file = Path(model.path)
        with self._file.open("rb") as file:
            size, start = self._file.stat().st_size, file.read(_SAMPLED_BYTES)
            file.seek(max(size - _SAMPLED_BYTES, 0))
            self._ends = hashlib.sha256(f"{self._card} {size}".encode() + start + file.read()).hexdigest()[:24]
        self._path: Path | None = None

    @classmethod
    def for_settings(cls, model: LocalModel, settings: Settings) -> Self:
        """Of all the devices that a load with `settings` uses. Other PCs are known by a digest of their addresses."""
        placement = place(settings)
        others = [_card_name(gpu) for gpu in placement.gpus[1:]]
        others += [f"remote {hashlib.sha256(ascii(settings.remote).encode()).hexdigest()[:8]}"] * bool(settings.remote)
        return cls(model, placement.gpu, others)

    @property
    def path(self) -> Path:
        """Slow for weights that were never hashed, unless `identify` has run."""
        deque(self.identify(), maxlen=0)
        assert self._path
        return self._path

    @property
    def may_exist(self) -> bool:
        return any(profiles_dir().glob(f"{self._ends}*.json"))

    @property
    def has_only_other_weights(self) -> bool:
        others = (path for path in profiles_dir().glob(f"{self._ends}-*.json") if ".tune" not in path.suffixes)
        return any(path != self.path for path in others) and not self.path.exists()

    def identify(self, stop: threading.Event | None = None) -> Iterator[Progress]:
        if self._path is None:
            weights = yield from sha256_of(self._file, stop)
            self._path = _claimed(profiles_dir() / f"{self._ends}.json", weights)

    def history(self) -> tuple[Profile, ...]:
        exists = self.may_exist and self.path.exists()
        return read_record(self.path, _History, _FORMAT_VERSION).profiles if exists else ()

    def adopt(self, profile: Profile) -> None:
        with locked(self.path):
            self._write((*self.history(), profile))

    def undo(self) -> Profile | None:
        """Remove the latest profile, and return it."""
        with locked(self.path):
            if history := self.history():
                self._write(history[:-1])
        return history[-1] if history else None

    def _write(self, profiles: tuple[Profile, ...]) -> None:
        write_record(self.path, _History(model=self._model, card=self._card, profiles=profiles))


def _claimed(unnamed: Path, weights: str) -> Path:
    """The first release's files do not name their weights. They go to the first that are used with them."""
    path = unnamed.with_stem(f"{unnamed.stem}-{weights[:16]}")
    for suffix in (".json", ".tune.json"):
        if (old := unnamed.with_suffix(suffix)).exists() and not path.with_suffix(suffix).exists():
            try:
                require_not_newer(old, _FORMAT_VERSION)
                move(old, path.with_suffix(suffix))
            except FileNotFoundError:  # another process has just moved it
                continue
            except (OSError, RedkilnError):  # read-only, or a later release's: it is used where it is
                return path if path.exists() else unnamed
    return path


def identify_if_tuned(model: LocalModel, command_line: Overrides, stop: threading.Event | None) -> Iterator[Progress]:
    """Before a load, so that hashing a moved or changed model shows its progress and can be stopped."""
    settings = parse_settings(layered_overrides(spellings(model.name), command_line))
    if settings.profile and (store := ProfileStore.for_settings(model, settings)).may_exist:
        yield from store.identify(stop)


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


def describe_tuned(change: Overrides, trials: Iterable[Trial]) -> str:
    """An environment variable goes by the name of the knob that set it."""
    titles = {key: one.title for one in trials for key in one.change if key.startswith("env.")}
    return ", ".join(dict.fromkeys(titles.get(key) or describe_change({key: value}) for key, value in change.items()))
