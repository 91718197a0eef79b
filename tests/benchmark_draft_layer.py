"""A draft layer that really predicts is accepted as often on both engines.

It trains a tiny `qwen35` and its draft layer on generated prose, and llama.cpp's converter writes them: once in one
file, and once with the layer in an `mtp-*.gguf`. The training runs apart, as the converter brings its own `gguf`.
"""

import json
import runpy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

STEPS, BATCH, LENGTH, PROMPTS, REPLY = 200, 8, 48, 24, 25


def train(source, tokenizer, folder):
    import torch
    import transformers
    from safetensors.torch import save_file
    from torch.nn.functional import cross_entropy
    from transformers.models.auto.tokenization_auto import MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS
    from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5RMSNorm

    from support.converted import HYBRID, SIZES

    torch.manual_seed(0)
    torch.set_num_threads(1)
    ids = transformers.AutoTokenizer.from_pretrained(tokenizer)((folder / "text").read_text()).input_ids
    used, text = torch.tensor(ids).unique(return_inverse=True)  # only these tokens are trained

    def network(*kinds):
        sizes = SIZES | HYBRID | {"layer_types": list(kinds), "num_hidden_layers": len(kinds), "vocab_size": len(used)}
        return transformers.Qwen3_5ForCausalLM(transformers.Qwen3_5TextConfig(**sizes, use_cache=False))

    model, layer = network("linear_attention", "full_attention"), network("full_attention").model
    width = SIZES["hidden_size"]
    norms = {f"pre_fc_norm_{part}": Qwen3_5RMSNorm(width) for part in ("embedding", "hidden")}
    own = torch.nn.ModuleDict(norms | {"fc": torch.nn.Linear(2 * width, width, bias=False)})
    own.update({"layers": layer.layers, "norm": layer.norm})
    optimiser = torch.optim.AdamW([*model.parameters(), *own.parameters()], 5e-3)
    for _ in range(STEPS):
        rows = text[torch.randint(len(text) - LENGTH, (BATCH, 1)) + torch.arange(LENGTH)]
        hidden = model.model(rows).last_hidden_state
        loss = cross_entropy(model.lm_head(hidden[:, :-1]).mT, rows[:, 1:])
        for ahead in (1, 2):
            tokens = own.pre_fc_norm_embedding(model.model.embed_tokens(rows[:, ahead:]))
            joined = own.fc(torch.cat([tokens, own.pre_fc_norm_hidden(hidden[:, :-1])], -1))
            hidden = layer(inputs_embeds=joined).last_hidden_state
            loss = loss + cross_entropy(model.lm_head(hidden[:, :-1]).mT, rows[:, ahead + 1 :])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()

    weights, checkpoint = model.state_dict() | own.state_dict(prefix="mtp."), folder / "checkpoint"
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        weights[name] = torch.zeros(SIZES["vocab_size"], width).index_copy(0, used, weights[name])
    model.config.update({"vocab_size": SIZES["vocab_size"], "mtp_num_hidden_layers": 1, "full_attention_interval": 2})
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(checkpoint)
    save_file(weights, checkpoint / "model.safetensors")
    for file in tokenizer.glob("tokenizer*"):
        shutil.copy(file, checkpoint)
    (folder / "prompts").write_text(json.dumps([ids[100 * index :][:24] for index in range(PROMPTS)]))
    MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS.clear()
    sys.path.insert(0, str(source))
    for name, flags in (("whole", []), ("mtp-apart", ["--mtp"]), ("apart", ["--no-mtp"])):
        for loaded in [module for module in sys.modules if module.startswith("conversion")]:
            del sys.modules[loaded]  # its classes remember the flags
        sys.argv = ["convert", str(checkpoint), "--outfile", str(folder / f"{name}.gguf"), "--outtype", "f32", *flags]
        runpy.run_path(str(source / "convert_hf_to_gguf.py"), run_name="__main__")


def main():
    import pytest

    from redkiln.engine import open_backend
    from redkiln.engine.settings import Sampling
    from redkiln.engine.text.filler import filler_sentences
    from support.converted import converted_models
    from support.drafts import draft_at_every_step
    from support.llamacpp_source import BUILD, llamacpp_source

    converted_models()  # for its tokenizer
    with tempfile.TemporaryDirectory() as scratch, pytest.MonkeyPatch.context() as patch:
        (folder := Path(scratch)).joinpath("text").write_text(" ".join(filler_sentences(600, seed=0)))
        subprocess.run([sys.executable, __file__, llamacpp_source(), BUILD / "tokenizer", folder], check=True)
        draft_at_every_step(patch)
        for name, engine in ((name, engine) for name in ("whole", "apart") for engine in ("llamacpp", "triton")):
            drafted = accepted = 0
            with open_backend(folder / f"{name}.gguf", {"engine": engine, "context": 128, "threads": 1}) as backend:
                assert backend.settings.speculation == "mtp"
                for prompt in json.loads((folder / "prompts").read_text()):
                    backend.reset()
                    backend.prefill(prompt)
                    list(backend.generate(Sampling(temperature=0, max_tokens=REPLY)))
                    drafted, accepted = drafted + backend.drafts.drafted, accepted + backend.drafts.accepted
            print(f"{name}.gguf on {engine}: {accepted} of {drafted} drafted tokens kept, {accepted / drafted:.1%}")


if __name__ == "__main__":
    train(*map(Path, sys.argv[1:])) if sys.argv[1:] else main()
