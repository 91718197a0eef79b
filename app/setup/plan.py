"""What `setup` would install for a card and a system."""

import sys

import msgspec

from redkiln.engine.errors import RedkilnError
from redkiln.engine.hardware.gpu import Gpu
from redkiln.engine.runtimes.installed import read_runtime_record
from redkiln.engine.settings import EngineName, nearest
from redkiln.engine.units import MIB, size
from redkiln.presets.devices import known_devices
from redkiln.presets.preset import load_preset, match_preset
from redkiln.presets.runtimes import Recipe, Step, System, recipes

THIS_SYSTEM: System = "windows" if sys.platform == "win32" else "linux"


class PlannedRuntime(msgspec.Struct, frozen=True):
    id: str
    title: str
    engine: EngineName
    python: str | None
    steps: tuple[Step, ...]
    download_bytes: int
    disk_bytes: int
    needs: str | None
    build_needs: str
    gfx: str | None
    """Set where the packages or the build are for one target."""
    installed: bool

    @property
    def packages(self) -> tuple[str, ...]:
        return tuple(package for step in self.steps for package in step.packages)

    def summary(self) -> str:
        return (
            "installed"
            if self.installed
            else f"about {size(self.download_bytes)} to download, {size(self.disk_bytes)} on disk"
        )


class SetupPlan(msgspec.Struct, frozen=True):
    card: str
    gfx: str | None
    system: System
    runtimes: tuple[PlannedRuntime, ...]
    left_out: dict[str, str]
    """Why, by runtime title."""

    @property
    def pending(self) -> list[PlannedRuntime]:
        return [runtime for runtime in self.runtimes if not runtime.installed]


def card_named(name: str) -> Gpu:
    """A card from our table, for planning on behalf of another PC."""
    devices = {device.name.lower(): device for device in known_devices()}
    device = next((device for known, device in devices.items() if f" {known}".endswith(f" {name.lower()}")), None)
    if device is None:
        raise RedkilnError(
            f"redkiln knows no card {name!r}.", f"Did you mean {devices[nearest(name, list(devices))].name!r}?"
        )
    return Gpu(name=device.name, source="sysfs", handle="", gfx=device.gfx)


def plan_setup(gpu: Gpu | None, system: System = THIS_SYSTEM, only: tuple[str, ...] = ()) -> SetupPlan:
    """Runtimes named in `only` are planned even if installed, and with no Radeon if they serve any card."""
    known = [recipe.id for recipe in recipes().runtimes]
    for unknown in set(only) - set(known):
        raise RedkilnError(f"There is no runtime {unknown!r}.", f"Use one of: {', '.join(known)}.")
    planned, left_out = [], {}
    for recipe in recipes().runtimes:
        if only and recipe.id not in only:
            continue
        if objection := _objection(recipe, gpu, system, asked_for=bool(only)):
            left_out[recipe.title] = objection
        else:
            runtime = _plan_runtime(recipe, gpu.gfx if gpu else None, system)
            planned.append(msgspec.structs.replace(runtime, installed=False) if only else runtime)
    return SetupPlan(gpu.name if gpu else "no GPU", gpu.gfx if gpu else None, system, tuple(planned), left_out)


def _objection(recipe: Recipe, gpu: Gpu | None, system: System, asked_for: bool) -> str:
    if gpu is None or not gpu.is_radeon:
        return "" if asked_for and not recipe.targets else "no Radeon was found or chosen"
    if recipe.engine == "triton" and (objection := load_preset(match_preset(gpu.name, gpu.gfx)).triton_objection):
        return f"the Triton engine {objection}"
    return "" if recipe.serves(gpu.gfx, system) else f"it is not built for {gpu.gfx or 'this card'}"


def _plan_runtime(recipe: Recipe, gfx: str | None, system: System) -> PlannedRuntime:
    def for_card(texts: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(text.format(gfx=gfx) for text in texts)

    steps = tuple(
        Step(for_card(step.packages), step.index, (system,), for_card(step.cmake))
        for step in recipe.steps
        if system in step.systems
    )
    planned = PlannedRuntime(
        id=recipe.id,
        title=recipe.title,
        engine=recipe.engine,
        python=recipe.python,
        steps=steps,
        download_bytes=recipe.download_mib * MIB,
        disk_bytes=recipe.disk_mib * MIB,
        needs=recipe.needs.get(system),
        build_needs=recipe.build_needs,
        gfx=gfx if recipe.targets else None,
        installed=False,
    )
    record = read_runtime_record(recipe.id) if system == THIS_SYSTEM else None
    is_current = record is not None and (record.packages, record.gfx) == (planned.packages, planned.gfx)
    return msgspec.structs.replace(planned, installed=is_current)
