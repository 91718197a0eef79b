"""A checkup as Markdown, to paste into a bug report."""

import re
from collections.abc import Sequence

from redkiln.app.common.display import duration, printable, rate
from redkiln.app.common.markdown import escaped
from redkiln.app.setup.checkup.results import Checkup
from redkiln.engine.common.units import MISSING


def summary(checkup: Checkup) -> str:
    total, failed = len(checkup.checks), len(checkup.failed)
    if checkup.unfinished:
        return f"The checkup ended early, during the check “{checkup.unfinished}”. Before it, {failed} failed."
    outcome = f"{failed} of {total} checks failed" if failed else f"All {total} checks passed"
    return f"{outcome}, in {duration(checkup.seconds)}."


def timing_rows(checkup: Checkup) -> list[list[str]]:
    rows = [["Model", "Runtime", "Prefill tok/s", "Decode tok/s", "Decode GB/s", "Share of bandwidth"]]
    for one in checkup.timings:
        share = MISSING if one.share_of_bandwidth is None else f"{one.share_of_bandwidth:.0%}"
        rows.append([one.model, one.runtime, *map(rate, (one.prefill_tps, one.decode_tps, one.decode_gb_per_s)), share])
    return rows


def to_markdown(checkup: Checkup) -> str:
    blocks = ["# redkiln checkup", escaped(summary(checkup))]
    blocks.append("\n".join(f"- {title}: {escaped(text)}" for title, text in checkup.machine.items()))
    if checkup.timings:
        measured = [f"{value:,.0f} GB/s on the {place.upper()}" for place, value in checkup.bandwidth_gb_per_s.items()]
        bandwidth = f"The measured bandwidth is {' and '.join(measured)}." if measured else "No bandwidth was measured."
        blocks += ["## Speed", f"The models have random weights, in Q4_K_M. {bandwidth}", _table(timing_rows(checkup))]
    rows = [[check.name, "ok" if check.ok else "FAILED", check.detail] for check in checkup.checks]
    blocks += ["## Checks", _table([["Check", "Result", "Detail"], *rows])]
    if checkup.findings:
        blocks.append("## What the doctor found")
        blocks.append("\n".join(f"- {escaped(f'{one.message} {one.fix}')}" for one in checkup.findings))
    for check in checkup.failed:
        if check.log:
            fence = "`" * max(3, 1 + max(map(len, re.findall("`+", check.log)), default=0))
            blocks += [f"## Log of {escaped(check.name)}", f"{fence}text\n{printable(check.log)}\n{fence}"]
    return "\n\n".join(blocks) + "\n"


def _table(rows: Sequence[Sequence[str]]) -> str:
    header, *body = ([escaped(cell) for cell in row] for row in rows)
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *body))
