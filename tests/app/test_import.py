import shutil
import subprocess
import sys
import threading
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch

from redkiln.app.library.hub.obtain import find_local, obtain
from redkiln.app.library.local.importing import import_model
from redkiln.app.library.local.store import list_models
from redkiln.engine import open_backend
from redkiln.engine.common.errors import RedkilnError, Stopped
from redkiln.engine.gguf.header import read_header
from support.checkpoints import awq, reference_logits, write_checkpoint
from support.commands import assert_clear_error, redkiln, redkiln_json

pytestmark = pytest.mark.slow

TOKENS = list(range(100, 120))


def imported(path, **options):
    *_, model = import_model(str(path), **options)
    return model


def library_files(home):
    return sorted(path.name for path in (home / "models").rglob("*") if path.is_file() and path.name != ".lock")


def formats(model_path, *names):
    tensors = read_header(Path(model_path)).tensors
    return [tensors[f"{name}.weight"].format for name in names]


def test_a_checkpoint_is_imported_and_its_folder_is_left_alone(tmp_path, home):
    checkpoint = write_checkpoint(tmp_path / "My Qwen", "qwen3")
    before = checkpoint.files(), checkpoint.folder.stat().st_mtime_ns
    model = redkiln_json("import", checkpoint.folder, "--quant", "f16")
    assert (checkpoint.files(), checkpoint.folder.stat().st_mtime_ns) == before
    assert (model["name"], find_local("my-qwen").path) == ("My-Qwen:F16", model["path"])
    assert library_files(home) == ["My-Qwen-F16.gguf", "model.json"]
    assert formats(model["path"], "blk.0.attn_q") == ["F16"]
    with open_backend(model["path"], {"engine": "llamacpp", "threads": 1}) as backend:
        np.testing.assert_allclose(backend.score(TOKENS), reference_logits(checkpoint, TOKENS), atol=0.05)


def test_an_awq_checkpoint_skips_the_quantiser_and_takes_no_other_quant(tmp_path):
    folder = write_checkpoint(tmp_path / "models--owner--m-AWQ/snapshots/abc", "qwen2", torch.float16, **awq()).folder
    assert_clear_error(redkiln("import", folder, "--quant", "Q4_K_M"), "quantised already", "Q4_K_M")
    model = imported(folder)
    assert model.name == "m-AWQ:Q4_1"
    assert formats(model.path, "blk.0.attn_q", "token_embd", "output") == ["Q4_1", "F16", "F16"]


@pytest.mark.parametrize(("changes", "quant"), [({}, "Q8_0"), (awq(), "Q4_1")])
def test_pull_converts_a_repo_and_keeps_only_the_result(tmp_path, hub, home, changes, quant):
    hub.repos["owner/m"] = write_checkpoint(tmp_path / "m", "qwen3", shards=2, **changes).files()
    *_, model = obtain("owner/m")
    assert (model.name, formats(model.path, "blk.1.ffn_down")) == (f"owner/m:{quant}", [quant])
    assert library_files(home) == [f"m-{quant}.gguf", "model.json"]


@pytest.mark.parametrize(
    ("spec", "changes", "extra_file", "words"),
    [
        ("owner/m", awq(quant_method="gptq"), "README.md", "with gptq"),
        ("owner/m", awq(version="gemv"), "README.md", "gemv"),
        ("owner/m", {}, "quantize_config.json", "quantize_config.json"),
        ("owner/m:Q8_0", awq(), "README.md", "quantised already"),
        ("owner/m:Q9", {}, "README.md", "Q4_K_M"),
    ],
)
def test_pull_refuses_before_it_downloads_weights(tmp_path, hub, home, spec, changes, extra_file, words):
    hub.repos["owner/m"] = write_checkpoint(tmp_path / "m", "qwen2", **changes).files() | {extra_file: b"{}"}
    with pytest.raises(RedkilnError, match=words):
        list(obtain(spec))
    assert (hub.downloads, library_files(home)) == ([("config.json", 0)], [])


def test_a_gguf_is_copied_and_named_once(tiny_model, tmp_path):
    source = Path(shutil.copy(tiny_model, tmp_path / "Small.ud-q8_k_xl.gguf"))
    model = imported(source)
    assert [model.name, imported(tiny_model).name] == ["Small:UD-Q8_K_XL", "tiny:Q8_0"]
    with pytest.raises(RedkilnError, match="already has TINY:Q8_0"):
        imported(tiny_model, name="TINY")
    source.write_bytes(b"")
    assert Path(find_local("small").path).read_bytes() == tiny_model.read_bytes()


def test_a_split_gguf_comes_with_all_its_parts(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "big.gguf", "llama", split_max_tensors=1)
    writer.add_tokenizer_model("llama")
    for name in "ab":
        writer.add_tensor(name, np.zeros((2, 32), np.float16))
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    model = imported(tmp_path / "big-00001-of-00002.gguf", name="other")
    [second] = read_header(Path(model.path)).further_parts()
    assert (model.name, list(second.tensors)) == ("other:F16", ["b"])
    with pytest.raises(RedkilnError, match="one part of a split model"):
        imported(tmp_path / "big-00002-of-00002.gguf")


def test_bad_input_is_explained(tiny_model, tmp_path, home):
    folder = write_checkpoint(tmp_path / "m", "qwen2").folder
    (tmp_path / "cut.gguf").write_bytes(tiny_model.read_bytes()[:-1])
    (tmp_path / "bare.gguf").write_bytes(b"GGUF\3" + bytes(27))
    for name, without in (("pickled", "*.safetensors"), ("mute", "tokenizer.json"), ("garbled", "config.json")):
        shutil.copytree(folder, tmp_path / name, ignore=shutil.ignore_patterns(without))
    (tmp_path / "garbled/config.json").write_text("{")
    for path, options, words in [
        (tmp_path / "absent", {}, "no file or folder"),
        (tmp_path, {}, "name the file: .*bare.gguf"),
        (folder / "model.safetensors", {}, "Give its folder"),
        (tmp_path / "pickled", {}, "no model..safetensors"),
        (tmp_path / "mute", {}, "no tokenizer.json"),
        (tmp_path / "garbled", {}, "config.json is not valid JSON"),
        (folder, {"quant": "Q9"}, "Q4_K_M"),
        (folder, {"name": "../up"}, "cannot be a model's name"),
        (tmp_path / "cut.gguf", {}, "cut short"),
        (tmp_path / "bare.gguf", {}, "not a chat model"),
        (tiny_model, {"quant": "Q4_0"}, "this one is Q8_0"),
    ]:
        with pytest.raises(RedkilnError, match=words):
            imported(path, **options)
    assert library_files(home) == []
    with pytest.raises(RedkilnError, match="redkiln import"):
        find_local(str(folder))


def test_a_full_disk_is_found_before_anything_is_written(tiny_model, tmp_path, monkeypatch):
    checkpoint = write_checkpoint(tmp_path / "m", "qwen2")
    usage = shutil.disk_usage(".")._replace(free=sum(map(len, checkpoint.files().values())))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    for source in (checkpoint.folder, tiny_model):
        with pytest.raises(RedkilnError, match="Free some space"):
            next(import_model(str(source)))


def test_a_failed_or_stopped_import_leaves_nothing(tiny_model, tmp_path, home):
    checkpoint = write_checkpoint(tmp_path / "m", "qwen3", **awq())
    checkpoint.stored["model.layers.1.mlp.down_proj.scales"] *= torch.nan
    checkpoint.save()
    with pytest.raises(RedkilnError, match="not a number"):
        imported(checkpoint.folder)
    (stop := threading.Event()).set()
    with pytest.raises(Stopped):
        imported(tiny_model, stop=stop)
    assert library_files(home) == []


def test_a_killed_import_is_no_model_and_the_next_one_clears_it_away(tiny_model, home):
    script = "import sys; from redkiln.app.library.local.importing import import_model as run; job = run(sys.argv[1])"
    script += "; next(job); print('copying', flush=True); input()"
    command = [sys.executable, "-P", "-c", script, tiny_model]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as halfway:
        assert halfway.stdout.readline()
        with pytest.raises(RedkilnError, match="Another import"):
            imported(tiny_model)
        halfway.kill()
    assert list_models() == ([], []) and library_files(home)
    imported(tiny_model, name="next")
    assert library_files(home) == ["model.json", "next-Q8_0.gguf"]
