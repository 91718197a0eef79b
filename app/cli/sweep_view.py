"""How a sweep is printed."""

from collections.abc import Callable

from redkiln.app.cli.output import print_aside, showing_progress, stopping_on_interrupt
from redkiln.app.display import describe_engine, duration
from redkiln.app.rates.sweep import Sweep, SweepPlan, Swept
from redkiln.engine.errors import RedkilnError


def follow_sweep(sweep: Sweep, on_plan: Callable[[SweepPlan], None] = lambda _: None) -> Swept:
    with stopping_on_interrupt() as stop:
        for event in showing_progress(sweep.run(stop)):
            if isinstance(event, SweepPlan):
                print_aside("\n".join([describe_engine(event.loaded), *event.loaded.notes]))
                on_plan(event)
                if event.tiers:
                    plan = f"{', '.join(event.tiers)} will take about {duration(event.estimate_s)}."
                    print_aside(f"{plan} Ctrl+C keeps the cells that are done.")
            elif isinstance(event, Swept) and event.news:
                print_aside(event.news)
    assert isinstance(event, Swept)
    if not event.path:
        reasons = "; ".join(f"{tier}: {why}" for tier, why in event.record.left_out.items())
        raise RedkilnError(f"No cell was finished ({reasons}).")
    print_aside(f"Saved as {event.path}")
    return event
