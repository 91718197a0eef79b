"""The tensors that a checkpoint's config promises, found in its shards and planned as GGUF's."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from gguf.utility import LocalTensor
from numpy.typing import NDArray

from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.convert.awq import CODES_PER_WORD, AwqMatrix
from redkiln.engine.convert.convertible import (
    AWQ_BLOCK,
    AWQ_QUANT,
    USE_A_GGUF,
    architecture,
    awq_group_size,
    head_size,
    is_mixture,
    kv_heads,
)
from redkiln.engine.convert.shards import FLOAT_FORMATS, read_floats, read_rows, read_shards
from redkiln.engine.gguf.writing import PlannedTensor

_EMBEDDING, _HEAD = "model.embed_tokens", "lm_head"
_Shards = dict[str, LocalTensor]


@dataclass(frozen=True)
class _Module:
    source: str
    target: str
    shape: tuple[int, ...]
    has_bias: bool = False
    interleaved_head: int | None = None
    """The head size, if each head's rows change order."""
    is_router: bool = False
    halves: tuple[str, ...] = ()
    """What follows `target` in the names of two tensors, if each expert's rows are shared out between them."""


def plan_tensors(folder: Path, config: dict[str, Any]) -> list[PlannedTensor]:
    """Every tensor is accounted for: one that is missing, misshapen or left over is an error."""
    shards = {name: tensor for name, tensor in read_shards(folder).items() if not name.endswith("rotary_emb.inv_freq")}
    tied = _is_tied(shards, config)
    if tied:
        shards.pop(f"{_HEAD}.weight", None)
    planned = []
    for module in _modules(config, tied):
        group = awq_group_size(config)
        # The tensors say which modules the quantiser skipped; tools differ on how modules_to_not_convert matches.
        if group and len(module.shape) == 2 and f"{module.source}.qweight" in shards:
            planned.append(_plan_awq(shards, module, group))
        elif module.halves:
            planned += _plan_halves(shards, module)
        else:
            planned.append(_plan_floats(shards, module, "weight", module.shape))
        if module.has_bias:
            planned.append(_plan_floats(shards, module, "bias", module.shape[:1]))
    if shards:
        raise RedkilnError(f"Cannot convert the tensor {min(shards)}, which config.json has no place for.", USE_A_GGUF)
    return planned


def _is_tied(shards: _Shards, config: dict[str, Any]) -> bool:
    embedding, head = shards.get(f"{_EMBEDDING}.weight"), shards.get(f"{_HEAD}.weight")
    if head is None:
        return config.get("tie_word_embeddings") is not False and f"{_HEAD}.qweight" not in shards
    # Some tied checkpoints store the matrix twice.
    if not config.get("tie_word_embeddings") or embedding is None:
        return False
    return np.array_equal(read_rows(embedding), read_rows(head))


def _modules(config: dict[str, Any], tied: bool) -> Iterator[_Module]:
    family, head = architecture(config), head_size(config)
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    queries, keys = config["num_attention_heads"] * head, kv_heads(config) * head
    output_bias = family == "llama" and bool(config.get("attention_bias"))
    mlp_bias = family == "llama" and bool(config.get("mlp_bias"))
    qkv_bias = family == "qwen2" or output_bias
    # A checkpoint rotates element i with i + half, as GGUF's Qwens do; GGUF's llama rotates neighbours.
    interleaved = head if family in ("llama", "granitemoe") else None
    yield _Module(_EMBEDDING, "token_embd", (config["vocab_size"], hidden))
    for index in range(config["num_hidden_layers"]):
        layer, block = f"model.layers.{index}", f"blk.{index}"
        yield _Module(f"{layer}.input_layernorm", f"{block}.attn_norm", (hidden,))
        yield _Module(f"{layer}.self_attn.q_proj", f"{block}.attn_q", (queries, hidden), qkv_bias, interleaved)
        yield _Module(f"{layer}.self_attn.k_proj", f"{block}.attn_k", (keys, hidden), qkv_bias, interleaved)
        yield _Module(f"{layer}.self_attn.v_proj", f"{block}.attn_v", (keys, hidden), qkv_bias)
        if family == "qwen3":
            yield _Module(f"{layer}.self_attn.q_norm", f"{block}.attn_q_norm", (head,))
            yield _Module(f"{layer}.self_attn.k_norm", f"{block}.attn_k_norm", (head,))
        yield _Module(f"{layer}.self_attn.o_proj", f"{block}.attn_output", (hidden, queries), output_bias)
        yield _Module(f"{layer}.post_attention_layernorm", f"{block}.ffn_norm", (hidden,))
        if is_mixture(config):
            yield from _experts(f"{layer}.block_sparse_moe", block, config["num_local_experts"], hidden, inner)
            continue
        yield _Module(f"{layer}.mlp.gate_proj", f"{block}.ffn_gate", (inner, hidden), mlp_bias)
        yield _Module(f"{layer}.mlp.up_proj", f"{block}.ffn_up", (inner, hidden), mlp_bias)
        yield _Module(f"{layer}.mlp.down_proj", f"{block}.ffn_down", (hidden, inner), mlp_bias)
    yield _Module("model.norm", "output_norm", (hidden,))
    if not tied:
        yield _Module(_HEAD, "output", (config["vocab_size"], hidden))


def _experts(source: str, block: str, experts: int, hidden: int, inner: int) -> Iterator[_Module]:
    yield _Module(f"{source}.router.layer", f"{block}.ffn_gate_inp", (experts, hidden), is_router=True)
    both = experts, 2 * inner, hidden
    yield _Module(f"{source}.input_linear", block, both, halves=("ffn_gate_exps", "ffn_up_exps"))
    yield _Module(f"{source}.output_linear", f"{block}.ffn_down_exps", (experts, hidden, inner))


def _plan_halves(shards: _Shards, module: _Module) -> Iterator[PlannedTensor]:
    tensor = _take(shards, f"{module.source}.weight", module.shape, FLOAT_FORMATS)
    experts, rows, columns = module.shape

    def read(half: int) -> NDArray[np.uint8]:
        return np.ascontiguousarray(read_rows(tensor).reshape(experts, 2, -1)[:, half])

    for half, name in enumerate(module.halves):
        shape = experts, rows // 2, columns
        yield PlannedTensor(f"{module.target}.{name}.weight", shape, tensor.dtype, partial(read, half))


def _plan_floats(shards: _Shards, module: _Module, part: str, shape: tuple[int, ...]) -> PlannedTensor:
    tensor = _take(shards, f"{module.source}.{part}", shape, FLOAT_FORMATS)
    as_f32 = len(shape) == 1 or module.is_router
    stored, read = ("F32", partial(read_floats, tensor)) if as_f32 else (tensor.dtype, partial(read_rows, tensor))
    return PlannedTensor(f"{module.target}.{part}", shape, stored, partial(_in_gguf_order, read, module))


def _plan_awq(shards: _Shards, module: _Module, group_size: int) -> PlannedTensor:
    outputs, inputs = module.shape
    group_size = inputs if group_size == -1 else group_size
    if inputs % group_size or group_size % AWQ_BLOCK or outputs % CODES_PER_WORD:
        raise RedkilnError(
            f"Cannot convert {module.source}: {outputs} x {inputs} weights in groups of {group_size}.", USE_A_GGUF
        )
    groups, words = inputs // group_size, outputs // CODES_PER_WORD
    matrix = AwqMatrix(
        module.source,
        codes=_take(shards, f"{module.source}.qweight", (inputs, words), ("I32",)),
        zeros=_take(shards, f"{module.source}.qzeros", (groups, words), ("I32",)),
        scales=_take(shards, f"{module.source}.scales", (groups, outputs), FLOAT_FORMATS),
    )
    make = partial(_in_gguf_order, matrix.q4_1_rows, module)
    return PlannedTensor(f"{module.target}.weight", module.shape, AWQ_QUANT, make)


def _take(shards: _Shards, name: str, shape: tuple[int, ...], formats: tuple[str, ...]) -> LocalTensor:
    if (tensor := shards.pop(name, None)) is None:
        raise RedkilnError(f"The checkpoint lacks the tensor {name}.", "Check that all its files are there.")
    if tensor.dtype not in formats:
        raise RedkilnError(f"Cannot convert the tensor {name}, which is {tensor.dtype}.", USE_A_GGUF)
    if tensor.shape != shape:
        raise RedkilnError(
            f"The tensor {name} has the shape {tensor.shape}, but config.json implies {shape}.",
            "Check that the config and the weights are of one model.",
        )
    return tensor


def _in_gguf_order(read: Callable[[], NDArray[Any]], module: _Module) -> NDArray[Any]:
    rows = read()
    if head := module.interleaved_head:
        return rows.reshape(len(rows) // head, 2, head // 2, -1).swapaxes(1, 2).reshape(rows.shape)
    return rows
