"""Drawing the next token on the device: penalties, top-k, top-p, min-p and temperature, with no sort.

The k best tokens all lie in the k spans with the highest peaks, so one program can gather a short list and
find each cut-off by bisection. Settings live in device memory, so one graph serves them all.
"""

from typing import NamedTuple

import torch
import triton.language as tl

from redkiln.kernels.core.launch import Pointer, Record, Scalar, ceil_div, jit, launch, with_reference
from redkiln.presets.preset import RowTile

_SPAN = 128
NO_TOKEN = -1
"""Written in place of a token when the logits hold NaN or infinity."""


class Draw(NamedTuple):
    settings: torch.Tensor
    """float32: temperature, top-k (0 for none), top-p, min-p, repetition penalty, presence penalty."""
    uniforms: torch.Tensor
    """float32 in [0, 1), one for each position."""
    history: torch.Tensor
    """int32 tokens by position."""
    length: torch.Tensor
    """int32: how many tokens the cache holds."""
    allowed: torch.Tensor
    """int32: a bit for each token, the lowest first. A token whose bit is clear is never drawn."""


class Shortlist(NamedTuple):
    """Scratch."""

    penalised: torch.Tensor
    peaks: torch.Tensor
    spans: torch.Tensor
    logits: torch.Tensor
    tokens: torch.Tensor


def empty_shortlist(vocabulary: int, device: torch.device | str) -> Shortlist:
    spans = ceil_div(vocabulary, _SPAN)
    sizes = (spans * _SPAN, spans, spans, spans * _SPAN, spans * _SPAN)
    kinds = (torch.float32, torch.float32, torch.int32, torch.float32, torch.int32)
    return Shortlist(*(torch.zeros(size, dtype=kind, device=device) for size, kind in zip(sizes, kinds, strict=True)))


@jit
def _penalise(
    short: Record,
    all_logits: Pointer,
    draw: Record,
    appended: Scalar,
    VOCABULARY: tl.constexpr,
    WINDOW: tl.constexpr,
    SPAN: tl.constexpr,
    SPANS: tl.constexpr,
) -> None:
    spans = tl.program_id(0) * SPANS + tl.arange(0, SPANS)
    tokens = spans[:, None] * SPAN + tl.arange(0, SPAN)[None, :]
    logits = tl.load(all_logits + tokens, tokens < VOCABULARY, float("-inf"))
    repetition, presence = tl.load(draw.settings + 4), tl.load(draw.settings + 5)
    if repetition != 1.0 or presence != 0.0:
        end = tl.load(draw.length) + appended
        seen = tokens < 0
        for position in range(tl.maximum(end - WINDOW, 0), end):
            seen |= tokens == tl.load(draw.history + position)
        logits = tl.where(seen, tl.where(logits > 0, logits / repetition, logits * repetition) - presence, logits)
    logits = tl.where(logits == logits, logits, float("inf"))
    words = tl.load(draw.allowed + tokens // 32, tokens < VOCABULARY, 0)
    logits = tl.where((words >> (tokens % 32)) & 1 != 0, logits, float("-inf"))
    live = spans * SPAN < VOCABULARY
    tl.store(short.penalised + tokens, logits, live[:, None])
    tl.store(short.peaks + spans, tl.max(logits, 1), live)


@jit
def _tally(
    values: Pointer, count: Scalar, cut: Scalar, top: Scalar, temperature: Scalar, STEP: tl.constexpr
) -> tuple[Scalar, Scalar]:
    """How many of `values` reach `cut`, and their softmax mass. With no temperature, each weighs 1."""
    number, mass = tl.zeros((STEP,), tl.float32), tl.zeros((STEP,), tl.float32)
    for start in range(0, count, STEP):
        places = start + tl.arange(0, STEP)
        value = tl.load(values + places, places < count, float("-inf"))
        number += tl.where(value >= cut, 1.0, 0.0)
        if temperature is not None:
            mass += tl.where(value >= cut, tl.exp((value - top) / temperature), 0.0)
    reached = tl.sum(number)
    return reached, reached if temperature is None else tl.sum(mass)


@jit
def _highest_cut(
    values: Pointer, count: Scalar, low: Scalar, top: Scalar, wanted: Scalar, temperature: Scalar, STEP: tl.constexpr
) -> Scalar:
    """The cut, from `low` up, that keeps the fewest of `values` whose mass is still `wanted`."""
    high = top + 1e-3 * (1.0 + tl.abs(top))
    above_low, above_high = count.to(tl.float32), 0.0
    middle = (low + high) * 0.5
    while (above_low - above_high > 1.0) & (low < middle) & (middle < high):
        number, mass = _tally(values, count, middle, top, temperature, STEP)
        enough = mass >= wanted
        low, above_low = tl.where(enough, middle, low), tl.where(enough, number, above_low)
        high, above_high = tl.where(enough, high, middle), tl.where(enough, above_high, number)
        if temperature is None:
            above_high = tl.where(number == wanted, above_low, above_high)  # an exact count ends the search
        middle = (low + high) * 0.5
    return low


@jit
def _gather(short: Record, spans: Scalar, cut: Scalar, SPAN: tl.constexpr, STEP: tl.constexpr) -> Scalar:
    """List, in token order, the logits that reach `cut`. Return how many there are."""
    lanes = tl.arange(0, STEP)
    chosen = 0
    for start in range(0, spans, STEP):
        keep = tl.load(short.peaks + start + lanes, start + lanes < spans, float("-inf")) >= cut
        tl.store(short.spans + chosen + tl.cumsum(keep.to(tl.int32)) - 1, start + lanes, keep)
        chosen += tl.sum(keep.to(tl.int32))
    tl.debug_barrier()
    count = 0
    for start in range(0, chosen * SPAN, STEP):
        live = start + lanes < chosen * SPAN
        tokens = tl.load(short.spans + (start + lanes) // SPAN, live, 0) * SPAN + lanes % SPAN
        logits = tl.load(short.penalised + tokens, live, float("-inf"))
        keep = logits >= cut
        places = count + tl.cumsum(keep.to(tl.int32)) - 1
        tl.store(short.logits + places, logits, keep)
        tl.store(short.tokens + places, tokens, keep)
        count += tl.sum(keep.to(tl.int32))
    tl.debug_barrier()
    return count


@jit
def _pick(
    short: Record, count: Scalar, cut: Scalar, top: Scalar, temperature: Scalar, uniform: Scalar, STEP: tl.constexpr
) -> Scalar:
    _, total = _tally(short.logits, count, cut, top, temperature, STEP)
    passed, token = 0.0, -1
    for start in range(0, count, STEP):
        places = start + tl.arange(0, STEP)
        logits = tl.load(short.logits + places, places < count, float("-inf"))
        mass = tl.where(logits >= cut, tl.exp((logits - top) / temperature), 0.0)
        begun = (mass > 0) & (passed + tl.cumsum(mass) - mass <= uniform * total)
        token = tl.maximum(token, tl.max(tl.load(short.tokens + places, begun, -1)))
        passed += tl.sum(mass)
    return token


@jit
def _draw(short: Record, draw: Record, appended: Scalar, spans: Scalar, SPAN: tl.constexpr, STEP: tl.constexpr) -> None:
    temperature, top_k = tl.load(draw.settings), tl.load(draw.settings + 1)
    top_p, min_p = tl.load(draw.settings + 2), tl.load(draw.settings + 3)
    position = tl.load(draw.length) + appended
    uniform = tl.load(draw.uniforms + position)
    top, lowest_peak = float("-inf"), float("inf")
    for start in range(0, spans, STEP):
        peaks = tl.load(short.peaks + tl.minimum(start + tl.arange(0, STEP), spans - 1))
        top, lowest_peak = tl.maximum(top, tl.max(peaks)), tl.minimum(lowest_peak, tl.min(peaks))
    token = -1
    if tl.abs(top) < 1e30:
        cut = top - 4096.0  # below this, no temperature gives a token any chance
        if (top_k > 0) & (top_k <= spans):
            cut = _highest_cut(
                short.peaks, spans + tl.zeros_like(position), tl.maximum(cut, lowest_peak), top, top_k, None, STEP
            )
        count = _gather(short, spans, cut, SPAN, STEP)
        if (top_k > 0) & (top_k < count):
            cut = _highest_cut(short.logits, count, cut, top, top_k, None, STEP)
        if top_p < 1.0:
            _, total = _tally(short.logits, count, cut, top, 1.0, STEP)
            cut = _highest_cut(short.logits, count, cut, top, tl.maximum(top_p * total, 1.0), 1.0, STEP)
        if min_p > 0.0:
            cut = tl.maximum(cut, top + tl.log(min_p))
        token = _pick(short, count, cut, top, temperature, uniform, STEP)
    tl.debug_barrier()  # every thread has read the length before one overwrites it
    tl.store(draw.history + position, token)
    tl.store(draw.length, position)


def kept_probabilities(logits: torch.Tensor, settings: torch.Tensor, recent: torch.Tensor) -> torch.Tensor:
    """The distribution that a draw follows, by sorting."""
    temperature, top_k, top_p, min_p, repetition, presence = settings.tolist()
    logits, seen = logits.double(), recent.long().clamp(min=0)
    logits[seen] = torch.where(logits[seen] > 0, logits[seen] / repetition, logits[seen] * repetition) - presence
    best = logits.sort(descending=True).values[: int(top_k) or None]
    shares = best.softmax(0)
    needed = shares.cumsum(0) - shares < top_p if top_p < 1 else shares >= 0
    needed &= shares >= min_p * shares[0]
    return torch.softmax(
        (logits / temperature).masked_fill(logits < best[max(int(needed.sum()), 1) - 1], -torch.inf), 0
    )


def _sample_reference(
    draw: Draw, logits: torch.Tensor, appended: int, window: int, short: Shortlist, tile: RowTile
) -> None:
    position = int(draw.length) + appended
    token, tokens = NO_TOKEN, torch.arange(len(logits), device=logits.device)
    logits = logits.masked_fill((draw.allowed[tokens // 32] >> (tokens % 32)) & 1 == 0, -torch.inf)
    if logits.max().isfinite():
        shares = kept_probabilities(logits, draw.settings, draw.history[max(position - window, 0) : position])
        token = int(((shares > 0) & (shares.cumsum(0) - shares <= draw.uniforms[position])).nonzero().max())
    draw.history[position] = token
    draw.length.fill_(position)


@with_reference(_sample_reference)
def sample(draw: Draw, logits: torch.Tensor, appended: int, window: int, short: Shortlist, tile: RowTile) -> None:
    """Add `appended` to the length, and write the token drawn from `logits` at that position of the history."""
    vocabulary, spans, spans_each = len(logits), len(short.peaks), tile.columns // _SPAN
    grid = (ceil_div(spans, spans_each),)
    options = {"num_warps": tile.warps, "num_stages": 1}
    launch(_penalise, grid, short, logits, draw, appended, vocabulary, window, _SPAN, spans_each, **options)
    launch(_draw, (1,), short, draw, appended, spans, _SPAN, tile.columns, **options)
