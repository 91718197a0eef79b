"""Fits in words, for both views."""

from itertools import groupby

from redkiln.app.common.display import ENGINE_TITLES, describe_devices
from redkiln.app.library.fit.assess import Fit, Machine, Verdict
from redkiln.app.library.fit.recommending import Recommendation
from redkiln.engine.common.units import GIB, MISSING, size

ESTIMATE_NOTE = "Decode is in tok/s, estimated from memory bandwidth."
FIT_HEADINGS = ("Fit, context", "Engine", "Est. decode")
_VERDICTS: dict[Verdict, str] = {
    "gpu": "fits",
    "experts_in_ram": "experts in RAM",
    "partly_cpu": "partly on CPU",
    "cpu": "on the CPU",
    "experts_on_disk": "experts on disk",
    "too_large": "too large",
    "no_engine": "cannot load",
    "not_chat": "not a chat model",
    "damaged": "unreadable",
    "unavailable": "unavailable",
    "unknown": "not known",
}


def describe_machine(machine: Machine) -> str:
    ram = f"{size(machine.room.ram)} of RAM"
    if machine.gpu is None:
        return f"No GPU · {ram} free for a model"
    if machine.cards:
        return " + ".join(f"{card.name} ({size(card.available)} free)" for card in machine.cards) + f" · {ram}"
    total = f" {machine.gpu.memory_budget_bytes / GIB:.0f} GB" if machine.gpu.memory_budget_bytes else ""
    room = machine.room
    free = "memory size unknown" if room.for_gpu is None else f"{room.describe(room.for_gpu)} free"
    return f"{machine.gpu.name}{total} · {free}" + ("" if room.gpu_is_ram else f", and {ram}")


def runtime_warning(machine: Machine) -> str:
    return "No GPU runtime yet, so models use the CPU. Run `redkiln setup`." if machine.lacks_runtime else ""


def tokens(count: int) -> str:
    return f"{count // 1024}K" if count >= 1024 else str(count)


def fit_cells(fit: Fit) -> tuple[str, str, str]:
    """Under `FIT_HEADINGS`."""
    if not (fit.runs and fit.context):
        return _VERDICTS[fit.verdict], "none yet" if fit.verdict == "no_engine" else "", ""
    engine = ENGINE_TITLES[fit.engines[0]] if len(fit.engines) == 1 else "either"
    return f"{_VERDICTS[fit.verdict]}, {tokens(fit.context)}", engine, _estimate(fit)


def describe_fit(fit: Fit) -> list[str]:
    if not (fit.runs and fit.context):
        return list(fit.notes)
    engines = " or ".join(ENGINE_TITLES[engine] for engine in fit.engines)
    engines += ", whichever wins a race" if len(fit.engines) > 1 else ""
    spans = []
    for verdict, group in groupby(fit.contexts, lambda one: one.verdict):
        first, *rest = group
        last = rest[-1] if rest else first
        memory = f" ({size(last.memory_bytes)})" if verdict in ("gpu", "cpu") else ""
        span = f"from {tokens(first.context)}" if verdict == "too_large" else f"up to {tokens(last.context)}"
        spans.append(f"{_VERDICTS[verdict]} {span}{memory}")
    return [
        f"Takes {size(fit.memory_bytes)} with a context of {tokens(fit.context)}, on {engines}.",
        *describe_devices(fit.devices),
        f"By context: {'; '.join(spans)}.",
        *fit.notes,
    ]


def describe_recommendation(recommendation: Recommendation, machine: Machine) -> str:
    listed, fit = recommendation.listed, recommendation.fit
    if not listed.memory_gb:
        cause = (
            "No model of the catalogue fits this GPU's free memory and the disk"
            if machine.gpu
            else "With no GPU, large models are slow"
        )
        return f"{cause}, so the offer is {listed.title}.\n{listed.about}"
    if fit is None or not fit.context:
        how = f"Chosen by its size alone, as its fit could not be checked. {recommendation.unchecked_because}"
    else:
        speed = f", at an estimated {_estimate(fit).lstrip('~')} tok/s" if fit.estimated_decode_tps else ""
        how = f"It fits this card with a context of {tokens(fit.context)}{speed}."
    return f"Recommended: {listed.title}\n{listed.about}\n{how}"


def _estimate(fit: Fit) -> str:
    """A rough estimate, so two digits at most."""
    rate = fit.estimated_decode_tps
    return MISSING if rate is None else f"~{float(f'{rate:.2g}' if rate >= 10 else f'{rate:.1g}'):g}"
