"""Tiny safetensors checkpoints, and what they compute by their own maths."""

import json
import math
import struct
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional

BASE = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "num_hidden_layers": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500.0,
    "vocab_size": 272,
    "tie_word_embeddings": False,
}
QWEN = {"sliding_window": 8, "use_sliding_window": False, "eos_token_id": [260, 259]}
FAMILIES = {
    "llama": {"eos_token_id": [2, 1]},
    "mistral": {"eos_token_id": 2, "sliding_window": None},
    "qwen2": QWEN,
    "qwen3": QWEN | {"head_dim": 64},
    "granitemoe": {"architectures": ["GraniteMoeForCausalLM"], "num_local_experts": 6, "num_experts_per_tok": 2}
    | {"attention_multiplier": 0.3, "embedding_multiplier": 12, "residual_multiplier": 0.22, "logits_scaling": 6},
}
QWEN_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
DTYPES = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16", torch.int32: "I32", torch.int8: "I8"}


def awq(**changes):
    scheme = {"quant_method": "awq", "bits": 4, "version": "gemm", "zero_point": True, "group_size": 64}
    return {"quantization_config": scheme | changes}


@dataclass
class Checkpoint:
    folder: Path
    config: dict
    stored: dict = field(default_factory=dict)
    weights: dict = field(default_factory=dict)
    """In float32, with AWQ matrices expanded."""
    codes: dict = field(default_factory=dict)

    def save(self, shards=1):
        names = [f"model-{at + 1:05}-of-{shards:05}.safetensors" for at in range(shards)]
        places = {
            tensor: names[at % shards] if shards > 1 else "model.safetensors" for at, tensor in enumerate(self.stored)
        }
        for file in set(places.values()):
            write_safetensors(self.folder / file, {name: self.stored[name] for name in places if places[name] == file})
        if shards > 1:
            (self.folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))

    def files(self):
        return {path.name: path.read_bytes() for path in self.folder.iterdir()}


def write_safetensors(path, tensors):
    index, data = {}, b""
    for name, tensor in tensors.items():
        raw = tensor.contiguous().view(torch.uint8).numpy().tobytes()
        span = [len(data), len(data) + len(raw)]
        index[name], data = {"dtype": DTYPES[tensor.dtype], "shape": tensor.shape, "data_offsets": span}, data + raw
    listing = json.dumps(index).encode()
    path.write_bytes(struct.pack("<Q", len(listing)) + listing + data)


def write_checkpoint(folder, family, dtype=torch.float32, shards=1, **changes):
    folder.mkdir(parents=True)
    checkpoint = Checkpoint(folder, BASE | {"model_type": family} | FAMILIES[family] | changes)
    scheme, rng = checkpoint.config.get("quantization_config"), np.random.default_rng(0)
    for name, shape in _shapes(checkpoint.config).items():
        skipped = scheme and any(part in name for part in scheme.get("modules_to_not_convert") or ())
        if scheme and name.endswith("_proj.weight") and not skipped:
            _add_awq(checkpoint, name, shape, dtype, rng)
        else:
            mean, deviation = (1, 0.2) if "norm" in name else (0, 0.5 if "bias" in name else 0.15)
            checkpoint.stored[name] = torch.from_numpy(rng.normal(mean, deviation, shape)).to(dtype)
            checkpoint.weights[name] = checkpoint.stored[name].float()
    checkpoint.save(shards)
    (folder / "config.json").write_text(json.dumps(checkpoint.config))
    (folder / "tokenizer.json").write_text(json.dumps(_byte_level() if "qwen" in family else _sentencepiece()))
    return checkpoint


def _shapes(config):
    family, hidden, inner = config["model_type"], config["hidden_size"], config["intermediate_size"]
    head = config.get("head_dim", hidden // config["num_attention_heads"])
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    attention = {"q": (queries, hidden), "k": (keys, hidden), "v": (keys, hidden), "o": (hidden, queries)}
    mlp = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
    layer = {f"self_attn.{part}_proj.weight": shape for part, shape in attention.items()}
    if experts := config.get("num_local_experts"):
        stacks = {"router.layer": (hidden,), "input_linear": (2 * inner, hidden), "output_linear": (hidden, inner)}
        layer |= {f"block_sparse_moe.{part}.weight": (experts, *shape) for part, shape in stacks.items()}
    else:
        layer |= {f"mlp.{part}_proj.weight": shape for part, shape in mlp.items()}
    layer |= {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}
    biased = "qkv" if family == "qwen2" else "qkvo" if config.get("attention_bias") else ""
    layer |= {f"self_attn.{part}_proj.bias": attention[part][:1] for part in biased}
    layer |= {f"mlp.{part}_proj.bias": mlp[part][:1] for part in mlp if config.get("mlp_bias")}
    layer |= {f"self_attn.{part}_norm.weight": (head,) for part in "qk" if family == "qwen3"}
    shapes = {f"model.layers.{at}.{name}": layer[name] for at in range(config["num_hidden_layers"]) for name in layer}
    shapes |= {"model.embed_tokens.weight": (config["vocab_size"], hidden), "model.norm.weight": (hidden,)}
    return shapes | ({} if config["tie_word_embeddings"] else {"lm_head.weight": (config["vocab_size"], hidden)})


def _add_awq(checkpoint, name, shape, dtype, rng):
    group = checkpoint.config["quantization_config"]["group_size"]
    group = shape[1] if group == -1 else group
    codes, zeros = rng.integers(0, 16, shape), rng.integers(5, 11, (shape[0], shape[1] // group))
    scales = torch.from_numpy(rng.uniform(0.01, 0.04, zeros.shape)).to(dtype)
    parts = {"qweight": _pack(codes), "qzeros": _pack(zeros), "scales": scales.T}
    checkpoint.stored |= {name.removesuffix("weight") + part: tensor for part, tensor in parts.items()}
    steps = torch.from_numpy(codes - zeros.repeat(group, 1))
    checkpoint.weights[name], checkpoint.codes[name] = steps * scales.float().repeat_interleave(group, 1), codes


def _pack(values):
    """Of eight outputs, the even ones fill a word's low half and the odd ones its high half."""
    words = sum(values[output::8].T << (16 * (output % 2) + 4 * (output // 2)) for output in range(8))
    return torch.from_numpy(words.astype(np.uint32).view(np.int32))


def _sentencepiece():
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "c", "ab", "bc"]
    vocabulary = {piece: at for at, piece in enumerate(pieces)}
    return {
        "model": {"type": "BPE", "byte_fallback": True, "vocab": vocabulary, "merges": ["b c", "a b"]},
        "added_tokens": [{"id": at, "content": pieces[at], "special": True} for at in range(3)],
    }


def _byte_level():
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    pieces = [*map(chr, printable), *(chr(256 + at) for at in range(256 - len(printable))), "ab", "Ġab", "12"]
    added = {"<|endoftext|>": True, "<|im_end|>": True, "<|im_start|>": True, "<think>": False}
    steps = [{"type": "Split", "pattern": {"Regex": QWEN_SPLIT}}, {"type": "ByteLevel", "use_regex": False}]
    vocabulary = {piece: at for at, piece in enumerate(pieces)}
    return {
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": [["a", "b"], ["Ġ", "ab"], ["1", "2"]]},
        "added_tokens": [{"id": 259 + at, "content": text, "special": added[text]} for at, text in enumerate(added)],
    }


def reference_logits(checkpoint, tokens):
    config, weights = checkpoint.config, checkpoint.weights
    head = config.get("head_dim", config["hidden_size"] // config["num_attention_heads"])
    frequencies, magnitude = _frequencies(config, head)
    angles = torch.outer(torch.arange(len(tokens)), frequencies).repeat(1, 2)

    def norm(x, name):
        return functional.rms_norm(x, x.shape[-1:], weights[f"{name}.weight"], config["rms_norm_eps"])

    def project(x, name):
        return functional.linear(x, weights[f"{name}_proj.weight"], weights.get(f"{name}_proj.bias"))

    def rotate(x):
        return magnitude * (
            x * angles.cos() + torch.cat([-x[..., head // 2 :], x[..., : head // 2]], -1) * angles.sin()
        )

    x = weights["model.embed_tokens.weight"][tokens]
    for layer in (f"model.layers.{at}" for at in range(config["num_hidden_layers"])):
        inner = norm(x, f"{layer}.input_layernorm")
        q, k, v = (project(inner, f"{layer}.self_attn.{part}").view(len(x), -1, head).transpose(0, 1) for part in "qkv")
        if config["model_type"] == "qwen3":
            q, k = norm(q, f"{layer}.self_attn.q_norm"), norm(k, f"{layer}.self_attn.k_norm")
        attended = functional.scaled_dot_product_attention(rotate(q), rotate(k), v, is_causal=True, enable_gqa=True)
        x = x + project(attended.transpose(0, 1).flatten(1), f"{layer}.self_attn.o")
        inner = norm(x, f"{layer}.post_attention_layernorm")
        gated = functional.silu(project(inner, f"{layer}.mlp.gate")) * project(inner, f"{layer}.mlp.up")
        x = x + project(gated, f"{layer}.mlp.down")
    return (norm(x, "model.norm") @ weights.get("lm_head.weight", weights["model.embed_tokens.weight"]).T).numpy()


def _frequencies(config, head):
    scaling, base = config.get("rope_scaling") or {}, config["rope_theta"]
    plain = base ** -(torch.arange(0, head, 2) / head)
    if not scaling:
        return plain, 1
    original = scaling.get("original_max_position_embeddings", config["max_position_embeddings"])
    kept, magnitude = torch.zeros(1), 1
    if scaling["rope_type"] == "llama3":
        low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
        kept = (original * plain / (2 * math.pi) - low) / (high - low)
    elif scaling["rope_type"] == "yarn":
        fast, slow = (head / 2 * math.log(original / (2 * math.pi * turns), base) for turns in (32, 1))
        first, last = max(math.floor(fast), 0), math.ceil(slow)
        kept = (last - torch.arange(head // 2)) / (last - first)
        magnitude = scaling.get("attention_factor", 1 + 0.1 * math.log(scaling["factor"]))
    return torch.lerp(plain / scaling["factor"], plain, kept.clamp(0, 1)), magnitude
