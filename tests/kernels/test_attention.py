import pytest
import torch

from redkiln.engine.backends.triton.rotations import rotation_table
from redkiln.engine.models.parts import Rope
from redkiln.kernels.attention.decode import decode_attention, empty_parts
from redkiln.kernels.attention.kv_cache import AttentionLayer, describe_heads, store_cached_reference
from redkiln.kernels.attention.prefill import prefill_attention, vendor_attention
from redkiln.kernels.attention.rope import rope_cache
from redkiln.kernels.attention.short import short_attention
from redkiln.kernels.elementwise.rows import Rows
from redkiln.presets.preset import AttentionTile, SplitTile

CAPACITY = 256
GEOMETRIES = {
    "interleaved": {"queries": 6, "kv": 2, "size": 64, "interleaved": True},
    "bias": {"queries": 7, "kv": 1, "size": 128, "bias": True},
    "odd size": {"queries": 2, "kv": 2, "size": 80, "norm": True},
    "ring, sinks": {"queries": 2, "kv": 1, "size": 64, "window": 40, "ring": 128, "sinks": True},
    "gated, q8_0": {"queries": 2, "kv": 1, "size": 96, "rotary": 32, "gated": True, "quantised": True, "sinks": True},
}


def slice_for(geometry):
    return 64 if geometry["size"] in (80, 96) else 0


def attention_layer(
    bench, cached, queries, kv, size, interleaved=False, bias=False, norm=False, sinks=False, quantised=False, **more
):
    capacity, width = more.get("ring", CAPACITY), (queries * (1 + more.get("gated", 0)) + 2 * kv) * size

    def unwritten(columns, kind=torch.float16):  # nothing may read past the length
        return torch.full((kv, capacity, columns), torch.nan, device=bench.device).to(kind)

    rotations = rotation_table(
        Rope(interleaved, 1e4, "none", 1.0, CAPACITY, 1.0, 32, 1, True), more.get("rotary", size), CAPACITY, None
    )
    layer = AttentionLayer(
        *(unwritten(size, torch.int8 if quantised else torch.float16) for _ in range(2)),
        capacity,
        rotations.to(bench.device),
        bench.floats(width) if bias else None,
        *(bench.floats(size) if norm else None for _ in range(2)),
        *(unwritten(size // 32) if quantised else None for _ in range(2)),
        bench.floats(queries) + 3 if sinks else None,
    )
    kept = min(cached, capacity)
    store_cached_reference(layer, cached - kept, *bench.floats(2, kv, kept, size))
    return layer, describe_heads(queries, kv, size, interleaved, size**-0.5, 1e-6, **more), width


@pytest.mark.parametrize("geometry", GEOMETRIES.values(), ids=GEOMETRIES)
@pytest.mark.parametrize(("cached", "tokens"), [(0, 1), (159, 1), (63, 3)])
def test_decode_attention(bench, geometry, cached, tokens):
    layer, heads, width = attention_layer(bench, cached, **geometry)
    tile = SplitTile(programs=4 * geometry["kv"], keys=32, warps=4, stages=1, slice=slice_for(geometry))
    out, qkv = bench.activation(tokens, geometry["queries"] * geometry["size"]), bench.floats(tokens, width)
    parts, merge = empty_parts(tokens, heads, tile, bench.device), bench.preset.attention_merge
    for scratch in parts:  # a split with no keys writes nothing, so nothing may read it
        scratch.fill_(torch.nan)
    bench.assert_matches_reference(decode_attention, out, qkv, layer, heads, bench.ints(cached), parts, tile, merge)
    assert layer.key_cache[:, : cached + tokens].isfinite().all()


@pytest.mark.parametrize("geometry", GEOMETRIES.values(), ids=GEOMETRIES)
@pytest.mark.parametrize(("start", "count"), [(0, 70), (101, 37)])
def test_rope_then_prefill_attention_a_span_at_a_time(bench, geometry, start, count):
    layer, heads, width = attention_layer(bench, start, **geometry)
    qkv = Rows(bench.floats(count, width, dtype=torch.float16), bench.floats(count).clamp(-1, 1))
    queries, out = (bench.floats(count, geometry["queries"] * geometry["size"], dtype=torch.float16) for _ in range(2))
    bench.assert_matches_reference(rope_cache, queries, qkv, layer, heads, bench.ints(start), bench.preset.rope)
    tile, scratch = (
        AttentionTile(queries=64, keys=32, warps=4, stages=1, slice=slice_for(geometry)),
        bench.floats(count, geometry["queries"], 4),
    )
    given, length = (queries, qkv, layer, heads), bench.ints(start)
    bench.assert_matches_reference(prefill_attention, out, *given, length, range(0, start + 1, 50), scratch, tile)
    if "sinks" not in geometry:
        bench.assert_matches_reference(vendor_attention, out, *given, start)


@pytest.mark.parametrize("geometry", GEOMETRIES.values(), ids=GEOMETRIES)
@pytest.mark.parametrize(("start", "count"), [(0, 3), (101, 9)])
def test_short_attention(bench, geometry, start, count):
    layer, heads, width = attention_layer(bench, start + count, **geometry)
    qkv = Rows(bench.floats(count, width, dtype=torch.float16), bench.floats(count).clamp(-1, 1))
    queries, out = (bench.floats(count, geometry["queries"] * geometry["size"], dtype=torch.float16) for _ in range(2))
    scratch, tile = bench.floats(2**15) * torch.nan, AttentionTile(16, 32, 4, 1, slice_for(geometry))
    given = queries, qkv, layer, heads, bench.ints(start), scratch, tile, 8, bench.preset.rowwise
    bench.assert_matches_reference(short_attention, Rows(out, bench.floats(count)), *given)
