"""Setting up the sweep of somebody else's record on this machine."""

from collections.abc import Callable
from dataclasses import dataclass

from redkiln.app.config.allow_list import is_shared
from redkiln.app.config.file import layered_overrides
from redkiln.app.library.local.store import LocalModel, find_model, spellings
from redkiln.app.rates.borrowing import chosen_settings, context_of, source_of, speculation_of
from redkiln.app.rates.record import Record
from redkiln.app.rates.sweep import SweepRequest
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.hardware.placement import place
from redkiln.engine.runtimes.installed import installed_runtimes
from redkiln.engine.runtimes.routes import drives
from redkiln.engine.settings import Overrides, parse_settings
from redkiln.presets.variables import UNSET, allowed_variables


@dataclass(frozen=True)
class Reproduction:
    overrides: Overrides
    request: SweepRequest
    notes: list[str]


def model_for(record: Record, may_download: Callable[[str], bool]) -> str:
    if (source := source_of(record)) is None:
        raise RedkilnError("The record does not say where its model comes from.", "Name your copy with --model.")
    if not (find_model(source) or may_download(source)):
        raise RedkilnError(f"{source} is not in your library.", "Add --yes to get it, or name your copy with --model.")
    return source


def plan_reproduction(record: Record, model: LocalModel, command_line: Overrides) -> Reproduction:
    """With the record's settings, and none of this user's but where to run and how much memory to take."""
    if not record.measured_tiers:
        raise RedkilnError("The record has no run that counts, so there is nothing to reproduce.")
    config = layered_overrides(spellings(model.name), {})
    overrides: Overrides = {key: "auto" for key in config if is_shared(key) or key in ("context", "draft_model")}
    overrides |= {f"env.{name}": UNSET for name in allowed_variables()}
    overrides |= {"profile": False} | chosen_settings(record) | ({"gpu": "none"} if record.hardware.cpu_only else {})
    overrides |= context_of(record) | speculation_of(record)

    notes, software = [], record.software
    gpu = place(parse_settings(config, {"gpu": overrides.get("gpu", config.get("gpu", "auto"))}, command_line)).gpu
    usable = [one for one in installed_runtimes() if one.engine == software.engine and (drives(one, gpu) or not gpu)]
    if same := next((one for one in usable if one.build == software.runtime), None):
        overrides["runtime"] = same.id
    elif not record.hardware.cpu_only and not (usable and gpu):
        # Their engine on this CPU could take days, and would reproduce nothing.
        overrides = {key: value for key, value in overrides.items() if key not in chosen_settings(record)}
        notes.append("Its engine cannot use a GPU here, so your own engine runs, without the record's settings.")
    if record.hardware.devices and not parse_settings(config, command_line).is_split:
        notes.append("The record's model was split over several devices. For two cards, add --set gpu=0,1.")
    return Reproduction(overrides | command_line, SweepRequest(record.measured_tiers), notes)
