"""Graded quants as text, for both views."""

from collections.abc import Sequence

from redkiln.app.common.display import ENGINE_TITLES, rate
from redkiln.app.library.fit.wording import tokens
from redkiln.app.stats.verdict import describe_distance
from redkiln.app.tuner.quant_grade import QuantGrade
from redkiln.engine.common.units import size

COLUMNS = ("Quant", "Size", "Loss", "KL", "Same token", "Answers", "Prefill", "Decode", "Context")
SMALL_LOSS_KL, _CLEAR_LOSS_KL = 0.05, 0.15
_LOSS_SENTENCES = {
    "none": "It predicts exactly as {better} does.",
    "negligible": "It differs from {better} no more than rounding could make it",
    "unclear": "Rounding alone moves this model so much that a loss against {better} would not show",
    "small": "It is a little less accurate than {better}",
    "clear": "It is clearly less accurate than {better}",
    "large": "It is much less accurate than {better}",
}


def loss_of(one: QuantGrade) -> str:
    if one.problem or not one.verdict:
        return "failed" if one.problem else "baseline" if one.engine else ""
    if one.verdict != "degraded":
        return {"identical": "none", "equivalent": "negligible", "inconclusive": "unclear"}[one.verdict]
    kl = one.kl_mean or 0
    return "small" if kl < SMALL_LOSS_KL else "clear" if kl < _CLEAR_LOSS_KL else "large"


def quant_cells(one: QuantGrade) -> tuple[str, ...]:
    """Under `COLUMNS`."""
    accuracy = speed = ("", "", "")
    if one.kl_mean is not None:
        changed = len(one.answers_lost + one.answers_gained)
        accuracy = f"{one.kl_mean:.4f}", f"{one.top1:.1%}", f"{changed} changed" if changed else "same"
    if one.engine:
        prefill, decode = (rate(figure) + "*" * bool(one.disturbance) for figure in (one.prefill_tps, one.decode_tps))
        speed = prefill, decode, tokens(one.longest_context) if one.longest_context else "-"
    return one.quant, size(one.bytes), loss_of(one), *accuracy, *speed


def describe_quant(one: QuantGrade, better: QuantGrade) -> list[str]:
    if one.problem or not one.engine:
        return [one.problem or "It has no figures yet."]
    lines = ["The others are compared with this file."]
    if one.kl_mean is not None and one.top1 is not None:
        sentence = _LOSS_SENTENCES[loss_of(one)].format(better=better.quant)
        figures = f": {describe_distance(one.kl_mean, one.top1, one.limit)}."
        lines = [sentence + figures * (one.verdict != "identical"), _answers(one, better), _speed(one, better)]
    lines += [_placement(one), f"* Its rates may be too low. {one.disturbance}" * bool(one.disturbance)]
    return list(filter(None, lines))


def advice(rows: Sequence[QuantGrade]) -> str:
    """`rows` start with the better file."""
    for losses, words in ((("none", "negligible"), "no loss to speak of"), (("small",), "only a small loss")):
        if good := [one for one in rows[1:] if loss_of(one) in losses and not one.answers_lost]:
            return f"{min(good, key=lambda one: one.bytes).quant} is the smallest with {words} against {rows[0].quant}."
    is_any_judged = any(one.verdict == "degraded" for one in rows)
    return f"No other quant comes close to {rows[0].quant} in accuracy." * is_any_judged


def _placement(one: QuantGrade) -> str:
    layers = "all of it" if one.gpu_layers == one.layers else f"{one.gpu_layers} of {one.layers} layers"
    where = f"with {layers} on the GPU" if one.gpu_layers else "on the CPU"
    context = f", and has room for a context of {one.longest_context:,}" if one.longest_context else ""
    return f"It ran on {ENGINE_TITLES[one.engine]}, {where}{context}." if one.engine else ""


def _answers(one: QuantGrade, better: QuantGrade) -> str:
    changed = {"now always wrong": one.answers_lost, "now always right": one.answers_gained}
    parts = [f"{title}: {', '.join(names)}" for title, names in changed.items() if names]
    asked = f"Of {one.questions} questions that {better.quant} always gets right or always wrong, "
    return (asked + ("; ".join(parts) or "none changed") + ".") * bool(one.questions)


def _speed(one: QuantGrade, better: QuantGrade) -> str:
    decode, prefill = (
        (own or 0) / (others or 1)
        for own, others in ((one.decode_tps, better.decode_tps), (one.prefill_tps, better.prefill_tps))
    )
    share = f"It takes {one.bytes / better.bytes:.0%} of the space"
    if one.disturbance or better.disturbance:
        return f"{share}. To compare its speed with {better.quant}'s, measure again on an idle PC."
    return f"{share}, at {decode:.2f} times the decode rate and {prefill:.2f} times the prefill rate."
