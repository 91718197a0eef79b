"""The recipes in runtimes.toml."""

from functools import cache
from importlib.resources import files
from typing import Literal

import msgspec

System = Literal["linux", "windows"]


class Step(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    packages: tuple[str, ...]
    index: str | None = None
    """None for the user's default index."""
    systems: tuple[System, ...] = ("linux", "windows")
    cmake: tuple[str, ...] = ()
    """How to build the same from source. Only llama-cpp-python has this."""
    generator: str | None = None
    """CMake's, where its default will not do."""


class Recipe(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    id: str
    title: str
    engine: Literal["llamacpp", "triton"]
    download_mib: int
    disk_mib: int
    build_needs: str
    steps: tuple[Step, ...] = msgspec.field(name="step")
    python: str | None = None
    """None for the app's own."""
    targets: tuple[str, ...] = ()
    """Empty for any card."""
    more_targets: dict[System, tuple[str, ...]] = {}
    needs: dict[System, str] = {}
    requires: dict[System, tuple[str, ...]] = {}
    """Names of prerequisites, as the next two are."""
    wheel_requires: dict[System, tuple[str, ...]] = {}
    build_requires: dict[System, tuple[str, ...]] = {}

    def prerequisites(self, system: System, from_source: bool) -> tuple[str, ...]:
        further = self.build_requires if from_source else self.wheel_requires
        return tuple(dict.fromkeys((*self.requires.get(system, ()), *further.get(system, ()))))

    def serves(self, gfx: str | None, system: System) -> bool:
        return not self.targets or gfx in (*self.targets, *self.more_targets.get(system, ()))


class Prerequisite(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    title: str
    fix: str


class Recipes(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    worker_packages: tuple[str, ...]
    triton: dict[System, str]
    prerequisites: dict[str, Prerequisite]
    runtimes: tuple[Recipe, ...] = msgspec.field(name="runtime")


@cache
def recipes() -> Recipes:
    return msgspec.toml.decode(files("redkiln.presets").joinpath("runtimes.toml").read_bytes(), type=Recipes)
