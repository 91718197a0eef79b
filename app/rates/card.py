"""A record as an SVG card for a forum post: both rates against the prompt's length."""

import math
import re
import textwrap
from xml.etree.ElementTree import Element, SubElement, tostring

from redkiln.app.common.display import one_line
from redkiln.app.rates.caption import (
    accuracy_text,
    caption,
    device_title,
    engine_title,
    formatted,
    model_title,
)
from redkiln.app.rates.record import Record
from redkiln.app.rates.tiers import CLEAN_RUNS
from redkiln.app.stats.speed import Rate

_WIDTH, _HEIGHT, _MARGIN = 960, 540, 40
_CHART_WIDTH, _CHART_TOP, _CHART_BOTTOM = 424, 176, 396
_AXIS_WIDTH = 52
_BACKGROUND, _GRID, _TEXT, _MUTED = "#161312", "#352d2a", "#f1ebe5", "#a89e96"
_CHARTS: dict[Rate, tuple[str, str]] = {"prefill": ("Prefill", "#f2a541"), "decode": ("Decode", "#f0654f")}


def to_svg(record: Record) -> str:
    size = {"width": str(_WIDTH), "height": str(_HEIGHT), "viewBox": f"0 0 {_WIDTH} {_HEIGHT}"}
    font = {"font-family": "Inter, 'Segoe UI', Helvetica, Arial, sans-serif"}
    card = Element("svg", {"xmlns": "http://www.w3.org/2000/svg", "role": "img", **size, **font})
    SubElement(card, "title").text = _as_xml_text(f"{model_title(record)} ({device_title(record)})")
    _shape(card, "rect", width=_WIDTH, height=_HEIGHT, rx=16, fill=_BACKGROUND)
    _text(card, _MARGIN, 60, _cut(model_title(record), 44), 28, font_weight=700)
    _text(card, _WIDTH - _MARGIN, 58, "redkiln", 18, _CHARTS["decode"][1], text_anchor="end", font_weight=700)
    _text(card, _MARGIN, 90, _cut(f"{device_title(record)} · {engine_title(record)}", 100), 16, _MUTED)
    for index, rate in enumerate(_CHARTS):
        _chart(card, record, rate, _MARGIN + index * (_WIDTH - 2 * _MARGIN - _CHART_WIDTH))

    facts = caption(record)
    is_short = any(len(record.clean_runs(tier)) < CLEAN_RUNS for tier in record.measured_tiers)
    method = f"Median of {CLEAN_RUNS} runs, with their range{'; * marks fewer' * is_short}. Stalls: {facts['Stalls']}."
    disturbed = " Some were timed beside other load." * ("Disturbed" in facts)
    footer = [*textwrap.wrap(one_line(f"Knobs and accuracy: {accuracy_text(record)}"), 135, max_lines=2)]
    for number, line in enumerate([*footer, method + disturbed, facts["Software"]]):
        _text(card, _MARGIN, 462 + 19 * number, _cut(line, 140), 12.5, _MUTED if number >= len(footer) else _TEXT)
    return tostring(card, encoding="unicode") + "\n"


def _chart(card: Element, record: Record, rate: Rate, left: int) -> None:
    title, colour = _CHARTS[rate]
    figures = {tier: figure for tier in record.measured_tiers if (figure := record.figure(tier, rate))}
    step = _round_step(1.12 * max((figure.highest for figure in figures.values()), default=1) / 4)
    plot_left, plot_width = left + _AXIS_WIDTH, _CHART_WIDTH - _AXIS_WIDTH

    def y_of(value: float) -> float:
        return round(_CHART_BOTTOM - (_CHART_BOTTOM - _CHART_TOP) * value / (4 * step), 1)

    _text(card, left, 146, f"{title}, tok/s", 16, colour, font_weight=600)
    for tick in (step * index for index in range(5)):
        _shape(card, "line", x1=plot_left, x2=left + _CHART_WIDTH, y1=y_of(tick), y2=y_of(tick), stroke=_GRID)
        _text(card, plot_left - 8, y_of(tick) + 4, f"{tick:,.10g}", 12, _MUTED, text_anchor="end")
    xs = {tier: round(plot_left + plot_width * (index + 0.5) / len(figures), 1) for index, tier in enumerate(figures)}
    line = " ".join(f"{xs[tier]},{y_of(figure.median)}" for tier, figure in figures.items())
    if len(figures) > 1:
        floor = f"{max(xs.values())},{_CHART_BOTTOM} {min(xs.values())},{_CHART_BOTTOM}"
        _shape(card, "polygon", points=f"{line} {floor}", fill=colour, opacity=0.1)
        _shape(card, "polyline", points=line, fill="none", stroke=colour, stroke_width=3, stroke_linejoin="round")
    for tier, figure in figures.items():
        x, top = xs[tier], y_of(figure.highest)
        _shape(card, "line", x1=x, x2=x, y1=y_of(figure.lowest), y2=top, stroke=_TEXT, stroke_width=2)
        _shape(card, "circle", cx=x, cy=y_of(figure.median), r=5, fill=colour, stroke=_BACKGROUND, stroke_width=2)
        label = formatted(figure.median, rate) + "*" * (len(record.clean_runs(tier)) < CLEAN_RUNS)
        _text(card, x + 6, top - 13, label, 14, text_anchor="middle", font_weight=600)
        _text(card, x, _CHART_BOTTOM + 20, tier, 13, _MUTED, text_anchor="middle")
    _text(card, left, _CHART_BOTTOM + 20, "Prompt", 12, _MUTED)


def _round_step(at_least: float) -> float:
    unit = 10.0 ** math.floor(math.log10(at_least))
    return next(unit * factor for factor in (1, 1.5, 2, 2.5, 3, 4, 5, 6, 8, 10) if unit * factor >= at_least)


def _cut(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 1] + "…"


def _as_xml_text(text: str) -> str:
    return re.sub("[\ufffe\uffff]", "\ufffd", one_line(text))


def _shape(card: Element, kind: str, **attributes: object) -> Element:
    return SubElement(card, kind, {name.replace("_", "-"): str(value) for name, value in attributes.items()})


def _text(card: Element, x: float, y: float, text: str, size: float, fill: str = _TEXT, **attributes: object) -> None:
    _shape(card, "text", x=x, y=y, font_size=size, fill=fill, **attributes).text = _as_xml_text(text)
