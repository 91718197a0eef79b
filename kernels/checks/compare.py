"""Run an operation as its kernel and as its reference, and measure how far apart they end."""

import inspect
import math
from collections.abc import Iterator
from typing import Any

import torch

from redkiln.kernels.attention.decode import Parts
from redkiln.kernels.attention.kv_cache import AttentionLayer
from redkiln.kernels.core.launch import Arguments, Op
from redkiln.kernels.elementwise.activation import HALF, Activation, quantised_values
from redkiln.kernels.elementwise.rows import Rows, true_values
from redkiln.kernels.formats.matrix import Matrix
from redkiln.kernels.matmul.router_scores import Scores
from redkiln.kernels.sampling.draw import Shortlist

TOLERANCE = 4e-3
"""A few float16 roundings, as a share of a row's RMS plus the element's own size."""
_SHORTEST_ROW = 16
_UNCOMPARED = ("scratch", "records")
"""Arguments that hold no result. A layer's records of experts are too large to copy for each launch."""


def reference_error(op: Op[Arguments], /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> float:
    """The worst error in anything that either half wrote. The arguments end up as the kernel left them."""
    named = inspect.signature(op.kernel).bind(*args, **kwargs).arguments
    # A launch for some of a mixture's experts writes only their rows.
    fills_out = getattr(named.get("by_expert"), "slots", None) is None
    for tensor in _tensors(named.get("out") if fills_out else None):
        # So that an element which the kernel skips cannot pass for right.
        tensor.fill_(math.nan if tensor.is_floating_point() else 77)
    expected = {name: value if name in _UNCOMPARED else _copy(value) for name, value in named.items()}
    op.reference(**expected)  # type: ignore[call-arg]
    op.kernel(*args, **kwargs)
    return max(error for name in named for error in _errors(named[name], expected[name], fills_out and name == "out"))


def _is_state(value: Any) -> bool:
    """Weights are only read, and a reference needs no scratch."""
    return isinstance(value, tuple) and not isinstance(value, Matrix | Parts | Shortlist)


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif _is_state(value):
        for field in value:
            yield from _tensors(field)


def _copy(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.clone()
    if isinstance(value, AttentionLayer) and value.value_cache is value.key_cache:  # a latent cache is both
        layer = AttentionLayer(*map(_copy, value))
        return layer._replace(value_cache=layer.key_cache, value_scales=layer.key_scales)
    return getattr(type(value), "_make", tuple)(map(_copy, value)) if _is_state(value) else value


def _errors(actual: Any, expected: Any, must_be_finite: bool) -> Iterator[float]:
    if actual is expected:
        yield 0.0
    elif isinstance(actual, Rows):
        yield _relative_error(true_values(actual), true_values(expected), must_be_finite)
    elif isinstance(actual, AttentionLayer) and actual.key_scales is not None:
        yield from _quantised_cache_errors(actual, expected)
    elif isinstance(actual, Scores):
        yield _relative_error(actual.sums, expected.sums)
    elif isinstance(actual, Activation):
        yield from _activation_errors(actual, expected)
    else:
        for one, other in zip(_tensors(actual), _tensors(expected), strict=True):
            if one.is_floating_point():
                yield _relative_error(one, other, must_be_finite)
            else:
                yield 0.0 if torch.equal(one, other) else math.inf


def _quantised_cache_errors(actual: AttentionLayer, expected: AttentionLayer) -> Iterator[float]:
    """A value on a rounding edge may take either code."""
    for one, other in zip(_tensors(actual), _tensors(expected), strict=True):
        if one.is_floating_point():
            yield _relative_error(one, other, must_be_finite=False)
        else:
            yield 0.0 if (one.short() - other).abs().max() <= 1 else math.inf


def _activation_errors(actual: Activation, expected: Activation) -> Iterator[float]:
    yield _relative_error(actual.floats, expected.floats)
    yield _relative_error(actual.squares.sqrt(), expected.squares.sqrt())
    # A value on a rounding edge may take either code, so codes are held against the kernel's own floats.
    halves, quantised = (values.unflatten(1, (-1, HALF)) for values in (actual.floats, quantised_values(actual)))
    half_step = halves.abs().amax(-1, keepdim=True) / 254
    yield 0.0 if ((halves - quantised).abs() <= half_step * 1.001).all() else math.inf
    yield _relative_error(actual.scales[..., 1], quantised.sum(-1))


def _relative_error(actual: torch.Tensor, expected: torch.Tensor, must_be_finite: bool = True) -> float:
    if not must_be_finite and torch.equal(actual, expected):  # spares large inputs their copies in float64
        return 0.0
    actual, expected = actual.double(), expected.double()
    # A few numbers have no RMS to speak of: one near zero would make its rounding look like a fault.
    squares = expected.square()
    mean_square = (
        squares.mean() if squares.dim() == 2 and squares.shape[1] < _SHORTEST_ROW else squares.mean(-1, keepdim=True)
    )
    error = (actual - expected).abs() / (mean_square.sqrt() + expected.abs() + 1e-30)
    if not must_be_finite:  # a cache holds anything past its length
        error = error.masked_fill((actual == expected) | (actual.isnan() & expected.isnan()), 0)
    return float(error.nan_to_num(math.inf, math.inf).max())
