"""`kernels check`, `bench` and `compile`."""

from typing import TYPE_CHECKING

import click

from redkiln.app.cli.options import json_option, settings_option
from redkiln.engine.common.errors import RedkilnError

if TYPE_CHECKING:
    from redkiln.engine.api.kernel_reports import HotLoop

_model_argument = click.argument("model", default="synthetic:qwen3-8b")


@click.group()
def kernels() -> None:
    """Check, time or compile the Triton kernels."""


@kernels.command()
@_model_argument
@settings_option
@json_option
def check(model: str, assignments: tuple[str, ...], as_json: bool) -> None:
    """Compare each kernel with its reference, on this GPU, at MODEL's shapes."""
    from redkiln.app.cli.output import print_json, print_table, showing_progress
    from redkiln.app.config.file import parse_assignments
    from redkiln.app.setup.kernel_tasks import run_kernels
    from redkiln.engine.api.kernel_reports import SelfCheck

    *_, result = showing_progress(run_kernels("check", model, parse_assignments(assignments)))
    assert isinstance(result, SelfCheck)
    if as_json:
        print_json(result)
    else:
        click.echo(f"{result.device}, preset {result.preset}; errors must stay under {result.tolerance:g}")
        rows = [
            (
                one.kernel,
                "-" if one.error is None else f"{one.error:.1e}",
                "ok" if one.passed else one.describe_failure(),
            )
            for one in result.kernels
        ]
        graph = {True: "ok", False: "differs from a plain step, so graphs will be off", None: "not tried"}
        chunks = graph | {False: "differs, so short prompts will be read without graphs"}
        replays = (
            ("graph replay", "", graph[result.graph_matches]),
            ("prompt graph", "", chunks[result.chunk_graph_matches]),
        )
        print_table([*rows, *replays])
    for failed in result.failed:
        raise RedkilnError(f"The kernel {failed.kernel} {failed.describe_failure()}.", "Chat will use llama.cpp.")


@kernels.command()
@_model_argument
@settings_option
@json_option
def bench(model: str, assignments: tuple[str, ...], as_json: bool) -> None:
    """Measure this GPU's read ceiling, and each decode kernel's share of it."""
    from redkiln.app.cli.output import print_json, print_table, showing_progress
    from redkiln.app.config.file import parse_assignments
    from redkiln.app.setup.kernel_tasks import run_kernels
    from redkiln.engine.api.kernel_reports import KernelBench

    *_, result = showing_progress(run_kernels("bench", model, parse_assignments(assignments)))
    assert isinstance(result, KernelBench)
    if as_json:
        print_json(result)
        return
    click.echo(f"{result.device}, preset {result.preset}: reads at most {result.read_ceiling_gb_per_s:,.0f} GB/s")
    rows = [
        (
            one.kernel,
            f"{one.bytes_read / 1e6:.1f}",
            f"{one.microseconds:.1f}",
            f"{one.gb_per_s:,.0f}",
            f"{one.share_of_ceiling:.0%}",
        )
        for one in result.kernels
    ]
    print_table([("KERNEL", "MB", "us", "GB/s", "SHARE"), *rows])


@kernels.command("compile")
@click.option("--target", "targets", multiple=True, metavar="GFX", help="Only this target. May be repeated.")
@click.option("--format", "formats", multiple=True, metavar="FORMAT", help="Only this weight format. May be repeated.")
@click.option("--shape", "shapes", multiple=True, metavar="SHAPE", help="Only this synthetic shape. May be repeated.")
@click.option("--quick", is_flag=True, help="Mix the formats in one model for each preset.")
@settings_option
@json_option
def compile_(
    targets: tuple[str, ...],
    formats: tuple[str, ...],
    shapes: tuple[str, ...],
    quick: bool,
    assignments: tuple[str, ...],
    as_json: bool,
) -> None:
    """Compile each preset's launches for its AMD targets. Needs no card."""
    import msgspec

    from redkiln.app.cli.output import print_json, print_table, showing_progress
    from redkiln.app.config.file import parse_assignments
    from redkiln.app.setup.kernel_compiles import compile_kernels, plan_compiles
    from redkiln.engine.api.kernel_reports import CompiledKernel

    overrides = parse_assignments(assignments)
    events = showing_progress(compile_kernels(plan_compiles(targets, formats, quick, overrides, shapes), overrides))
    compiled = list(dict.fromkeys(event for event in events if isinstance(event, CompiledKernel)))
    if as_json:
        print_json([msgspec.structs.asdict(one) for one in compiled])
    else:
        rows = [
            (
                one.preset,
                one.target,
                one.kernel,
                "+".join(one.formats),
                *map(str, (one.vgprs, one.spills, one.lds_bytes)),
                *_hot_loop_cells(one.hot_loop),
                "; ".join(one.problems),
            )
            for one in compiled
        ]
        titles = "PRESET", "TARGET", "KERNEL", "FORMATS", "VGPRS", "SPILLS", "LDS", "WMMA", "VALU", "EST. PEAK", ""
        print_table([titles, *rows])
    if bad := [one for one in compiled if one.problems]:
        first = f"{bad[0].kernel} of {bad[0].preset} on {bad[0].target} {bad[0].problems[0]}"
        raise RedkilnError(f"{len(bad)} of {len(compiled)} kernels have a problem: {first}.")


def _hot_loop_cells(loop: "HotLoop | None") -> tuple[str, str, str]:
    if not loop or not loop.wmma:
        return "", str(loop.valu) if loop else "", ""
    return str(loop.wmma), str(loop.valu), f"{loop.peak_share_low:.0%} to {loop.peak_share:.0%}"
