"""What a model takes, worked out from its header."""

from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from redkiln.engine.api.events import MemoryPlan
from redkiln.engine.common.units import MIB
from redkiln.engine.gguf.header import Header, read_header
from redkiln.engine.memory.kv_layout import LayerCache, layer_cache, whole_number
from redkiln.engine.memory.offload import LOADING_PIECE, ExpertSizes, Offload
from redkiln.engine.models.drafters import has_draft_layer, is_assistant, with_draft_head
from redkiln.engine.models.reading import is_drafting_tensor, read_spec
from redkiln.engine.settings import EngineName, Settings
from redkiln.presets.formats import WEIGHT_FORMATS
from redkiln.presets.preset import Preset

_BYTES_PER_VALUE = {
    "f32": 4,
    "f16": 2,
    "bf16": 2,
    "q8_0": 34 / 32,
    "q5_1": 24 / 32,
    "q5_0": 22 / 32,
    "q4_1": 20 / 32,
    "q4_0": 18 / 32,
}
_TORCH_OVERHEAD = 256 * MIB
"""Its allocator's rounding, graphs and the vendor GEMM's workspace. On an H100 they took 100 to 270 MiB."""
_PROCESS_BYTES = {"llamacpp": 200 * MIB, "triton": 1024 * MIB}
_USUAL_CHECKPOINTS = 32
_DRAFT_CHECKPOINTS = 256 * MIB
_TABLE, _LARGEST_TABLE_IN_RAM = "per_layer_token_embd.weight", 4096 * MIB
_READ_BY_THE_ROW = ("deepseek41", "gemma4", "qwen4exp")
LLAMACPP_LOGIT_ROWS = 64
"""llama.cpp reserves logits for this many positions; by default it would for a whole chunk."""


@dataclass(frozen=True)
class _Layer:
    weights: int
    cache: LayerCache
    state: int
    experts: int
    """The part of `weights` that can be offloaded."""


class Footprint:
    """One model on one engine; `plan` gives its needs at a context and an offload."""

    def __init__(self, header: Header, engine: EngineName, settings: Settings, preset: Preset) -> None:
        drafter = read_header(Path(settings.draft_model)) if settings.draft_model and settings.has_drafter else None
        self._draft_model: Footprint | None = None
        self._beside = 0
        """Weights beside the model's: llama.cpp loads a draft head as a model, with an embedding and an output."""
        if drafter and settings.speculation == "model":
            self._draft_model = Footprint(drafter, engine, draft_model_settings(settings), preset)
        elif drafter and engine == "llamacpp" and is_assistant(drafter):
            self._beside = drafter.file_bytes
        elif drafter:
            header = with_draft_head(header, settings)
            repeated = (one.size or 0 for name, one in drafter.tensors.items() if not name.startswith("blk."))
            self._beside = sum(repeated) * (engine == "llamacpp")
        self._header, self._engine, self._settings, self._preset = header, engine, settings, preset
        self._drafts = settings.speculation == "mtp" and bool(drafter or has_draft_layer(header))
        self._sizes = _tensor_sizes(header, engine == "triton", self._drafts)
        self._spec = read_spec(header, self._drafts) if engine == "triton" else None
        if self._spec.ngrams if self._spec else table_on_disk(header):
            del self._sizes[_TABLE]
        self._sizes_by_layer = _by_layer(self._sizes)
        self._layers = [self._layer(index) for index in range(min(self._number("block_count"), len(self._sizes)))]
        self._vocabulary = len(header.metadata.get("tokenizer.ggml.tokens", ()))
        self.trained_context = self._number("context_length")
        self.all_layers = len(self._layers) + 1
        """As llama.cpp counts them: the output is one more."""
        own = self._layers[: len(self._layers) - self._number("nextn_predict_layers")]
        count, layer_bytes = self._number("expert_count"), tuple(layer.experts for layer in own)
        each_step = min(self._number("expert_used_count") * settings.step_tokens, count)
        self.experts = ExpertSizes(count, each_step, layer_bytes) if each_step and any(layer_bytes) else None

    def plan(self, context: int, gpu_layers: int | None, offload: Offload | None = None) -> MemoryPlan:
        """`gpu_layers` is None where no GPU is used."""
        first = 0 if gpu_layers is None else max(self.all_layers - gpu_layers, 0)
        here, elsewhere = self._layers[first:], self._layers[:first]
        per_value, chunk = _BYTES_PER_VALUE[self._settings.kv_type], self._llamacpp_chunk(context)

        def cached(layers: list[_Layer]) -> int:
            return int(per_value * sum(one.cache.values * one.cache.tokens(context, chunk) for one in layers))

        weights, host = sum(self._sizes.values()), _PROCESS_BYTES[self._engine]
        if spec := self._spec:
            cache, state = spec.cache_bytes(context, per_value), 4 * sum(spec.state_sizes())
            checkpoint, for_prompts = state, self.prompt_scratch(context)
            is_lent = offload and for_prompts <= offload.loan.scratch
            scratch = spec.context_scratch_bytes(context) + (0 if is_lent else for_prompts)
        else:
            cache, state = cached(here), sum(layer.state for layer in here)
            windows = (
                one.cache.values * one.cache.window for one in self._layers if one.cache.window < context - chunk
            )
            checkpoint = sum(layer.state for layer in self._layers) + int(per_value * sum(windows))
            scratch = self._llamacpp_scratch(context) * (1 + self._drafts)
        if not spec and gpu_layers is not None:
            # The embedding stays in RAM; a tied one is copied to the GPU as the output.
            embedding = self._sizes.get("token_embd.weight", 0)
            on_gpu = sum(layer.weights for layer in here) + bool(gpu_layers) * self._sizes.get(
                "output.weight", embedding
            )
            host += max(weights - on_gpu, embedding) + cached(elsewhere) + sum(layer.state for layer in elsewhere)
            weights = on_gpu
        plan = MemoryPlan(
            weights=weights + self._beside,
            cache=cache,
            # A draft keeps the state after each of its tokens, to go back to. Triton stages a checkpoint in one more.
            recurrent_state=state * (self._settings.step_tokens + bool(spec)),
            scratch=scratch,
            runtime=0 if gpu_layers is None else self._preset.runtime_mib * MIB + _TORCH_OVERHEAD * bool(spec),
            host=host + min(self._settings.checkpoint_budget, _USUAL_CHECKPOINTS * checkpoint),
        )
        if small := self._draft_model:
            plan = _with_draft_model(plan, small.plan(context, gpu_layers and small.all_layers), self._engine)
        return self._offloaded(plan, offload, first) if offload and offload.layers else plan

    def prompt_scratch(self, context: int) -> int:
        """On the Triton engine."""
        assert self._spec
        return self._spec.scratch_bytes(min(self._preset.prefill_chunk, context), self._preset.prefill_gemm == "vendor")

    def _offloaded(self, plan: MemoryPlan, offload: Offload, first_on_gpu: int) -> MemoryPlan:
        experts = [layer.experts for layer in self._layers[: offload.layers]]
        moved, unpinned = sum(experts[first_on_gpu:]), sum(experts[offload.pinned_layers :])
        if offload.swaps and self.experts:
            unpinned += sum(experts[offload.loan.layers : offload.pinned_layers]) // self.experts.count * offload.slots
        # Triton repacks pieces of the file on the GPU. For a prompt, llama.cpp copies a layer's experts there.
        scratch = 4 * min(LOADING_PIECE, max(experts)) if self._spec else max(experts)
        return replace(
            plan,
            weights=plan.weights - moved + offload.cache_bytes,
            scratch=plan.scratch + scratch,
            host=plan.host + moved - unpinned,
            offloaded_experts=max(sum(experts) - offload.cache_bytes, 0),
        )

    def _number(self, key: str) -> int:
        return whole_number(self._header, key)

    def _layer(self, index: int) -> _Layer:
        own = self._sizes_by_layer.get(str(index), {})
        parts = {name.split(".")[2] for name in own}
        weights, experts = sum(own.values()), sum(size for name, size in own.items() if "_exps." in name)
        state = 0
        if "ssm_conv1d" in parts:
            inner, state_size = self._number("ssm.inner_size"), self._number("ssm.state_size")
            channels = inner + 2 * self._number("ssm.group_count") * state_size
            state = 4 * (inner * state_size + (self._number("ssm.conv_kernel") - 1) * channels)
        attends = own and (not state or "attn_output" in parts)
        cache = layer_cache(self._header, index, is_latent="attn_k_b" in parts) if attends else LayerCache()
        return _Layer(weights, cache, state, experts)

    def _llamacpp_chunk(self, context: int) -> int:
        return min(self._settings.prefill_chunk or self._preset.llamacpp_prefill_chunk, context)

    def _llamacpp_scratch(self, context: int) -> int:
        chunk = self._llamacpp_chunk(context)
        experts = self._number("expert_used_count")
        hidden = self._number("embedding_length")
        inner = self._number("expert_feed_forward_length") * experts or self._number("feed_forward_length")
        activations = 4 * chunk * (3 * inner + (4 + experts) * hidden)
        # With flash attention only a mask spans the context; without it, every head's scores do.
        per_position = 4 * self._number("attention.head_count") if self._settings.flash_attention is False else 2
        return max(activations, 4 * LLAMACPP_LOGIT_ROWS * self._vocabulary) + chunk * context * per_position


def draft_model_settings(settings: Settings) -> Settings:
    """A draft model runs whole, where the model does. The model's plan has counted it."""
    for_experts = "expert_cache", "cpu_expert_layers", "expert_offload", "expert_prefetch", "tail_skip"
    anew = dict.fromkeys(("draft_model", *for_experts))
    budget = min(settings.checkpoint_budget, _DRAFT_CHECKPOINTS)
    return replace(settings, **anew, speculation="off", memory_check=False, checkpoint_budget=budget)


def _with_draft_model(plan: MemoryPlan, small: MemoryPlan, engine: EngineName) -> MemoryPlan:
    parts = ("weights", "cache", "recurrent_state", "scratch")
    sums = {part: getattr(plan, part) + getattr(small, part) for part in parts}
    return replace(plan, **sums, host=plan.host + small.host - _PROCESS_BYTES[engine])


def table_on_disk(header: Header) -> bool:
    """Whether llama.cpp reads a large embedding table by the row. A token needs a few of its rows."""
    if header.architecture not in _READ_BY_THE_ROW:
        return False
    return _tensor_sizes(header, repacked=False, drafts=False).get(_TABLE, 0) > _LARGEST_TABLE_IN_RAM


def _by_layer(sizes: dict[str, int]) -> dict[str, dict[str, int]]:
    layers: dict[str, dict[str, int]] = {}
    for name, size in sizes.items():
        if name.startswith("blk.") and name.count(".") > 1:
            layers.setdefault(name.split(".")[1], {})[name] = size
    return layers


def _tensor_sizes(header: Header, repacked: bool, drafts: bool) -> dict[str, int]:
    sizes = {}
    for part in (header, *header.further_parts()):
        # A tensor of a type that only llama.cpp knows reaches up to the next one.
        ordered = sorted(part.tensors.items(), key=lambda entry: entry[1].offset)
        for index, (name, tensor) in enumerate(ordered):
            if (size := tensor.size) is None:
                size = (ordered[index + 1][1].offset if index + 1 < len(ordered) else part.file_bytes) - tensor.offset
            if not drafts and is_drafting_tensor(name, header):
                continue
            sizes[name] = (
                int(size * stored.growth) if repacked and (stored := WEIGHT_FORMATS.get(tensor.format)) else size
            )
    return sizes
