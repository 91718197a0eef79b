"""What both kinds of attention block share: a layer of the KV cache, and prefill's attention over it."""

import torch

from redkiln.engine.backends.triton.blocks.base import Chunk
from redkiln.engine.models.parts import CacheShape
from redkiln.kernels.attention.kv_cache import AttentionLayer, Heads
from redkiln.kernels.attention.prefill import MOST_VALUE_PARTS, prefill_attention, vendor_attention
from redkiln.kernels.attention.short import most_splits, short_attention
from redkiln.kernels.core.launch import GROUP
from redkiln.kernels.elementwise.rows import Rows

_WIDEST_PLAIN_HEAD = 128


class KVLayer:
    def __init__(
        self, layer: AttentionLayer, heads: Heads, shape: CacheShape, kv_type: str, owner: "KVLayer | None" = None
    ) -> None:
        """With an `owner`, it reads that layer's cache and has none of its own."""
        self.layer, self.heads, self._shape, self._owner = layer, heads, shape, owner
        self.width: int = heads.QUERIES.value * heads.SIZE.value
        self.is_wide: bool = heads.SIZE.value > _WIDEST_PLAIN_HEAD
        self.window: int = heads.WINDOW.value
        self.ring: int = heads.RING.value
        self.allocate_cache(kv_type)

    def allocate_cache(self, kv_type: str) -> None:
        """After its owner's."""
        if self._owner:
            own = self._owner.layer
            keys, values = (own.key_cache, own.key_scales), (own.value_cache, own.value_scales)
        else:
            keys = self._empty_plane(kv_type)
            values = self._empty_plane(kv_type) if self._shape.planes == 2 else keys
        self.layer = self.layer._replace(
            key_cache=keys[0], value_cache=values[0], key_scales=keys[1], value_scales=values[1]
        )

    def cached(self, tokens: int) -> list[torch.Tensor]:
        """Views of all that its own cache holds for so many tokens."""
        layer = self.layer
        planes = [(layer.key_cache, layer.key_scales), (layer.value_cache, layer.value_scales)][: self._shape.planes]
        return [tensor[:, :tokens] for plane in planes for tensor in plane if tensor is not None]

    def attend(self, chunk: Chunk, queries: torch.Tensor, qkv: Rows) -> Rows:
        preset, heads, count = chunk.preset, self.heads, self.heads.QUERIES.value
        out, given = chunk.arena.rows(chunk.count, count * heads.VALUE_SIZE.value), (queries, qkv, self.layer, heads)
        if chunk.is_short and most_splits(chunk.count, heads, scratch := chunk.split_scratch()) >= 2:
            tiling = (
                preset.wide_short_attention if self.is_wide else preset.short_attention,
                preset.short_chunk_programs,
            )
            chunk.run(short_attention, out, *given, chunk.length, scratch, *tiling, preset.rowwise)
            return out
        if preset.prefill_attention == "vendor" and not chunk.is_short:
            chunk.run(vendor_attention, out.scaled, *given, chunk.start)
        else:
            scratch = chunk.arena.take(chunk.count, count, MOST_VALUE_PARTS, kind=torch.float32)
            cuts = range(0, chunk.start + 1, self.keys_a_launch(chunk.count, chunk.launch_flops))
            tile = preset.wide_attention if self.is_wide else preset.attention
            chunk.run(prefill_attention, out.scaled, *given, chunk.length, cuts, scratch, tile)
        return Rows(out.scaled, None)

    def keys_a_launch(self, tokens: int, flops: float) -> int:
        """Of those before the `tokens`."""
        return max(int(flops / (4 * self.width * tokens)) - tokens, 1)

    def _empty_plane(self, kv_type: str) -> tuple[torch.Tensor, torch.Tensor | None]:
        (_, *outer, size), device = self._shape, self.layer.rotations.device
        if kv_type != "q8_0":
            return torch.empty((*outer, size), dtype=torch.float16, device=device), None
        scales = torch.empty((*outer, size // GROUP), dtype=torch.float16, device=device)
        return torch.empty((*outer, size), dtype=torch.int8, device=device), scales
