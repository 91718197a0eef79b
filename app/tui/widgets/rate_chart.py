"""A record's rates against the prompt's length, as bars from zero."""

from textual.content import Content
from textual.widgets import Static

from redkiln.app.rates.caption import few_runs_text, figure_text
from redkiln.app.rates.record import Record
from redkiln.app.stats.speed import Rate

_TIER_WIDTH, _FIGURE_WIDTH = 6, 10
_CHARTS: dict[Rate, tuple[str, str]] = {
    "prefill": ("Prefill, tok/s", "$accent"),
    "decode": ("Decode, tok/s", "$primary"),
}


class RateChart(Static):
    def __init__(self) -> None:
        super().__init__()
        self._record: Record | None = None

    def show(self, record: Record | None) -> None:
        self._record = record
        self.on_resize()

    def on_resize(self) -> None:
        record, half = self._record, max((self.size.width - _TIER_WIDTH) // 2, _FIGURE_WIDTH + 2)
        if not (record and record.measured_tiers):
            self.update("")
            return
        titles = ((title.ljust(half), f"bold {colour}") for title, colour in _CHARTS.values())
        lines = [Content.assemble(" " * _TIER_WIDTH, *titles)]
        for tier in record.measured_tiers:
            lines.append(
                Content.assemble(tier.ljust(_TIER_WIDTH), *(_bar(record, tier, rate, half) for rate in _CHARTS))
            )
        if few_runs := few_runs_text(record):
            lines.append(Content.styled(few_runs, "$foreground-muted"))
        self.update(Content("\n").join(lines))


def _bar(record: Record, tier: str, rate: Rate, width: int) -> Content:
    medians = {one: figure.median for one in record.measured_tiers if (figure := record.figure(one, rate))}
    length = max(round((width - _FIGURE_WIDTH) * medians[tier] / max(medians.values())), 1)
    label = f" {figure_text(record, tier, rate)}"
    return Content.assemble(("━" * length, _CHARTS[rate][1]), label.ljust(width - length))
