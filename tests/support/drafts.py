"""For the tests and benchmarks of speculation."""

from redkiln.engine.generation.pace import Pace
from redkiln.engine.gguf.header import read_header
from support.models import rewrite


def draft_at_every_step(monkeypatch):
    """And at full length. Whether a draft pays depends on the machine's load."""
    monkeypatch.setattr(Pace, "allows_draft", True)
    monkeypatch.setattr(Pace, "note_draft", lambda *_: None)
    monkeypatch.setattr(Pace, "length", property(lambda pace: max(pace._costs)))


def draft_logits(backend, token):
    """Of the draft layer's three guesses after `token`."""
    if backend.loaded.engine == "llamacpp":
        return backend.model.runner.drafter.draft_logits(len(backend.tokens), token, 3)
    backend.model.runner.stage(len(backend.tokens), [token])
    (drafter := backend.model.runner.stepper.drafters[3]).step()
    return drafter.logits[:, 0].cpu().numpy().copy()


def model_and_head(path, folder):
    """Part a file from its draft layer, as the converter's --no-mtp and --mtp do."""
    header = read_header(path)
    last, prefix = header.hyperparameter("block_count") - 1, header.architecture
    layers = [name for name in header.tensors if name.startswith("blk.")]
    drafting = [name for name in layers if name.startswith(f"blk.{last}.")]
    keys = {f"{prefix}.block_count": last, f"{prefix}.nextn_predict_layers": None}
    if ratios := header.hyperparameter("attention.compress_ratios"):
        keys[f"{prefix}.attention.compress_ratios"] = list(ratios[:last])
    model = rewrite(path, keys, dict.fromkeys(drafting)).rename(folder / "Model.gguf")
    return model, rewrite(path, {}, dict.fromkeys(set(layers) - set(drafting))).rename(folder / "mtp-Model.gguf")
