"""Two records side by side: how each rate changed, and everything else that differs."""

from collections.abc import Iterator

import msgspec

from redkiln.app.common.display import NOT_RECORDED, aligned
from redkiln.app.measure.wording import with_spread
from redkiln.app.rates.record import Record, columns_of
from redkiln.app.stats.speed import Rate, Spread
from redkiln.engine.common.units import size
from redkiln.engine.settings import spelled


class Difference(msgspec.Struct, frozen=True):
    what: str
    first: str
    second: str


class Change(msgspec.Struct, frozen=True):
    tier: str
    rate: Rate
    first: Spread | None
    second: Spread | None
    change: float | None = None
    lowest: float | None = None
    """With `highest`, the range that any two of the runs give."""
    highest: float | None = None

    @property
    def is_within_spread(self) -> bool:
        return self.lowest is not None and self.highest is not None and self.lowest <= 0 <= self.highest


class Comparison(msgspec.Struct, frozen=True):
    changes: list[Change]
    differences: list[Difference]


def compare(first: Record, second: Record) -> Comparison:
    return Comparison(list(_changes(first, second)), differences(first, second) + _tier_differences(first, second))


def differences(first: Record, second: Record) -> list[Difference]:
    one, other = _facts(first), _facts(second)

    def told(facts: dict[str, str], what: str) -> str:
        return facts.get(what, "unset" if what.startswith("settings.env.") else NOT_RECORDED)

    found = (Difference(what, told(one, what), told(other, what)) for what in one | other)
    return [difference for difference in found if difference.first != difference.second]


def describe_differences(found: list[Difference], titles: tuple[str, str]) -> str:
    if not found:
        return "The card, driver, versions, model and settings are the same."
    return "\n".join(aligned([("DIFFERS", *titles), *((one.what, one.first, one.second) for one in found)]))


def describe_comparison(comparison: Comparison, titles: tuple[str, str]) -> str:
    rows = [(one.tier, one.rate, _figure(one.first), _figure(one.second), _change(one)) for one in comparison.changes]
    parts = ["\n".join(aligned([("PROMPT", "RATE", *titles, "CHANGE"), *rows]))]
    parts.append(describe_differences(comparison.differences, titles))
    if (count := len(comparison.differences)) > 1:
        parts.append(f"{count} things differ, so no one of them can be credited with a change.")
    return "\n\n".join(parts)


def _figure(spread: Spread | None) -> str:
    return with_spread(spread) if spread else "-"


def _change(one: Change) -> str:
    if one.change is None:
        return "-"
    spread = "within spread" if one.is_within_spread else f"{one.lowest:+.0%} to {one.highest:+.0%}"
    return f"{one.change:+.1%} ({spread})"


def _changes(first: Record, second: Record) -> Iterator[Change]:
    rates: tuple[Rate, Rate] = ("prefill", "decode")
    for name in rates:
        for tier in columns_of([first, second]):
            one, other = first.figure(tier, name), second.figure(tier, name)
            if one and other:
                ratios = other.median / one.median, other.lowest / one.highest, other.highest / one.lowest
                yield Change(tier, name, one, other, *(ratio - 1 for ratio in ratios))
            elif one or other:
                yield Change(tier, name, one, other)


def _tier_differences(first: Record, second: Record) -> list[Difference]:
    found = []
    for tier in first.measured_tiers:
        for field in ("prompt_tokens", "gpu_layers") if tier in second.measured_tiers else ():
            one, other = (getattr(record.clean_runs(tier)[0], field) for record in (first, second))
            if one != other and (field == "prompt_tokens" or first.settings.get(field) == second.settings.get(field)):
                found.append(
                    Difference(f"{tier}.{field}", *(NOT_RECORDED if n is None else str(n) for n in (one, other)))
                )
    return found


def _facts(record: Record) -> dict[str, str]:
    parts = {
        "hardware": msgspec.structs.asdict(record.hardware) | {"devices": None},
        "software": msgspec.structs.asdict(record.software) | {"versions": None} | record.software.versions,
        "model": msgspec.structs.asdict(record.model),
        "settings": {key: value for key, value in record.settings.items() if key not in ("engine", "runtime")},
    }
    return {
        f"{part}.{key}": size(value) if key in ("vram_bytes", "ram_bytes") and type(value) is int else spelled(value)
        for part, facts in parts.items()
        for key, value in facts.items()
        if value is not None
    }
