"""Records as the tables that the community pastes."""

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
)
from redkiln.app.rates.record import Record, columns_of
from redkiln.app.stats.speed import Rate

_TITLES: dict[Rate, str] = {"prefill": "Prompt", "decode": "Output"}


def to_markdown(records: Sequence[Record]) -> str:
    blocks = [block for rate, title in _TITLES.items() for block in (f"{title}, tok/s", rate_table(records, rate))]
    short = []
    for record in records:
        tier = next(iter(record.measured_tiers), "1K")
        label = f"{_label(record, records)} at {tier}"
        short.append([label, figure_text(record, tier, "decode"), figure_text(record, tier, "prefill")])
    blocks.append(_table(["Model", "Decode", "Prefill"], short))
    for record in records:
        command = reproduce_command(record)
        lines = [f"- {title}: {escaped(text)}" for title, text in caption(record).items()]
        lines.append(f"- Reproduce: {f'`{command}`' if command else NOT_RECORDED}")
        blocks += [_label(record, records)] * (len(records) > 1) + ["\n".join(lines)]
    return "\n\n".join(blocks) + "\n"


def rate_table(records: Sequence[Record], rate: Rate) -> str:
    tiers = columns_of(records)
    rows = [[_label(record, records), *(figure_text(record, tier, rate) for tier in tiers)] for record in records]
    return _table(["Model", *tiers], rows)


def _label(record: Record, among: Sequence[Record]) -> str:
    engine = f", {engine_title(record)}" if len(set(map(engine_title, among))) > 1 else ""
    return f"**{escaped(model_title(record))}** ({escaped(device_title(record) + engine)})"


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] + ["---:"] * (len(header) - 1), *rows))
