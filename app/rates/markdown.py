"""Records as Markdown to paste."""

from collections.abc import Sequence

from redkiln.app.common.display import NOT_RECORDED
from redkiln.app.common.markdown import escaped
from redkiln.app.rates.caption import (
    caption,
    device_title,
    engine_title,
    figure_text,
    model_title,
    reproduce_command,
    summary,
)
from redkiln.app.rates.record import Record, columns_of
from redkiln.app.stats.speed import Rate

_RATES: tuple[Rate, Rate] = ("prefill", "decode")


def to_markdown(records: Sequence[Record]) -> str:
    """One table and its caption. The rest is folded, as GitHub and most forums do with `details`."""
    tiers = [tier for tier in columns_of(records) if any(tier in record.measured_tiers for record in records)]
    rows = [
        [_label(record, records) * (rate == "prefill"), rate, *(figure_text(record, tier, rate) for tier in tiers)]
        for record in records
        for rate in _RATES
    ]
    summaries = list(dict.fromkeys(map(summary, records)))
    if len(summaries) > 1:
        summaries = [f"{model_title(record)}: {summary(record)}" for record in records]
    blocks = [_table(["Model", "tok/s", *tiers], rows, left=2), escaped(" ".join(summaries))]
    blocks.append("<details><summary>Setup, ranges, and how to repeat it</summary>")
    for record in records:
        command = reproduce_command(record)
        lines = [f"- {title}: {escaped(text)}" for title, text in caption(record).items()]
        lines.append(f"- Reproduce: {f'`{command}`' if command else NOT_RECORDED}")
        blocks += [_label(record, records)] * (len(records) > 1) + ["\n".join(lines)]
    for rate in _RATES:
        blocks += [f"{rate.title()}, as a row for a shared table:", rate_table(records, rate)]
    return "\n\n".join([*blocks, "</details>"]) + "\n"


def rate_table(records: Sequence[Record], rate: Rate) -> str:
    """In the form of the community's tables."""
    tiers = columns_of(records)
    rows = [[_label(record, records), *(figure_text(record, tier, rate) for tier in tiers)] for record in records]
    return _table(["Model", *tiers], rows)


def _label(record: Record, among: Sequence[Record]) -> str:
    engine = f", {engine_title(record)}" if len(set(map(engine_title, among))) > 1 else ""
    return f"**{escaped(model_title(record))}** ({escaped(device_title(record) + engine)})"


def _table(header: list[str], rows: list[list[str]], left: int = 1) -> str:
    rule = ["---"] * left + ["---:"] * (len(header) - left)
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))
