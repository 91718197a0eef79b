"""What `setup` would install for a card and a system."""

import sys
from collections.abc import Collection, Iterable

import msgspec
from msgspec.structs import replace

from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.common.units import MIB, size
from redkiln.engine.hardware.facts import gather_facts, is_wsl
from redkiln.engine.hardware.gpu import Gpu
from redkiln.engine.runtimes.installed import has_runtime_record, read_runtime_record
from redkiln.engine.settings import EngineName, nearest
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
    base: tuple[str, ...] = ()
    """Its Python and the worker's packages."""
    outdated: bool = False
    """It is here, but was made for another card or another version of redkiln."""
    from_source: bool = False
    """The one that is here was built on this PC, so the next one is too."""
    only_if_newer: bool = False
    """The one that is here stays, if it works and the new one holds the same packages."""

    @property
    def packages(self) -> tuple[str, ...]:
        return tuple(package for step in self.steps for package in step.packages)

    def summary(self) -> str:
        if self.installed:
            return "installed"
        if self.only_if_newer and not self.outdated:
            return "installed; it is replaced only if there are newer packages"
        cost = f"about {size(self.download_bytes)} to download, {size(self.disk_bytes)} on disk"
        return f"out of date; {cost}" if self.outdated else cost


class SetupPlan(msgspec.Struct, frozen=True):
    card: str
    gfx: str | None
    system: System
    runtimes: tuple[PlannedRuntime, ...]
    left_out: dict[str, str]
    """Why, by runtime title."""
    fixes: dict[str, str] = {}
    """For those that are left out only because this PC lacks something."""

    def describe_left_out(self) -> list[str]:
        lines = (
            f"Left out: {title}, because {why}. {self.fixes.get(title, '')}" for title, why in self.left_out.items()
        )
        return [line.strip() for line in lines]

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


def plan_setup(
    gpu: Gpu | None, system: System = THIS_SYSTEM, only: tuple[str, ...] = (), update: bool = False
) -> SetupPlan:
    """Runtimes named in `only` are planned even if installed, and with no Radeon if they serve any card.

    `update` does the same for those that are here, and leaves out the rest.
    """
    known = [recipe.id for recipe in recipes().runtimes]
    for unknown in set(only) - set(known):
        raise RedkilnError(f"There is no runtime {unknown!r}.", f"Use one of: {', '.join(known)}.")
    planned, left_out = [], {}
    for recipe in recipes().runtimes:
        if only and recipe.id not in only:
            continue
        if update and not has_runtime_record(recipe.id):
            left_out[recipe.title] = "it is not installed"
        elif objection := _objection(recipe, gpu, system, asked_for=bool(only) or update):
            left_out[recipe.title] = objection
        else:
            runtime = _plan_runtime(recipe, gpu.gfx if gpu else None, system)
            if update:
                runtime = replace(runtime, installed=False, only_if_newer=runtime.installed or runtime.outdated)
            elif only:
                runtime = replace(runtime, installed=False, from_source=False)
            planned.append(runtime)
    return SetupPlan(gpu.name if gpu else "no GPU", gpu.gfx if gpu else None, system, tuple(planned), left_out)


def without_unworkable(plan: SetupPlan, from_source: bool = False) -> SetupPlan:
    """For this PC: a runtime that would fail for want of a driver, a library or a compiler is not downloaded."""
    missing, kept, left_out, fixes = _missing_here(), [], dict(plan.left_out), {}
    for runtime in plan.runtimes:
        required = _recipe(runtime.id).prerequisites(plan.system, from_source or runtime.from_source)
        lacks, fix = _describe_missing(() if runtime.installed else required, missing)
        if lacks:
            left_out[runtime.title] = f"this PC lacks {lacks}"
            fixes[runtime.title] = f"{fix} Then run `redkiln setup` again."
        else:
            kept.append(runtime)
    return replace(plan, runtimes=tuple(kept), left_out=left_out, fixes=fixes)


def build_advice(runtime: PlannedRuntime) -> tuple[bool, str]:
    """Whether this PC has the tools to build its llama.cpp, and how to go about that."""
    lacks, fix = _describe_missing(_recipe(runtime.id).build_requires.get(THIS_SYSTEM, ()), _missing_here())
    command = f"`redkiln setup --only {runtime.id} --from-source`"
    if lacks:
        return False, f"To build it here, this PC needs {lacks}. {fix} Then run {command}."
    return True, f"To build it here, run {command}. That needs {runtime.build_needs}."


def _missing_here() -> tuple[str, ...]:
    return gather_facts(None, None, False).missing


def _recipe(runtime_id: str) -> Recipe:
    return next(recipe for recipe in recipes().runtimes if recipe.id == runtime_id)


def _describe_missing(required: Iterable[str], missing: Collection[str]) -> tuple[str, str]:
    lacking = [recipes().prerequisites[name] for name in required if name in missing]
    return " and ".join(one.title for one in lacking), " ".join(dict.fromkeys(one.fix for one in lacking))


def _objection(recipe: Recipe, gpu: Gpu | None, system: System, asked_for: bool) -> str:
    if gpu is None or not gpu.is_radeon:
        if asked_for and not recipe.targets:
            return ""
        return (
            "WSL hides a Radeon from redkiln; run it on Windows itself" if is_wsl() else "no Radeon was found or chosen"
        )
    if recipe.engine == "triton" and (objection := load_preset(match_preset(gpu.name, gpu.gfx)).triton_objection):
        return f"the Triton engine {objection}"
    return "" if recipe.serves(gpu.gfx, system) else f"it is not built for {gpu.gfx or 'this card'}"


def _plan_runtime(recipe: Recipe, gfx: str | None, system: System) -> PlannedRuntime:
    def for_card(texts: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(text.format(gfx=gfx, triton=recipes().triton[system]) for text in texts)

    steps = tuple(
        replace(step, packages=for_card(step.packages), systems=(system,), cmake=for_card(step.cmake))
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
        base=(f"python{recipe.python or ''}", *recipes().worker_packages),
    )
    if (record := read_runtime_record(recipe.id) if system == THIS_SYSTEM else None) is None:
        return planned
    is_current = (record.packages, record.gfx) == (planned.packages, planned.gfx) and record.base in (
        None,
        planned.base,
    )
    return replace(planned, installed=is_current, outdated=not is_current, from_source=record.from_source)
