"""A sweep's record. Every export is a function of it alone. None is what was not recorded."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from redkiln.app.measure.disturbance import STALL_SHARE
from redkiln.app.rates.tiers import STANDARD_TIERS, TIER_PATTERN, tier_tokens
from redkiln.app.stats.speed import Rate, Spread, spread
from redkiln.engine.common.errors import RedkilnError, from_os_error
from redkiln.engine.common.paths import rates_dir
from redkiln.engine.common.storage import read_record
from redkiln.engine.common.units import MIB
from redkiln.engine.common.user_files import files_ending
from redkiln.engine.settings import Share
from redkiln.presets.knob import Value

FORMAT_VERSION = 1
_LARGEST_RECORD = 4 * MIB
Tier = Annotated[str, Meta(pattern=TIER_PATTERN)]
PerSecond = Annotated[float, Meta(ge=1e-6, le=1e9)]
Amount = Annotated[int, Meta(ge=0, le=2**62)]


class Device(msgspec.Struct, frozen=True, kw_only=True):
    """One of those that a model was split over."""

    name: str
    gfx: str | None = None
    vram_bytes: Amount | None = None


class Hardware(msgspec.Struct, frozen=True, kw_only=True):
    cpu_only: bool = False
    gpu: str | None = None
    gfx: str | None = None
    driver: str | None = None
    vram_bytes: Amount | None = None
    cpu: str | None = None
    cores: Amount | None = None
    ram_bytes: Amount | None = None
    devices: Annotated[tuple[Device, ...], Meta(max_length=32)] = ()
    """`gpu` then names them all, and `gfx` and `vram_bytes` are the first's."""


class Software(msgspec.Struct, frozen=True, kw_only=True):
    redkiln: str | None = None
    engine: str | None = None
    runtime: str | None = None
    """The build: `cpu`, `vulkan`, `hip`, `rocm` or `cuda`."""
    versions: dict[str, str] = {}
    system: str | None = None


class Model(msgspec.Struct, frozen=True, kw_only=True):
    name: str | None = None
    quant: str | None = None
    source: str | None = None
    """What `pull` takes. None for a local file."""
    revision: str | None = None
    sha256: str | None = None
    bytes: Amount | None = None
    synthetic: bool = False


class AdoptedKnob(msgspec.Struct, frozen=True, kw_only=True):
    knob: str
    change: dict[str, Value]
    verdict: str | None = None
    kl_mean: float | None = None
    top1: float | None = None


class Run(msgspec.Struct, frozen=True, kw_only=True):
    tier: Tier
    prefill_tps: PerSecond
    decode_tps: PerSecond
    stall: bool = False
    prompt_tokens: Amount | None = None
    gpu_layers: Amount | None = None
    disturbance: str | None = None
    tokens_per_step: Annotated[float, Meta(ge=0, le=1000)] | None = None
    """Only where something drafted."""
    draft_acceptance: Share | None = None
    expert_hit_rate: Share | None = None
    device_layers: tuple[Amount, ...] = ()
    """On each of the hardware's `devices`."""


class Record(msgspec.Struct, frozen=True, kw_only=True, dict=True):
    format_version: int = FORMAT_VERSION
    created: str | None = None
    hardware: Hardware
    software: Software
    model: Model
    settings: dict[str, Value]
    """Those that took effect, under their flat keys."""
    chosen: tuple[str, ...] = ()
    """The keys of `settings` that were not left to their defaults."""
    adopted: tuple[AdoptedKnob, ...] = ()
    grade: AdoptedKnob | None = None
    """Of the latest tune's knobs together."""
    runs: Annotated[tuple[Run, ...], Meta(max_length=1000)] = msgspec.field(name="cells")
    left_out: dict[Tier, str] = {}
    """Why a tier has no runs."""

    def runs_of(self, tier: str) -> list[Run]:
        return list(self._runs_by_tier.get(tier, ()))

    @cached_property
    def _runs_by_tier(self) -> dict[str, list[Run]]:
        by_tier: dict[str, list[Run]] = {}
        for run in self.runs:
            by_tier.setdefault(run.tier, []).append(run)
        return by_tier

    def clean_runs(self, tier: str) -> list[Run]:
        return [run for run in self.runs_of(tier) if not run.stall]

    def figure(self, tier: str, rate: Rate) -> Spread | None:
        runs = self.clean_runs(tier)
        return spread([run.decode_tps if rate == "decode" else run.prefill_tps for run in runs]) if runs else None

    @cached_property
    def measured_tiers(self) -> list[str]:
        return sorted({run.tier for run in self.runs if not run.stall}, key=tier_tokens)

    def with_run(self, new: Run) -> "Record":
        """A faster run can show that an earlier one had stalled."""
        best = max(run.decode_tps for run in (*self.runs_of(new.tier), new))
        runs = tuple(
            msgspec.structs.replace(run, stall=run.decode_tps < STALL_SHARE * best) if run.tier == new.tier else run
            for run in (*self.runs, new)
        )
        left_out = {tier: why for tier, why in self.left_out.items() if tier != new.tier}
        return msgspec.structs.replace(self, runs=runs, left_out=left_out)


def columns_of(records: Iterable[Record]) -> list[str]:
    """The standard tiers, so that a row pastes into any such table, and any others that were run."""
    return sorted({*STANDARD_TIERS, *(run.tier for record in records for run in record.runs)}, key=tier_tokens)


def read_rates(path: Path) -> Record:
    fix = "It may be cut short, or no rates record at all."
    written = read_record(path, dict[str, Any], FORMAT_VERSION, fix, _LARGEST_RECORD)
    try:
        record = msgspec.convert(written, Record)
    except msgspec.ValidationError as error:
        raise RedkilnError(f"{path} is damaged: {str(error)[-300:]}.", fix) from error
    if key := next(_miscased_keys(written, record), None):
        raise RedkilnError(f"{path} has the key {key!r}.", f"Write it as {key.lower()!r}.")
    return record


def _miscased_keys(written: Any, read: object) -> Iterator[str]:
    """An unknown key is passed over, so `"Stall": true` would count a stalled run."""
    if isinstance(read, msgspec.Struct):
        names = dict(zip(read.__struct_encode_fields__, read.__struct_fields__, strict=True))
        for key, value in written.items():
            if key in names:
                yield from _miscased_keys(value, getattr(read, names[key]))
            elif key.lower() in names:
                yield key
    elif isinstance(read, tuple):
        for pair in zip(written, read, strict=True):
            yield from _miscased_keys(*pair)


def saved_records() -> tuple[list[tuple[Path, Record]], list[RedkilnError]]:
    """The newest first, and what is wrong with each that cannot be read."""
    records, problems = [], []
    for path in reversed(files_ending(rates_dir(), ".json")):
        try:
            records.append((path, read_rates(path)))
        except RedkilnError as problem:
            problems.append(problem)
        except OSError as error:
            problems.append(from_os_error(error))
    return records, problems
