"""A tiny random assistant for converted.py's `gemma4`, written by llama.cpp's converter, with transformers' guesses.

As a program it takes llama.cpp's source, a tokenizer and the folder to fill.
"""

import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

PROMPT_TOKENS, GUESSES = 20, 3
NARROW = {"hidden_size": 32, "num_hidden_layers": 3, "num_kv_shared_layers": 3, "vocab_size_per_layer_input": 0}


def converted_assistant():
    """The folder of `converted_models`, with assistant.gguf and assistant.npy too."""
    from filelock import FileLock

    from support.converted import converted_models
    from support.llamacpp_source import BUILD, llamacpp_source

    folder = converted_models()
    with FileLock(BUILD / "converted.lock"):
        guesses = folder / "assistant.npy"
        if not guesses.exists() or guesses.stat().st_mtime < Path(__file__).stat().st_mtime:
            subprocess.run([sys.executable, __file__, llamacpp_source(), BUILD / "tokenizer", folder], check=True)
    return folder


def _write(source, tokenizer, folder):
    import torch
    import transformers
    from converted import GEMMA4, SIZES, TOKENS, _random_model, _write_byte_tokenizer

    model, checkpoint = _random_model("Gemma4", GEMMA4), folder / "assistant"
    narrow = GEMMA4 | NARROW | {"layer_types": ["sliding_attention", *GEMMA4["layer_types"]]}
    inner = _random_model("Gemma4", narrow | {"num_kv_shared_layers": 0})
    text = transformers.Gemma4TextConfig(**SIZES | narrow, attn_implementation="eager")
    config = transformers.Gemma4AssistantConfig(text_config=text, backbone_hidden_size=SIZES["hidden_size"])
    assistant = transformers.Gemma4AssistantForCausalLM(config).eval()
    assert not assistant.model.load_state_dict(inner.model.state_dict(), strict=False).missing_keys
    for projection in (assistant.pre_projection, assistant.post_projection):
        projection.weight.data.normal_(0, projection.in_features**-0.5)
    assistant.save_pretrained(checkpoint)
    for file in tokenizer.glob("tokenizer*"):
        shutil.copy(file, checkpoint)
    _write_byte_tokenizer(checkpoint)

    rows, token = [], torch.tensor([TOKENS[PROMPT_TOKENS : PROMPT_TOKENS + 1]])
    with torch.no_grad():
        read = model.model(torch.tensor([TOKENS[:PROMPT_TOKENS]]), return_shared_kv_states=True)
        hidden, place = read.last_hidden_state[:, -1:], torch.tensor([[PROMPT_TOKENS]])
        for _ in range(GUESSES):
            joined = torch.cat([model.get_input_embeddings()(token), hidden], -1)
            guess = assistant(inputs_embeds=joined, position_ids=place, shared_kv_states=read.shared_kv_states)
            hidden, token = guess.last_hidden_state, guess.logits.argmax(-1)
            rows.append(guess.logits[0, 0].numpy())
    sys.path.insert(0, str(source))
    sys.argv = ["convert", str(checkpoint), "--outfile", str(folder / "assistant.gguf"), "--outtype", "f32"]
    runpy.run_path(str(source / "convert_hf_to_gguf.py"), run_name="__main__")
    shutil.rmtree(checkpoint)
    np.save(folder / "assistant.npy", np.stack(rows))


if __name__ == "__main__":
    _write(*map(Path, sys.argv[1:]))
