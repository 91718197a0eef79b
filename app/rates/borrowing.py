"""Taking a model, settings or knobs from somebody else's record. None of it is trusted."""

import re
from pathlib import Path

from redkiln.app.config.allow_list import check_shared
from redkiln.app.config.knobs import knob_for
from redkiln.app.rates.record import Record, read_rates
from redkiln.app.rates.tiers import GENERATED_TOKENS, tier_tokens
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.settings import Overrides
from redkiln.presets.knob import Knob

_SOURCE = re.compile(r"(synthetic:[\w-]+|\w[\w.-]*/\w[\w.-]*)(:[\w.-]+)?", re.ASCII)


def read_checked(path: Path) -> Record:
    record = read_rates(path)
    try:
        for settings in (record.settings, *(knob.change for knob in record.adopted)):
            check_shared(settings)
    except RedkilnError as error:
        raise RedkilnError(f"In {path}: {error.cause}", error.fix) from error
    return record


def source_of(record: Record) -> str | None:
    """Only a Hub repo or a synthetic shape: a record must not point at a file here."""
    source = record.model.source or ""
    return source if _SOURCE.fullmatch(source) and not source.lower().endswith(".gguf") else None


def chosen_settings(record: Record) -> Overrides:
    """The engine, and what was not left to the card's defaults."""
    keys = ("engine", *record.chosen)
    return {key: record.settings[key] for key in keys if key in record.settings and key != "runtime"}


def same_setup(record: Record) -> Overrides:
    """Those settings, on the same kind of device and runtime."""
    where = {"gpu": "none"} if record.hardware.cpu_only else {"runtime": record.settings.get("runtime", "auto")}
    return chosen_settings(record) | speculation_of(record) | where


def speculation_of(record: Record) -> Overrides:
    """`auto` would speculate where the record did not. The first release's default was `off`."""
    return {"speculation": "off"} if record.settings.get("speculation", "off") == "off" else {}


def context_of(record: Record) -> Overrides:
    """The context, where it was so short that the last tier was trimmed."""
    last = record.clean_runs(record.measured_tiers[-1])[0] if record.measured_tiers else None
    if last and last.prompt_tokens and last.prompt_tokens < tier_tokens(last.tier):
        return {"context": max(last.prompt_tokens + GENERATED_TOKENS, tier_tokens(last.tier))}
    return {}


def knobs_of_record(path: Path, catalogue: list[Knob]) -> list[Knob]:
    knobs = []
    for number, adopted in enumerate(read_checked(path).adopted, start=1):
        name = adopted.knob if re.fullmatch(r"[a-z0-9][a-z0-9_.-]{0,39}", adopted.knob) else f"shared-{number}"
        knobs.append(knob_for(name, adopted.change, catalogue))
    if not knobs:
        raise RedkilnError(f"{path} has no adopted knobs to try.")
    return knobs
