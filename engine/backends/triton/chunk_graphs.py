"""Short chunks as graphs, since the host launches their kernels more slowly than the device runs them."""

from redkiln.engine.backends.triton.blocks.base import LAUNCH_FLOPS
from redkiln.engine.backends.triton.decode import Decoder
from redkiln.engine.backends.triton.prefill import Prefiller
from redkiln.engine.backends.triton.recording import Replayable, shared_pool
from redkiln.engine.backends.triton.transformer import Transformer
from redkiln.engine.models.spec import SHORT_CHUNK
from redkiln.presets.preset import Preset

BUCKETS = (8, 32, SHORT_CHUNK, 128, 256, 384, 512)
"""A chunk is padded to the next of these. That costs little, because a tile of the GEMM is as tall."""


class ChunkGraph(Replayable):
    def __init__(self, prefiller: Prefiller, decoder: Decoder, count: int) -> None:
        self._prefiller, self._decoder, self.count = prefiller, decoder, count

    def eager_step(self) -> None:
        self._decoder.logits_from(self._prefiller.forward(0, self.count)[0])


class ChunkGraphs:
    def __init__(self, model: Transformer, preset: Preset, prefiller: Prefiller, decoder: Decoder) -> None:
        self._model = model
        longest = min(
            prefiller.longest_chunk,
            # With experts outside VRAM, the link sets the pace.
            0 if model.expert_cache else BUCKETS[-1],
            # The vendor's attention takes its lengths from the host, and its GEMM a workspace that any graph may free.
            SHORT_CHUNK if preset.prefill_attention == "vendor" else BUCKETS[-1],
            preset.longest_fused_chunk if preset.prefill_gemm == "vendor" else BUCKETS[-1],
        )
        counts = (count for count in BUCKETS if count <= longest)
        self.graphs = [ChunkGraph(prefiller, decoder, count) for count in counts]

    def capture(self) -> None:
        pool = shared_pool()
        for graph in reversed(self.graphs):
            graph.capture(pool)

    def graph_for(self, start: int, count: int) -> ChunkGraph | None:
        """None where the padding would pass the cache's end, or one launch of attention would run too long."""
        graph = next((graph for graph in self.graphs if graph.count >= count and graph.is_recorded), None)
        if graph is None or start + graph.count > self._model.capacity:
            return None
        spans = (block.keys_a_launch(graph.count, LAUNCH_FLOPS) for block in self._model.attentions if not block.window)
        return graph if all(start < span for span in spans) else None
