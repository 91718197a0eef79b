from typing import get_args

import pytest
import torch

from redkiln.engine.models.reading import FORMATS
from redkiln.kernels.checks.compare import TOLERANCE, reference_error
from redkiln.kernels.core.launch import Op
from redkiln.kernels.elementwise.activation import norm_quantise
from redkiln.kernels.elementwise.gating import Gating
from redkiln.kernels.elementwise.rows import Rows, add_norm_rows, gate_rows, norm_rows, rescale_rows
from redkiln.kernels.matmul.gemm import gemm
from redkiln.kernels.matmul.matvec import add_residual, gate_up, project
from redkiln.kernels.matmul.row_dot import plan_walk
from redkiln.kernels.matmul.split_gemm import split_gemm
from redkiln.presets.formats import WEIGHT_FORMATS
from redkiln.presets.preset import MatrixTile, MatvecTile

pytestmark = pytest.mark.slow

QUANTISING = MatvecTile(rows=32, groups=16, warps=4, unroll=2)
PLAIN = MatvecTile(rows=16, groups=8, warps=1, unroll=1)


def awkward_width(format_name):
    return 1280 if WEIGHT_FORMATS[format_name].block == 256 else 576


@pytest.mark.parametrize("format_name", FORMATS)
def test_matvec_in_each_format(bench, format_name):
    columns = awkward_width(format_name)
    matrix, x = bench.matrix(format_name, 45, columns), bench.activation(1, columns)
    bench.assert_matches_reference(project, bench.floats(1, 45), (matrix,), x, 1e-5, QUANTISING)


@pytest.mark.parametrize("tokens", [1, 3, 8])
def test_one_launch_projects_matrices_of_different_formats(bench, tokens):
    matrices = (bench.matrix("Q4_K", 40, 512), bench.matrix("F16", 9, 512), bench.matrix("Q6_K", 17, 512))
    bench.assert_matches_reference(
        project, bench.floats(tokens, 66), matrices, bench.activation(tokens, 512), 1e-5, PLAIN
    )


@pytest.mark.parametrize("tile", [QUANTISING, PLAIN], ids=["fused", "apart"])
@pytest.mark.parametrize("tokens", [1, 2])
def test_fused_products(bench, tile, tokens):
    x, out, quantise = bench.activation(tokens, 768), bench.activation(tokens, 96), bench.preset.quantise
    gate, up = bench.matrix("Q5_K", 96, 768), bench.matrix("Q8_0", 96, 768)
    bench.assert_matches_reference(gate_up, out, gate, up, x, 1e-5, tile, quantise)
    bench.assert_matches_reference(
        add_residual, bench.with_outliers(tokens, 96), out, bench.floats(96), gate, x, tile, quantise
    )


def test_norm_and_quantise_with_a_group_of_zeros(bench):
    source = bench.with_outliers(2, 576)
    source[0, 32:64] = 0
    bench.assert_matches_reference(
        norm_quantise, bench.activation(2, 576), source, bench.floats(576), bench.preset.quantise
    )


@pytest.mark.parametrize("format_name", FORMATS)
def test_gemm_in_each_format(bench, format_name):
    columns, wide = awkward_width(format_name), bench.floats(37, 100, dtype=torch.float16)
    before = wide.clone()
    x, tile = (
        bench.floats(37, columns, dtype=torch.float16),
        MatrixTile(tokens=32, rows=64, depth=128, warps=4, stages=1),
    )
    bench.assert_matches_reference(gemm, wide[:, 16:86], bench.matrix(format_name, 70, columns), x, tile)
    assert torch.equal(wide[:, :16], before[:, :16]) and torch.equal(wide[:, 86:], before[:, 86:])


@pytest.mark.parametrize("programs", [1, 12])
def test_a_short_chunks_product_takes_several_matrices_whole_or_in_parts(bench, programs):
    matrices = bench.matrix("Q4_K", 70, 768), bench.matrix("IQ3_S", 16, 768), bench.matrix("F32", 3, 768)
    out, x, scratch = bench.floats(37, 89, dtype=torch.float16), bench.floats(37, 768).half(), bench.floats(2**14)
    bench.assert_matches_reference(
        split_gemm, out, matrices, x, scratch.fill_(torch.nan), MatrixTile(32, 64, 128, 4, 1), programs
    )
    assert scratch.isfinite().sum() == (programs > 1) * 3 * out.numel()


@pytest.mark.parametrize("width", [96, 4608])
def test_rows_stay_finite_past_the_range_of_float16(bench, width):
    def rows(columns, scale):
        return Rows(bench.floats(5, columns, dtype=torch.float16), bench.floats(5).abs() * scale)

    out, tile = rows(width, 1), bench.preset.rowwise
    for update in (None, rows(width, 1e5)):
        bench.assert_matches_reference(
            add_norm_rows, out, bench.with_outliers(5, width), update, bench.floats(width), 1e-5, tile
        )
    bench.assert_matches_reference(norm_rows, out, rows(width, 1e5), bench.floats(width), 1e-5, tile)
    for gating in get_args(Gating):
        bench.assert_matches_reference(gate_rows, out, rows(2 * width, 1e3 if gating == "swiglu" else 5), tile, gating)
    bench.assert_matches_reference(rescale_rows, out, rows(width, 1).scaled, tile)


@pytest.mark.parametrize("fault", ["skipped", "off by 2%"])
def test_the_comparison_fails_a_wrong_kernel(bench, fault):
    def wrong(out, matrices, x, epsilon, tile):
        last = out[0, -1].clone()
        project.kernel(out, matrices, x, epsilon, tile)
        out.copy_(out * 1.02) if fault == "off by 2%" else out[0, -1].copy_(last)

    arguments = bench.floats(1, 32), (bench.matrix("Q8_0", 32, 64),), bench.activation(1, 64), 1e-5, PLAIN
    assert reference_error(Op("wrong", wrong, project.reference), *arguments) > TOLERANCE


@pytest.mark.parametrize(("columns", "engages"), [(16384, True), (4096, False)])
def test_the_stagger_engages_at_a_row_stride_of_4096_bytes_and_matches_the_reference(bench, columns, engages):
    rows = 2048 if engages else 64
    tile = MatvecTile(rows=4 if bench.device.type == "cuda" else 512, groups=32, warps=2, unroll=3, stagger=True)
    matrix = bench.matrix("Q4_K", rows, columns)
    assert plan_walk(matrix, 1, tile).STAGGER.value == engages
    bench.assert_matches_reference(project, bench.floats(1, rows), (matrix,), bench.activation(1, columns), 1e-5, tile)


def test_loads_widen_only_for_a_matrix_that_exceeds_l2(bench):
    matrix = bench.matrix("Q6_K", 40, 1280)
    tiles = [MatvecTile(rows=16, groups=8, warps=1, unroll=2, wide_above_bytes=matrix.nbytes - less) for less in (0, 1)]
    assert [plan_walk(matrix, 1, tile).UNROLL.value for tile in tiles] == [2, 4]
    bench.assert_matches_reference(project, bench.floats(1, 40), (matrix,), bench.activation(1, 1280), 1e-5, tiles[1])
