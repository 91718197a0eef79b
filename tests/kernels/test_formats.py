import numpy as np
import pytest
import torch

from redkiln.engine.models.reading import FORMATS
from redkiln.kernels.formats.matrix import FLOAT_TYPES, LAYOUTS, dequantise_rows, empty_matrix, repack_rows
from redkiln.kernels.matmul.dequantise import dequantise, embed
from redkiln.presets.formats import WEIGHT_FORMATS, tensor_types
from support.ggml_types import dequantised, ggml_type

ROWS, COLUMNS = 7, 768


def arbitrary_blocks(format_name):
    """Every bit random, but for the one that would make a float infinite."""
    _, weights, size = tensor_types()[format_name]
    blocks = np.random.default_rng(1).integers(0, 256, (ROWS * COLUMNS // weights, size), dtype=np.uint8)
    at = WEIGHT_FORMATS[format_name].scale_at or 0
    unusual = {"F32": [3], "MXFP4": [0], "IQ1_M": [55], "Q2_0": [1]}
    top_bytes = unusual.get(format_name) or [top for top in (at + 1, at + 3) if top < size]
    blocks[:, top_bytes] &= 0xBF
    return blocks.reshape(ROWS, -1), dequantised(blocks, format_name).reshape(ROWS, COLUMNS)


def test_the_engine_offers_exactly_the_formats_that_the_kernels_decode():
    assert set(FORMATS) == {*FLOAT_TYPES, *LAYOUTS}
    for name, stored in WEIGHT_FORMATS.items():
        number, weights, size = tensor_types()[name]
        known = ggml_type(number)
        assert (known.name.decode().upper(), known.block_weights, known.block_bytes) == (name, weights, size)
        assert (stored.block, stored.is_float) == (max(weights, 32), name in FLOAT_TYPES)


@pytest.mark.parametrize("format_name", FORMATS)
def test_reference_and_kernel_decode_what_llamacpp_decodes(bench, format_name):
    blocks, expected = arbitrary_blocks(format_name)
    matrix = empty_matrix(format_name, ROWS, COLUMNS, bench.device)
    for rows in (slice(0, 3), slice(3, ROWS)):
        repack_rows(matrix, rows.start, torch.from_numpy(blocks[rows]).to(bench.device))
    decoded = torch.full((ROWS, COLUMNS), torch.nan, device=bench.device)
    dequantise.kernel(decoded, matrix, bench.preset.dequantise)
    rounding = 1e-6 * np.abs(expected).reshape(-1, 32).max(1).repeat(32).reshape(expected.shape) + 1e-37
    for values in (dequantise_rows(matrix), decoded):
        assert (np.abs(values.cpu().numpy() - expected) <= rounding).all()
    assert round(WEIGHT_FORMATS[format_name].growth * blocks.nbytes) == matrix.nbytes <= 1.04 * blocks.nbytes


def test_embedding_reads_tokens_from_the_length_on(bench):
    table, out = bench.matrix("Q5_0", 50, 96), bench.floats(3, 96)
    bench.assert_matches_reference(
        embed, out, table, bench.ints(1, 2, 49, 0, 7, 3), bench.ints(2), bench.preset.dequantise
    )
    assert torch.allclose(out, dequantise_rows(table)[[49, 0, 7]])
