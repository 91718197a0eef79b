"""A GGUF that is no chat model is never run, pulled, imported or offered as one."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from redkiln.app.library.fit.assess import Machine
from redkiln.app.library.fit.browsing import Quant, browse
from redkiln.app.library.hub.obtain import obtain
from redkiln.app.library.local.inventory import take_stock
from redkiln.app.library.local.store import list_models
from redkiln.app.library.local.suitability import kind_of_file
from redkiln.engine.gguf.header import read_header
from support.commands import assert_clear_error
from support.gguf_bytes import gguf_bytes
from support.in_process import redkiln
from support.models import rewrite, split, write_tiny


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """By words of the message that names each kind."""
    model = write_tiny(tmp_path_factory.mktemp("kinds"), "llama")
    drafting = write_tiny(model.parent, "qwen35moe-mtp")
    own_layers = [name for name in read_header(drafting).tensors if name.startswith(("blk.0.", "blk.1."))]
    return {
        "model": model.read_bytes(),
        "embedding": rewrite(model, {"llama.pooling_type": 3}).read_bytes(),
        "reranker": rewrite(model, tensors={"cls.output.weight": np.ones((2, 32))}).read_bytes(),
        "LoRA": gguf_bytes({"general.architecture": "llama", "general.type": "adapter"}, {"w.lora_a": ((32,), 0)}),
        "projector": gguf_bytes({"general.architecture": "clip"}, {"mm.0.weight": ((32,), 0)}),
        "statistics": gguf_bytes({"general.type": "imatrix"}, {"w.in_sum2": ((32,), 0)}),
        "control vector": gguf_bytes({"general.architecture": "controlvector"}, {"direction.1": ((32,), 0)}),
        "draft": rewrite(drafting, tensors=dict.fromkeys(own_layers)).read_bytes(),
        "vocabulary": gguf_bytes({"general.architecture": "llama", "tokenizer.ggml.model": "gpt2"}, {}),
    }


KINDS = ["embedding", "reranker", "LoRA", "projector", "statistics", "control vector", "draft", "vocabulary"]


@pytest.mark.parametrize(
    ("described", "kind"),
    [
        ({"general.name": "Qwen3 Embedding 0.6B"}, "an embedding model"),
        ({"general.tags": ["mteb", "sentence-similarity"]}, "an embedding model"),
        ({"general.finetune": "Reranker"}, "a reranker or a classifier"),
        ({"general.name": "Embedded C Coder"}, ""),
        ({"general.name": "Untied Embedding", "general.tags": ["text-generation"]}, ""),
    ],
)
def test_a_file_with_no_pooling_key_is_known_by_its_name_or_its_tags(files, tmp_path, described, kind):
    (path := tmp_path / "m.gguf").write_bytes(files["model"])
    assert kind_of_file(rewrite(path, described)) == kind


def pulled(spec):
    *_, model = obtain(spec)
    return Path(model.path).read_bytes()


@pytest.mark.parametrize("kind", KINDS)
def test_another_kind_of_file_is_refused_by_every_command_before_any_work(files, kind, hub, home, tmp_path):
    (path := tmp_path / "m-Q8_0.gguf").write_bytes(files[kind])
    commands = ["ask", "hi", "--set", "max_tokens=1"], ["import"], ["bench"], ["tune"], ["profile"], ["versus"]
    for verb, *rest in (*commands, ["grade", "--set", "kv_type=q8_0"], ["chat"]):
        assert_clear_error(redkiln(verb, path, *rest), "not a chat model", kind)
    [fit] = json.loads(redkiln("fit", path, "--json").stdout)
    assert fit["verdict"] == "not_chat" and kind in fit["notes"][0]
    assert not (home / "logs").exists()


@pytest.mark.parametrize("kind", KINDS)
def test_another_kind_of_file_is_not_pulled_under_a_models_name(files, kind, hub):
    hub.repos["owner/m"] = {"m-Q8_0.gguf": files[kind]}
    for spec in ("owner/m", "owner/m:Q8_0"):
        assert_clear_error(redkiln("pull", spec), "not a chat model", kind)
    assert list_models() == ([], [])


def test_the_model_is_found_among_a_repos_other_files(files, hub):
    hub.repos["owner/m"] = {
        "m-lora-Q4_K_M.gguf": files["LoRA"],
        "m-MTP-Q8_0.gguf": files["draft"],
        "m-Q8_0.gguf": files["model"],
        "vision-F16.gguf": files["projector"],
        "ggml-vocab-m.gguf": files["vocabulary"],
    }
    assert redkiln("pull", "owner/m:Q2_K").stderr.endswith("one of: M-Q8_0.\n")
    assert_clear_error(redkiln("pull", "owner/m:F16"), "projector", "one of: M-Q8_0.")
    assert pulled("owner/m:Q8_0") == files["model"]
    quants = {one.files: one for one in browse("owner/m", Machine({})) if isinstance(one, Quant)}
    assert [(one.files, one.here) for one in quants.values() if one.is_default] == [(("m-Q8_0.gguf",), "owner/m:Q8_0")]
    hub.repos["owner/again"] = hub.repos.pop("owner/m")
    assert pulled("owner/m:Q8_0") == pulled("owner/again") == files["model"]


def test_a_repo_or_a_checkpoint_that_is_not_for_chat_is_refused(files, hub, tmp_path):
    config = {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"]}
    checkpoint = {"config.json": json.dumps(config).encode(), "model.safetensors": b"w", "tokenizer.json": b"{}"}
    hub.repos["owner/embedder"] = checkpoint | {"modules.json": b"[]"}
    hub.repos["owner/ranker"], hub.facts["owner/ranker"] = {"m.gguf": files["model"]}, {"pipeline_tag": "text-ranking"}
    assert_clear_error(redkiln("pull", "owner/ranker"), "not a chat model, but a reranker")
    assert_clear_error(redkiln("pull", "owner/embedder"), "not a chat model, but an embedding")
    assert hub.downloads == [("config.json", 0)]
    for name, data in hub.repos["owner/embedder"].items():
        (tmp_path / name).write_bytes(data)
    assert_clear_error(redkiln("import", tmp_path), "not a chat model, but an embedding")


@pytest.mark.parametrize("endings", [[f".part{n}of11" for n in range(1, 12)], ["-split-a", "-split-b"]])
def test_a_file_that_was_cut_into_pieces_is_pulled_whole(files, hub, home, tmp_path, endings):
    data = files["model"]
    step = len(data) // len(endings) + 1
    pieces = {f"m.Q8_0.gguf{ending}": data[step * at : step * (at + 1)] for at, ending in enumerate(endings)}
    hub.repos["owner/m"], hub.repos["owner/short"] = pieces, dict(list(pieces.items())[:-1])
    assert pulled("owner/m:Q8_0") == data
    assert sorted(path.name for path in (home / "models/owner/m/Q8_0").iterdir()) == ["m.Q8_0.gguf", "model.json"]
    assert json.loads(redkiln("fit", "owner/m", "--json").stdout)[0]["verdict"] == "cpu"
    assert_clear_error(redkiln("pull", "owner/short"), "10 of the 11 parts" if len(endings) > 2 else "cut short")
    for name, piece in pieces.items():
        (tmp_path / name).write_bytes(piece)
    for name in (*list(pieces)[:2], "m.Q8_0.gguf"):
        assert_clear_error(redkiln("ask", tmp_path / name, "hi"), "cut into pieces", "Join")


def test_a_model_that_is_there_both_whole_and_split_is_pulled_once(files, hub):
    hub.repos["owner/m"] = {f"m-Q8_0-0000{part}-of-00002.gguf": b"GGUF" for part in (1, 2)}
    hub.repos["owner/m"]["m-Q8_0.gguf"] = files["model"]
    assert pulled("owner/m") == files["model"] and hub.downloads == [("m-Q8_0.gguf", 0)]


def test_one_part_of_a_split_model_is_named_as_that(tmp_path):
    first = split(write_tiny(tmp_path, "llama"), 15)
    for path in (max(tmp_path.glob("split-*")), shutil.copy(first, tmp_path / "renamed.gguf")):
        assert_clear_error(redkiln("ask", path, "hi"), "part of a split model", "00001-of")


@pytest.mark.parametrize("tensor", ["v.blk.0.attn_q.weight", "unheard_of.weight"])
def test_a_blob_with_extra_tensors_is_explained_wherever_it_lies(tmp_path, tensor):
    path = rewrite(write_tiny(tmp_path, "llama"), tensors={tensor: np.ones(32)}).rename(tmp_path / "sha256-0123")
    assert_clear_error(redkiln("ask", path, "hi", "--set", "gpu=none"), "Ollama's own", "from the Hub")


def test_another_programs_adapter_does_not_stand_in_for_the_model(files, hub, home, tmp_path):
    (snapshot := tmp_path / "cache/models--owner--m/snapshots/1").mkdir(parents=True)
    (snapshot / "style-Q8_0.gguf").write_bytes(files["LoRA"])
    home.mkdir()
    (home / "config.toml").write_text(f"model_folders = ['{tmp_path / 'cache'}']")
    hub.repos["owner/m"] = {"m-Q8_0.gguf": files["model"]}
    assert not take_stock().count_by_origin() and pulled("owner/m:Q8_0") == files["model"]
