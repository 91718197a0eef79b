"""What every export says about a record, as plain text. Each format escapes it in its own way."""

import shlex
import statistics

from redkiln.app.common.display import ENGINE_TITLES, NOT_RECORDED, one_line
from redkiln.app.config.allow_list import check_shared
from redkiln.app.profiles.store import describe_change
from redkiln.app.rates.borrowing import chosen_settings, context_of, same_setup, source_of
from redkiln.app.rates.record import AdoptedKnob, Device, Record
from redkiln.app.rates.tiers import CLEAN_RUNS, GENERATED_TOKENS, tier_tokens
from redkiln.app.stats.speed import Rate
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.common.units import size
from redkiln.engine.settings import Overrides, parse_settings, spelled, value_of

_BUILD_TITLES = {"cpu": "CPU", "vulkan": "Vulkan", "hip": "HIP", "rocm": "ROCm", "cuda": "CUDA"}


def model_title(record: Record) -> str:
    return one_line(" ".join(filter(None, (record.model.name, record.model.quant)))) or NOT_RECORDED


def engine_title(record: Record) -> str:
    engine, build = record.software.engine or NOT_RECORDED, record.software.runtime or ""
    return f"{ENGINE_TITLES.get(engine, engine)} {_BUILD_TITLES.get(build, build)}".strip()


def device_title(record: Record) -> str:
    """It says what a reader must not miss: random weights, no GPU, or drafts."""
    hardware = record.hardware
    devices = hardware.devices or [Device(name=hardware.gpu or NOT_RECORDED, gfx=hardware.gfx)]
    cards = " + ".join(", ".join(filter(None, [_card_title(one.name), one.gfx])) for one in devices)
    parts = ["CPU only", hardware.cpu] if hardware.cpu_only else [cards]
    drafts = "with speculation" if any(run.draft_acceptance is not None for run in record.runs) else ""
    return ", ".join(filter(None, ["synthetic weights" if record.model.synthetic else "", *parts, drafts]))


def _card_title(name: str) -> str:
    name = name.replace("Radeon RX", "RX")
    return f"AMD {name}" if name.startswith(("RX", "Radeon")) else name


def formatted(tokens_per_second: float, rate: Rate) -> str:
    return f"{tokens_per_second:,.{1 if rate == 'decode' else 0}f}"


def figure_text(record: Record, tier: str, rate: Rate) -> str:
    figure, clean = record.figure(tier, rate), len(record.clean_runs(tier))
    if figure is None:
        return "-"
    return formatted(figure.median, rate) + "*" * (clean < CLEAN_RUNS)


def few_runs_text(record: Record) -> str:
    """What the star on a figure means."""
    counts = {tier: len(record.clean_runs(tier)) for tier in record.measured_tiers}
    few = ", ".join(f"{count} at {tier}" for tier, count in counts.items() if count < CLEAN_RUNS)
    return f"* From fewer than {CLEAN_RUNS} runs ({few}), as the others stalled or were not made." * bool(few)


def summary(record: Record) -> str:
    """The one caption that is not folded away: all that changes what the figures mean."""
    tuned = "; ".join(f"{describe_change(knob.change)} (accuracy: {_told(knob.verdict)})" for knob in record.adopted)
    by_hand = describe_change(_ungraded(record))
    sentences = [
        f"Tokens a second by prompt length, the median of {CLEAN_RUNS} runs on {engine_title(record)}.",
        f"Tuned: {tuned}." * bool(tuned),
        f"Set by hand: {by_hand}." * bool(by_hand),
        "Other programs disturbed some runs." * any(run.disturbance for run in record.runs),
        few_runs_text(record),
    ]
    return " ".join(filter(None, sentences))


def _ungraded(record: Record) -> Overrides:
    graded = {key for knob in record.adopted for key in knob.change}
    return {key: value for key, value in chosen_settings(record).items() if key not in {"engine", *graded}}


def accuracy_text(record: Record) -> str:
    parts = [f"{describe_change(knob.change)}: {_grade_text(knob)}" for knob in record.adopted]
    parts += [f"together: {_grade_text(record.grade)}"] if record.grade else []
    if ungraded := _ungraded(record):
        parts.append(f"{describe_change(ungraded)}: set by hand, not graded")
    return "; ".join(parts) or "none, so the engine's defaults"


def caption(record: Record) -> dict[str, str]:
    hardware, software, model = record.hardware, record.software, record.model
    versions = [f"redkiln {_told(software.redkiln)}", engine_title(record)]
    versions += [f"{name} {version}" for name, version in software.versions.items()]
    versions += [_told(software.system)] + ([] if hardware.cpu_only else [f"driver {_told(hardware.driver)}"])
    cards = [(f"{one.name} with", one.vram_bytes) for one in hardware.devices if one.gfx or one.vram_bytes]
    memory = [("RAM", hardware.ram_bytes), *(cards or [("GPU memory", hardware.vram_bytes)] * (not hardware.cpu_only))]
    machine = [f"CPU {_told(hardware.cpu)}" + (f" ({hardware.cores} cores)" if hardware.cores else "")]
    machine += [f"{name} {size(amount) if amount else NOT_RECORDED}" for name, amount in memory]
    shown: tuple[str, ...] = (
        "kv_type",
        "flash_attention",
        "prefill_chunk",
        "threads" if hardware.cpu_only else "gpu_layers",
    )
    shown += tuple(key for key in ("cpu_expert_layers", "expert_cache") if key in record.settings)
    lines = {
        "Software": ", ".join(versions),
        "Machine": ", ".join(machine),
        "Model": f"{model.source or model_title(record)}, "
        f"revision {_told(model.revision)}, SHA-256 {_told(model.sha256)}",
        "Method": f"median of {CLEAN_RUNS} runs on an empty cache; {GENERATED_TOKENS} greedy tokens after prose that "
        f"does not repeat; measured {_told(record.created)}",
        "Settings": describe_change({key: record.settings.get(key, NOT_RECORDED) for key in shown}),
        "Ranges (prefill, decode)": "; ".join(_ranges(record, tier) for tier in record.measured_tiers),
        "Layers on each device": _split(record),
        "Speculation": _speculation(record),
        "Tokens a step": _by_tier(record, "tokens_per_step", ".2f"),
        "Drafted tokens kept": _by_tier(record, "draft_acceptance", ".0%"),
        "Expert cache hits": _by_tier(record, "expert_hit_rate", ".0%"),
        "Stalls": _stalls(record),
        "Disturbed": "; ".join(
            dict.fromkeys(f"{run.tier}: {run.disturbance.rstrip('.')}" for run in record.runs if run.disturbance)
        ),
        "Left out": "; ".join(f"{tier} {record.left_out[tier]}" for tier in sorted(record.left_out, key=tier_tokens)),
        "Knobs and accuracy": accuracy_text(record),
    }
    return {title: text for title, text in lines.items() if text}


def reproduce_command(record: Record) -> str | None:
    """None where the settings fail the allow-list: people paste this into a shell."""
    chosen = same_setup(record) | context_of(record) | {"profile": False}
    if (cards := sum(bool(one.gfx or one.vram_bytes) for one in record.hardware.devices)) > 1:
        chosen["gpu"] = ",".join(map(str, range(cards)))
    try:
        check_shared(chosen_settings(record) | {"runtime": chosen.get("runtime", "auto")})
        settings = parse_settings(chosen)
    except RedkilnError:
        return None
    words = ["redkiln", "bench", source_of(record) or "MODEL.gguf", "--tiers", ",".join(record.measured_tiers) or "1K"]
    return shlex.join(
        words + [word for key in chosen for word in ("--set", f"{key}={spelled(value_of(settings, key))}")]
    )


def _told(text: str | None) -> str:
    return text or NOT_RECORDED


def _grade_text(knob: AdoptedKnob) -> str:
    has_figures = knob.kl_mean is not None and knob.top1 is not None and knob.verdict != "identical"
    return _told(knob.verdict) + (f" (same next token {knob.top1:.1%}, KL {knob.kl_mean:.2g})" if has_figures else "")


def _ranges(record: Record, tier: str) -> str:
    rates: tuple[Rate, Rate] = ("prefill", "decode")
    figures = {rate: figure for rate in rates if (figure := record.figure(tier, rate))}
    ranges = (f"{formatted(one.lowest, rate)} to {formatted(one.highest, rate)}" for rate, one in figures.items())
    run = record.clean_runs(tier)[0]
    remarks = [f"trimmed to {run.prompt_tokens:,}"] if run.prompt_tokens not in (None, tier_tokens(tier)) else []
    if run.gpu_layers not in (None, record.settings.get("gpu_layers")):
        remarks.append(f"{run.gpu_layers} GPU layers")
    return f"{tier} {', '.join([*ranges, *remarks])}"


def _split(record: Record) -> str:
    tiers: dict[tuple[int, ...], list[str]] = {}
    for tier in record.measured_tiers if record.hardware.devices else ():
        tiers.setdefault(record.clean_runs(tier)[0].device_layers, []).append(tier)
    return "; ".join(
        ", ".join(f"{one.name} {count}" for one, count in zip(record.hardware.devices, layers, strict=False))
        + f" at {', '.join(names)}" * (len(tiers) > 1)
        for layers, names in tiers.items()
    )


def _by_tier(record: Record, field: str, form: str) -> str:
    figures = {
        tier: [figure for run in record.clean_runs(tier) if (figure := getattr(run, field)) is not None]
        for tier in record.measured_tiers
    }
    return "; ".join(f"{tier} {statistics.median(each):{form}}" for tier, each in figures.items() if each)


def _speculation(record: Record) -> str:
    way = str(record.settings.get("speculation", "off"))
    if way == "lookup" and not any(run.draft_acceptance is not None for run in record.runs):
        return "lookup, which had no part in these rates"
    drafter = {"mtp": "the model's draft layer", "model": "a draft model"}.get(way, way)
    return way if way == "off" else f"{drafter}, up to {record.settings.get('draft_tokens', NOT_RECORDED)} tokens"


def _stalls(record: Record) -> str:
    counts = {tier: sum(run.stall for run in record.runs_of(tier)) for tier in {run.tier: 0 for run in record.runs}}
    return "; ".join(f"{count} at {tier}, left out" for tier, count in counts.items() if count) or "none"
