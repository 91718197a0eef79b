import pytest
import torch

from redkiln.kernels.delta_net.decode import DeltaLayer, delta_constants, delta_step
from redkiln.kernels.delta_net.prefill import BLOCK, DeltaScratch, delta_chunk
from redkiln.kernels.elementwise.rows import Rows
from redkiln.kernels.matmul.matvec import project
from redkiln.presets.preset import MatvecTile, ScanTile

KEY_HEADS, HEADS, SIZE, TAPS = 2, 4, 64, 4
CHANNELS = (2 * KEY_HEADS + HEADS) * SIZE
WIDTH = CHANNELS + HEADS * (SIZE + 2)


def delta_layer(bench, start):
    state, recent = bench.floats(HEADS, SIZE, SIZE) * 0.1, bench.floats(TAPS, CHANNELS)
    if start == 0:  # an empty context must not see what an earlier one left
        state.fill_(torch.nan)
    rates = torch.tensor([-1e-3, -0.1, -2.0, -40.0], device=bench.device)
    vectors = bench.floats(TAPS, CHANNELS) / 2, rates, bench.floats(HEADS), bench.floats(SIZE)
    return DeltaLayer(state, recent, *vectors, *delta_constants(KEY_HEADS, HEADS, SIZE, TAPS, 1e-6))


@pytest.mark.parametrize(("start", "tokens"), [(0, 1), (2, 1), (1, 3), (77, 6)])
def test_step(bench, start, tokens):
    out, projected = bench.activation(tokens, HEADS * SIZE), bench.floats(tokens, WIDTH)
    layer = delta_layer(bench, start)
    out = out._replace(HEAD=layer.SIZE, HEAD_EPSILON=layer.EPSILON)
    snapshots = tuple(bench.floats(tokens - 1, HEADS * SIZE * SIZE + TAPS * CHANNELS))
    arguments = layer, bench.ints(start), bench.preset.delta_step, snapshots
    bench.assert_matches_reference(delta_step, out, projected, *arguments)
    for stored in ("Q4_K", "Q2_K", "F16"):
        product = (bench.matrix(stored, 32, HEADS * SIZE),), out, None, MatvecTile(rows=32, groups=8, warps=2)
        bench.assert_matches_reference(project, bench.floats(tokens, 32), *product)


@pytest.mark.parametrize(
    ("start", "count", "filled", "repeats"), [(0, 63, 63, False), (1, 64, 2, False), (50, 40, 39, True)]
)
def test_chunk(bench, start, count, filled, repeats):
    """Where a token repeats, its keys are parallel, which is the hardest system to invert."""
    projected = bench.floats(count, WIDTH, dtype=torch.float16)
    if repeats:
        projected[5:, : 2 * KEY_HEADS * SIZE] = projected[4, : 2 * KEY_HEADS * SIZE]
        projected[:, -2 * HEADS : -HEADS] = 6
    padded, half = 2 * BLOCK, torch.float16
    sizes = [
        ((CHANNELS,), half),
        ((HEADS,), torch.float32),
        ((HEADS, BLOCK), torch.float32),
        ((HEADS, BLOCK), torch.float32),
        ((HEADS * SIZE,), torch.float32),
    ]
    scratch = DeltaScratch(*(bench.floats(padded, *size, dtype=kind) * torch.nan for size, kind in sizes))
    arguments = (
        Rows(projected, bench.floats(count) * 0 + 1.5),
        delta_layer(bench, start),
        bench.ints(start),
        bench.ints(filled),
        scratch,
    )
    bench.assert_matches_reference(
        delta_chunk, bench.floats(count, HEADS * SIZE), *arguments, ScanTile(values=32, warps=4, stages=1)
    )
