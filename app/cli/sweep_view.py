"""How a sweep is printed."""

from collections.abc import Callable

from redkiln.app.cli.output import print_aside, showing_progress, stopping_on_interrupt
from redkiln.app.common.destination import Destination
from redkiln.app.common.display import describe_engine, duration
from redkiln.app.rates.export import exported, format_of
from redkiln.app.rates.sweep import Sweep, SweepPlan, Swept
from redkiln.engine.common.errors import RedkilnError


def follow_sweep(sweep: Sweep, on_plan: Callable[[SweepPlan], None] = lambda _: None) -> Swept:
    with stopping_on_interrupt() as stop:
        for event in showing_progress(sweep.run(stop)):
            if isinstance(event, SweepPlan):
                print_aside("\n".join([describe_engine(event.loaded), *event.loaded.notes]))
                on_plan(event)
                if event.tiers:
                    plan = f"{', '.join(event.tiers)} will take about {duration(event.estimate_s)}."
                    print_aside(f"{plan} Ctrl+C keeps the runs that are done.")
            elif isinstance(event, Swept) and event.news:
                print_aside(event.news)
    assert isinstance(event, Swept)
    if not event.record.measured_tiers:
        reasons = "; ".join(f"{tier}: {why}" for tier, why in event.record.left_out.items())
        raise RedkilnError(f"No run was finished ({reasons}).")
    if not event.unsaved_because:
        print_aside(f"Saved as {event.path}")
    return event


def conclude_sweep(swept: Swept, out: Destination | None) -> None:
    """Save to `out`, so that a full data disk loses nothing. Then raise whatever has failed."""
    if out:
        out.write(exported([swept.record], format_of(out.path, "json")))
    if swept.unsaved_because:
        cause = f"The record was not {'added to your rows' if out else 'saved'}. {swept.unsaved_because}"
        if not out:
            raise RedkilnError(cause, "Keep what was printed, or run it again with --out on another drive.")
        print_aside(f"{cause}\nIt is saved as {out.path}")
    if swept.failed_tiers:
        raise RedkilnError(f"The row is incomplete: {', '.join(swept.failed_tiers)} failed. The rest is saved.")
