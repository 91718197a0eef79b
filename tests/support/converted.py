"""Tiny random transformers checkpoints, written to GGUF by llama.cpp's own converter, with transformers' logits.

To test a new architecture, add its configuration to CHECKPOINTS. As a program, this file takes llama.cpp's source, a
tokenizer and the folder to fill. It runs apart from the tests, because the converter brings its own `gguf` package.
"""

import hashlib
import json
import runpy
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
"""The converter accepts only tokenizers that it knows."""
TOKENS = np.random.default_rng(0).integers(100, 49152, size=40 + 32).tolist()
SIZES = {
    "vocab_size": 49152,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 512,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 2,
}
MIXTURE = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
HYBRID = {
    "layer_types": ["linear_attention", "linear_attention", "linear_attention", "full_attention"],
    "num_hidden_layers": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.5,
        "mrope_section": [3, 3, 2],
    },
}
FLASH_NEXT = {
    **HYBRID,
    **MIXTURE,
    "shared_expert_intermediate_size": 32,
    "output_gate_type": "sigmoid",
    "hc_lowrank": 32,
    # A query sees 16 tokens and those since the last whole block, of the 40 to 72 before it.
    "indexer_n_heads": 8,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 16,
    "indexer_compress_ratio": 4,
    "ple_layer_ids": [2],
    "heads_per_ngram": 1,
    "ngram_vocab_size_base": 1000,
    "split_ngram_parts": 2,
    "eos_token_id": TOKENS[44],  # no n-gram reaches back over it
}
LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "rope_theta": 1e3, "factor": 8.0, "original_max_position_embeddings": 64}
GEMMA_ROPES = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e5},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e3},
}
GEMMA4 = {
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 24,
    "global_head_dim": 64,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "num_kv_shared_layers": 0,
    "final_logit_softcapping": 3.0,
    "tie_word_embeddings": True,
}
CHECKPOINTS = {
    "gemma4": ("Gemma4", GEMMA4),
    "gemma4-moe": (
        "Gemma4",
        GEMMA4 | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 32},
    ),
    "gemma4-e": (
        "Gemma4",
        GEMMA4
        | {
            "num_hidden_layers": 4,
            "layer_types": 2 * GEMMA4["layer_types"],
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
        }
        | {
            "attention_k_eq_v": False,
            "num_global_key_value_heads": None,
            "hidden_size_per_layer_input": 32,
            "vocab_size_per_layer_input": 49152,
        },
    ),
    "granitemoe": (
        "GraniteMoe",
        {
            "hidden_size": 128,
            "num_local_experts": 6,
            "num_experts_per_tok": 2,
            "embedding_multiplier": 0.5,
            "residual_multiplier": 0.4,
        }
        | {"attention_multiplier": 0.3, "logits_scaling": 0.8, "rms_norm_eps": 0.05},
    ),
    "mistral3": (
        "Ministral3",
        {
            "rope_parameters": YARN
            | {
                "original_max_position_embeddings": 16,
                "factor": 32.0,
                "mscale": 1.0,
                "mscale_all_dim": 1.0,
                "llama_4_scaling_beta": 0.3,
            }
        },
    ),
    "qwen3next": (
        "Qwen3Next",
        HYBRID
        | MIXTURE
        | {
            "shared_expert_intermediate_size": 32,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25},
        },
    ),
    "deepseek2": (
        "Glm4MoeLite",
        {
            "num_key_value_heads": 4,
            "vocab_size": 49160,
            "q_lora_rank": 64,
            "kv_lora_rank": 64,
            "qk_nope_head_dim": 32,
            "qk_rope_head_dim": 32,
            "v_head_dim": 32,
        }
        | {
            "n_routed_experts": 6,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 32,
            "scoring_func": "sigmoid",
            "first_k_dense_replace": 1,
        },
    ),
    "llama": ("Llama", {"rope_parameters": LLAMA3_ROPE | {"original_max_position_embeddings": 64}}),
    "qwen2": ("Qwen2", {"hidden_size": 128, "tie_word_embeddings": True}),
    "qwen3": ("Qwen3", {"rope_parameters": YARN | {"beta_fast": 4.0, "beta_slow": 2.0}}),
    "qwen3moe": ("Qwen3Moe", MIXTURE | {"norm_topk_prob": True}),
    "qwen35": ("Qwen3_5", HYBRID),
    "qwen4exp": ("Qwen4Exp", FLASH_NEXT),
    "qwen35moe": ("Qwen3_5Moe", HYBRID | MIXTURE | {"shared_expert_intermediate_size": 32}),
    "gpt-oss": (
        "GptOss",
        {
            "num_local_experts": 6,
            "num_experts_per_tok": 2,
            "sliding_window": 24,
            "rope_parameters": YARN | {"truncate": False},
        },
    ),
    "gemma3": (
        "Gemma3",
        {"num_hidden_layers": 6, "sliding_window": 24, "query_pre_attn_scalar": 32, "rope_parameters": GEMMA_ROPES},
    ),
}
FUSED = {"qwen2": ["--fuse-qkv"], "qwen35moe": ["--fuse-qkv", "--fuse-gate-up-exps"]}
"""Also converted with these options, as NAME-fused."""
FILES = [*CHECKPOINTS, *(f"{name}-fused" for name in FUSED)]


def converted_models():
    """The folder with NAME.gguf and NAME.npy for each of FILES. It is kept until this file or a version changes."""
    from filelock import FileLock
    from huggingface_hub import snapshot_download

    from support.llamacpp_source import BUILD, llamacpp_source

    source = llamacpp_source()
    key = hashlib.sha256(f"{Path(__file__).read_text()}{source.name}{version('transformers')}".encode()).hexdigest()
    folder = BUILD / "converted"
    with FileLock(BUILD / "converted.lock"):
        if not (folder / key).exists():
            shutil.rmtree(folder, ignore_errors=True)
            tokenizer = snapshot_download(TOKENIZER, allow_patterns="tokenizer*", local_dir=BUILD / "tokenizer")
            subprocess.run([sys.executable, "-P", __file__, source, tokenizer, folder], check=True)
            (folder / key).touch()
    return folder


def _random_model(family, changes):
    """Weights of the size that a trained model's activations have, so that every part shows in the logits."""
    import torch
    import transformers

    kind = getattr(transformers, f"{family}ForCausalLM")
    torch.manual_seed(0)
    model = kind(kind.config_class(**SIZES | changes, attn_implementation="eager")).eval()
    for name, weights in model.named_parameters():
        if "norm" in name:
            weights.data += 0.2 * torch.randn_like(weights)
        elif name.endswith(("A_log", "dt_bias")):
            weights.data.normal_(-1, 0.5)
        elif name.endswith(("bias", "sinks")):
            weights.data.normal_(0, 0.3)
        elif name.endswith("scale"):
            weights.data.normal_(8 if name.endswith("router.scale") else 1, 0.3)
        else:
            scaled_on_reading = "embed" in name and (family.startswith("Gemma") or model.config.tie_word_embeddings)
            weights.data.normal_(0, 1 if "embed" in name and not scaled_on_reading else weights.shape[-1] ** -0.5)
        if family == "Gemma4" and "q_norm" in name:  # its scores have no factor of their own
            weights.data *= 0.25
    for name, values in model.named_buffers():
        if name.endswith(("layer_scalar", "correction_bias")):
            values.uniform_(0.5, 1.0)
    return model


def _write_byte_tokenizer(checkpoint):
    """Gemma 4's converter takes only a vocabulary that falls back on bytes."""
    from tokenizers import Tokenizer, decoders, models

    specials = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    tokens = [*specials, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a"]
    tokens += [f"▁w{number}" for number in range(SIZES["vocab_size"] - len(tokens))]
    tokenizer = Tokenizer(models.BPE({text: at for at, text in enumerate(tokens)}, [("▁", "a")], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback()])
    tokenizer.add_special_tokens(specials)
    tokenizer.save(str(checkpoint / "tokenizer.json"))
    config = json.loads((checkpoint / "tokenizer_config.json").read_text())
    del config["added_tokens_decoder"]
    (checkpoint / "tokenizer_config.json").write_text(json.dumps(config))


def _keep_the_published_layer_names(config_class):
    """transformers renames them as it reads a config, and the converter then writes a model with dense attention."""
    read = config_class.to_dict

    def as_published(config):
        return read(config) | {"layer_types": [one.replace("indexed", "full") for one in config.layer_types]}

    config_class.to_dict = as_published


def _write_all(source, tokenizer, folder):
    import torch
    from transformers import AutoTokenizer
    from transformers.models.auto.tokenization_auto import MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS

    MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS.clear()  # or a Qwen would get Qwen's splitter over this vocabulary
    sys.path.insert(0, str(source))
    for name, (family, changes) in CHECKPOINTS.items():
        model, checkpoint = _random_model(family, changes), folder / name
        model.save_pretrained(checkpoint)
        for file in tokenizer.glob("tokenizer*"):
            shutil.copy(file, checkpoint)
        if family == "Qwen4Exp":
            _keep_the_published_layer_names(type(model.config))
        if family == "Gemma4":
            _write_byte_tokenizer(checkpoint)
        if family == "Glm4MoeLite":
            named = AutoTokenizer.from_pretrained(checkpoint)
            named.add_tokens(["[gMASK]", "<|user|>", "<|observation|>"], special_tokens=True)
            named.save_pretrained(checkpoint)
        with torch.no_grad():
            logits = model(torch.tensor([TOKENS])).logits[0, -33:].numpy()
        variants = {name: []} | ({f"{name}-fused": FUSED[name]} if name in FUSED else {})
        for stem, flags in variants.items():
            flags = [*flags, "--no-mtp"] if name.startswith(("qwen35", "qwen3next", "qwen4exp")) else flags
            sys.argv = [
                "convert",
                str(checkpoint),
                "--outfile",
                str(folder / f"{stem}.gguf"),
                "--outtype",
                "f32",
                *flags,
            ]
            runpy.run_path(str(source / "convert_hf_to_gguf.py"), run_name="__main__")
            np.save(folder / f"{stem}.npy", logits)
        shutil.rmtree(checkpoint)


if __name__ == "__main__":
    _write_all(*map(Path, sys.argv[1:]))
