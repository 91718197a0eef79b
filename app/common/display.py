"""Figures and foreign text, as both views show them."""

import re
import sys
from collections.abc import Sequence

from redkiln.engine.api.events import DevicePlan, Finished, Loaded, Progress
from redkiln.engine.common.units import GIB, MIB, MISSING, size
from redkiln.engine.settings.declaration import ENGINE_TITLES as ENGINE_TITLES
from redkiln.engine.text.caching import is_mostly_overhead

NOT_RECORDED = "not recorded"
_STOP_WORDS = {
    "end_of_turn": "",
    "stop_string": "stop string",
    "max_tokens": "token limit reached",
    "context_full": "cut off: the context is full",
    "cancelled": "stopped",
}
# A terminal would obey these, so each is drawn as a symbol.
_CONTROL_SYMBOLS = (
    {code: chr(0x2400 + code) for code in range(0x20) if chr(code) not in "\n\t"}
    | {0x7F: "\u2421"}
    | {code: f"\\x{code:x}" for code in range(0x80, 0xA0)}
)


def printable(text: str) -> str:
    return text.replace("\r\n", "\n").translate(_CONTROL_SYMBOLS)


def one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """A table's lines. None is wrapped or cut, so that a path can be copied and a pipe gets every character."""
    from rich.console import Console  # slow to import
    from rich.table import Table
    from rich.text import Text

    table = Table.grid(padding=(0, 2))
    for row in rows:
        table.add_row(*(Text(re.sub(r"[\n\t\u2028\u2029]", " ", printable(cell))) for cell in row))
    lines = Console(width=sys.maxsize, legacy_windows=False).render_lines(table, pad=False)
    return ["".join(segment.text for segment in line).rstrip() for line in lines]


def used_of(used: int | None, total: int | None) -> str:
    if used is None or not total:
        return MISSING
    return f"{used / GIB:.1f}/{total / GIB:.{0 if total > 5 * GIB else 1}f} GiB"


def rate(tokens_per_second: float | None) -> str:
    if tokens_per_second is None:
        return MISSING
    return f"{tokens_per_second:,.0f}" if tokens_per_second >= 1000 else f"{tokens_per_second:.1f}"


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds >= 600 else f"{seconds / 60:.1f} min"


def measure(value: float | None, unit: str, digits: int = 0) -> str:
    return MISSING if value is None else f"{value:,.{digits}f}{unit}"


def describe_plan(loaded: Loaded) -> str:
    settings, plan = loaded.settings, loaded.memory_plan
    parts = f" · plan {size(plan.total)} (cache {size(plan.cache)})" if plan else ""
    parts += (
        f"\n{size(plan.offloaded_experts)} of experts are outside the GPU" if plan and plan.offloaded_experts else ""
    )
    return f"Context {settings.context or 0:,} · {settings.gpu_layers or 'no'} GPU layers{parts}"


def describe_devices(parts: Sequence[DevicePlan]) -> list[str]:
    """A line for each device that a model is split over."""
    return [f"{one.name}: {one.layers} layers, {size(one.needed)} of {size(one.available)}" for one in parts]


def describe_decoding(finished: Finished | None) -> str:
    """A line each for drafts and for the cache of experts, where the latest reply had them."""
    lines = []
    if finished and finished.draft_acceptance is not None:
        lines.append(f"Drafts   {finished.draft_acceptance:.0%} kept · {finished.tokens_per_step:.2f} tokens a step")
    if finished and finished.expert_hit_rate is not None and (missed := finished.missed_bytes_per_token) is not None:
        per_s = f" · {missed * finished.decode_tps / 1e9:.2f} GB/s" if finished.decode_tps else ""
        lines.append(f"Experts  {finished.expert_hit_rate:.0%} hits · {missed / MIB:,.1f} MiB fetched a token{per_s}")
    return "\n".join(lines)


def describe_spill(spilled_bytes: int) -> str:
    cause = f"About {size(spilled_bytes)} of the model has spilled from VRAM into RAM, which is much slower."
    return f"{cause} Close other programs that use the GPU, or lower context or vram_budget."


def describe_progress(progress: Progress) -> str:
    if not progress.total:
        return f"{progress.stage}…"
    amounts = {
        "bytes": f"{size(progress.done)} of {size(progress.total)}",
        "tokens": f"{progress.done:,} of {progress.total:,} tokens",
        "steps": f"{progress.done / progress.total:.0%}",
    }
    return ", ".join(filter(None, [f"{progress.stage}: {amounts[progress.unit]}", describe_pace(progress)]))


def describe_pace(progress: Progress) -> str:
    """A download's speed and time left."""
    if not progress.bytes_per_s:
        return "" if progress.bytes_per_s is None else "stalled"
    speed, left_s = progress.bytes_per_s / MIB, (progress.total - progress.done) / progress.bytes_per_s
    left = f"{left_s / 3600:.1f} h" if left_s >= 7200 else duration(left_s)
    return f"{speed:.{0 if speed >= 10 else 1 if speed >= 1 else 2}f} MiB/s, {left} left"


def describe_engine(loaded: Loaded) -> str:
    return f"{ENGINE_TITLES[loaded.engine]} on {loaded.device}: {loaded.reason}"


def _describe_prefill(finished: Finished) -> str:
    prompt, cached = finished.prompt_tokens, finished.cached_tokens
    if is_mostly_overhead(prompt, cached):
        return f"prompt cached ({cached:,} of {prompt:,})"
    return f"prefill {rate(finished.prefill_tps)} tok/s" + (f" ({cached:,} of {prompt:,} cached)" if cached else "")


def describe_reply(finished: Finished) -> str:
    per_step = f"{finished.tokens_per_step or 1:.1f}"
    parts = [
        f"{finished.generated_tokens:,} tokens",
        f"decode {rate(finished.decode_tps)} tok/s" if finished.decode_tps else "",
        f"speculation {per_step} tokens a step" if finished.draft_acceptance and per_step != "1.0" else "",
        _describe_prefill(finished),
        f"first token {finished.ttft_s:.2f} s" if finished.ttft_s is not None else "",
        _STOP_WORDS[finished.stop_reason],
    ]
    return " · ".join(filter(None, parts))
