"""`versus`."""

import click

from redkiln.app.cli.options import json_option, settings_option

_POSITIVE = click.IntRange(min=1)


@click.command(context_settings={"show_default": True})
@click.argument("model")
@click.option(
    "--prefill", "prefills", type=_POSITIVE, multiple=True, default=(512, 4096), help="A prompt length to time."
)
@click.option(
    "--depth",
    type=click.IntRange(min=0),
    default=16384,
    help="The prompt length for the long-context decode; 0 for none.",
)
@click.option(
    "--turn-after",
    type=click.IntRange(min=0),
    default=2000,
    help="The tokens that are cached before a turn of 32 new ones is timed; 0 for none.",
)
@click.option("--steps", type=click.IntRange(min=2), default=256, help="Tokens to generate in each decode run.")
@click.option("--runs", type=_POSITIVE, default=3, help="Timed runs for each figure, after one warm-up.")
@click.option("--variants/--no-variants", default=True, help="Also time the Triton engine's other ways to prefill.")
@settings_option
@json_option
def versus(
    model: str,
    prefills: tuple[int, ...],
    depth: int,
    turn_after: int,
    steps: int,
    runs: int,
    variants: bool,
    assignments: tuple[str, ...],
    as_json: bool,
) -> None:
    """Time the Triton engine beside llama.cpp: prefill, decode, and a chat's turn."""
    from redkiln.app.cli.output import print_json, print_table, showing_progress
    from redkiln.app.common.display import rate
    from redkiln.app.config.file import parse_assignments
    from redkiln.app.rates.versus import TURN, TURN_TOKENS, ArmResult, Plan, run_versus, speedups
    from redkiln.engine.common.units import size

    events = run_versus(model, parse_assignments(assignments), Plan(prefills, depth, steps, runs, variants, turn_after))
    results = [event for event in showing_progress(events) if isinstance(event, ArmResult)]
    ratios = speedups(results)
    if as_json:
        print_json({"arms": results, "speedups": ratios})
        return
    titles = [f"turn of {TURN_TOKENS} after {turn_after}, ms" if column == TURN else column for column in ratios]
    rows = [["", "device", *titles, "load", "VRAM", "launches a token"]]
    for arm in results:
        figures = [arm.turn_ms if column == TURN else arm.rates.get(column) for column in ratios]
        cells = [f"{rate(one.median)} ({rate(one.lowest)}-{rate(one.highest)})" if one else "-" for one in figures]
        launches = str(arm.loaded.launches_per_token or "-")
        rows.append([arm.title, arm.loaded.device, *cells, f"{arm.load_s:.1f} s", size(arm.vram_bytes), launches])
    print_table(
        [*rows, ["Triton over llama.cpp's best", "", *(f"{ratio:.2f}x" for ratio in ratios.values()), "", "", ""]]
    )
    for use in filter(None, (arm.experts for arm in results)):
        click.echo(
            f"In {steps} steps a layer used {use.used:.1f} of {use.of} experts; uniformly, {use.if_uniform:.1f}."
        )
        if use.hit_rate is not None:
            missed = size(round(use.missed_bytes_per_token or 0))
            rates = f"{use.hit_rate:.1%} (uniformly, {use.hit_rate_if_uniform:.1%})"
            click.echo(f"The cache's hit rate was {rates}, and it missed {missed} a token.")
