import pytest
import torch

from redkiln.engine.native.rotations import rotation_table
from redkiln.engine.native.support import Rope
from redkiln.kernels.attention_decode import decode_attention, empty_parts
from redkiln.kernels.attention_prefill import prefill_attention, vendor_attention
from redkiln.kernels.rope import AttentionLayer, describe_heads, rope_cache
from redkiln.kernels.rows import Rows
from redkiln.presets.preset import AttentionTile, SplitTile

CAPACITY = 256
# Query heads, KV heads, head size, interleaved RoPE, bias, Q/K norm
GEOMETRIES = [(9, 3, 64, True, False, False), (7, 1, 128, False, True, False), (2, 2, 80, False, False, True)]


def attention_layer(bench, geometry, cached):
    queries, kv, size, interleaved, bias, norm = geometry
    keys, values = (bench.floats(kv, CAPACITY, size, dtype=torch.float16) for _ in range(2))
    keys[:, cached:] = values[:, cached:] = torch.nan  # nothing may read past the length
    rotations = rotation_table(Rope(interleaved, 1e4, "none", 1.0, CAPACITY, 1.0), size, CAPACITY, None)
    width = (queries + 2 * kv) * size
    norms = [bench.floats(size) if norm else None for _ in range(2)]
    layer = AttentionLayer(
        keys, values, CAPACITY, rotations.to(bench.device), bench.floats(width) if bias else None, *norms
    )
    return layer, describe_heads(queries, kv, size, interleaved, size**-0.5, 1e-6), width


@pytest.mark.parametrize("geometry", GEOMETRIES)
@pytest.mark.parametrize(("cached", "tokens"), [(0, 1), (1, 1), (171, 1), (63, 3)])
def test_decode_attention(bench, geometry, cached, tokens):
    layer, heads, width = attention_layer(bench, geometry, cached)
    tile = SplitTile(programs=5 * geometry[1], keys=32, warps=4, stages=1)
    out, qkv = bench.activation(tokens, geometry[0] * geometry[2]), bench.floats(tokens, width)
    parts, merge = empty_parts(tokens, heads, tile, bench.device), bench.preset.attention_merge
    bench.assert_matches_twin(decode_attention, out, qkv, layer, heads, bench.ints(cached), parts, tile, merge)
    assert layer.key_cache[:, : cached + tokens].isfinite().all()


@pytest.mark.parametrize("geometry", GEOMETRIES)
@pytest.mark.parametrize(("start", "count"), [(0, 70), (101, 37)])
def test_rope_then_prefill_attention(bench, geometry, start, count):
    layer, heads, width = attention_layer(bench, geometry, start)
    qkv = Rows(bench.floats(count, width, dtype=torch.float16), bench.floats(count).clamp(-1, 1))
    queries, out = (bench.floats(count, geometry[0] * geometry[2], dtype=torch.float16) for _ in range(2))
    bench.assert_matches_twin(rope_cache, queries, qkv, layer, heads, start, bench.preset.rope)
    tile = AttentionTile(queries=64, keys=32, warps=4, stages=1)
    for op in (prefill_attention, vendor_attention):
        bench.assert_matches_twin(op, out, queries, layer, heads, start, tile)
