"""Other programs' models, drives that come and go, and what removing may delete."""

import json
import os
import shutil
from pathlib import Path

import pytest

from redkiln.app.library.hub.obtain import find_local, obtain, require_local
from redkiln.app.library.local.inventory import take_stock
from redkiln.app.library.local.removing import plan_removal
from redkiln.app.library.local.store import list_models
from redkiln.engine.common.errors import RedkilnError
from support.commands import assert_clear_error, redkiln, redkiln_json
from support.hub_models import hollow, write_sparse

DATA = b"GGUF and so on" * 10_000


@pytest.fixture
def user(tmp_path, monkeypatch):
    """The user's home folder, where other programs keep their models."""
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path / "user"))
    for name in ("REDKILN_OTHER_APPS", "HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "user/.ollama/models"))
    return tmp_path / "user"


def put(path, data=DATA):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def configure(home, **keys):
    put(home / "config.toml", "".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items()).encode())


def ollama(user, name, file):
    root, digest = user / ".ollama/models", name.encode().hex().ljust(64, "0")
    layers = [
        {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"}
        for kind in ("template", "model")
    ]
    put(root / "manifests/registry.ollama.ai/library" / name.replace(":", "/"), json.dumps({"layers": layers}).encode())
    return write_sparse(root / f"blobs/sha256-{digest}", file)


def pull(hub, quant="Q8_0"):
    hub.repos["owner/m"] = {f"m-{quant}.gguf": DATA}
    *_, model = obtain(f"owner/m:{quant}")
    return model


def listed():
    return {entry.title: entry.model.origin if entry.is_available else "unavailable" for entry in take_stock().entries}


def test_other_programs_models_are_found_and_used_in_place_with_no_network(user, home, tmp_path):
    moved = put(tmp_path / "moved/pub/b-GGUF/b-Q8_0-00001-of-00002.gguf")
    put(moved.with_name("b-Q8_0-00002-of-00002.gguf"))
    put(user / ".lmstudio/settings.json", json.dumps({"downloadsFolder": str(tmp_path / "moved")}).encode())
    studio = put(user / ".lmstudio/models/pub/a-GGUF/a-Q4_K_M.gguf")
    cache = user / ".cache/huggingface/hub/models--owner--c-GGUF"
    for commit in ("1", "2"):
        (cache / "snapshots" / commit).mkdir(parents=True)
        (cache / "snapshots" / commit / "c-Q6_K.gguf").symlink_to(put(cache / "blobs/abc"))
    blob = ollama(user, "qwen3:8b", hollow("tiny-qwen3")[0])
    put(user / ".ollama/models/manifests/registry.ollama.ai/library/cloud/latest", b'{"layers": []}')
    own = put(tmp_path / "mine/deep/[bold]d.GGUF")
    (tmp_path / "mine/deep/loop").symlink_to(tmp_path / "mine")
    configure(home, model_folders=[str(tmp_path / "mine")])
    assert listed() == {
        "a-Q4_K_M": "LM Studio",
        "b-Q8_0": "LM Studio",
        "c-Q6_K": "Hub cache",
        "qwen3:8b": "Ollama",
        "[bold]d": "Folder",
    }
    for spec, path in [("pub/a-GGUF:Q4_K_M", studio), ("b-q8_0", moved), ("ollama:qwen3:8b", blob), ("[bold]d", own)]:
        assert [model.path for model in obtain(spec)] == [str(path)]
    assert find_local("owner/c-GGUF").name == "c-Q6_K" and find_local(str(blob)).name == "ollama:qwen3:8b"
    assert find_local("b-q8_0").bytes == 2 * len(DATA) and not (home / "models").exists()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"metadata": {"general.architecture": "gptoss"}}, "Ollama's own layout.*'gptoss'"),
        ({"extra_tensors": [("v.blk.0.attn_q.weight", 0)]}, "Ollama's own layout.*bundles vision"),
        ({"metadata": {"qwen35.rope.dimension_sections": [11, 11, 10]}}, "three RoPE sections"),
        ({"metadata": {"general.architecture": "nomic-bert"}}, "not a chat model, but an embedding model"),
    ],
)
def test_an_ollama_file_that_llamacpp_cannot_load_says_so(user, changes, words):
    ollama(user, "odd:latest", hollow("tiny-qwen35", **changes)[0])
    with pytest.raises(RedkilnError, match=words):
        find_local("ollama:odd")


@pytest.mark.parametrize("leaves", ["nothing", "an empty mount point"])
def test_models_on_a_drive_that_is_away_are_unavailable_and_come_back(hub, home, tmp_path, leaves):
    drive = tmp_path / "drive"
    loose = put(drive / "gguf/loose.gguf")
    configure(home, models_dir=str(drive / "ours"), model_folders=[str(drive / "gguf")])
    model, before = pull(hub), listed()
    drive.rename(tmp_path / "away")
    if leaves != "nothing":
        drive.mkdir()
    assert listed() == {"m:Q8_0": "unavailable", "loose": "unavailable"}
    for spec in ("m", model.name, model.path, "loose", str(loose), "owner/m:Q4_0"):
        with pytest.raises(RedkilnError, match="is unavailable"):
            list(obtain(spec))
    assert not any(drive.glob("*")) and len(hub.downloads) == 1
    shutil.rmtree(drive, ignore_errors=True)
    (tmp_path / "away").rename(drive)
    assert listed() == before == {"m:Q8_0": "redkiln", "loose": "Folder"} and find_local("m") == model


def test_a_linked_library_and_a_drive_inside_a_folder_are_away_too(hub, home, tmp_path, monkeypatch):
    inner = put(tmp_path / "media/usb/inner.gguf")
    put(tmp_path / "media/stays.gguf")
    configure(home, model_folders=[str(tmp_path / "media")])
    (tmp_path / "drive").mkdir()
    (home / "models").symlink_to(tmp_path / "drive")
    with monkeypatch.context() as patch:
        patch.setattr(os.path, "ismount", lambda path, real=os.path.ismount: Path(path) == inner.parent or real(path))
        pull(hub), listed()
    (tmp_path / "drive").rename(tmp_path / "away"), inner.unlink()
    assert listed() == {"stays": "Folder", "m:Q8_0": "unavailable", "inner": "unavailable"}
    plan_removal("inner").run()
    assert "inner" not in listed()


def test_a_deleted_model_is_not_unavailable(hub, home, tmp_path):
    gone, _ = put(tmp_path / "gguf/gone.gguf"), put(tmp_path / "gguf/stays.gguf")
    configure(home, model_folders=[str(tmp_path / "gguf")])
    model, _ = pull(hub), listed()
    gone.unlink(), shutil.rmtree(home / "models")
    assert listed() == {"stays": "Folder"}
    with pytest.raises(RedkilnError, match="it was deleted"):
        require_local(model.name)


def test_changing_models_dir_loses_no_model(hub, home, tmp_path):
    models = [pull(hub, "Q4_0")]
    for folder, quant in (("first", "Q5_0"), ("second", "Q8_0")):
        configure(home, models_dir=str(tmp_path / folder))
        models.append(pull(hub, quant))
        assert Path(models[-1].path).is_relative_to(tmp_path / folder)
    assert list_models() == (models, []) and len(listed()) == 3


def test_removing_deletes_only_what_we_downloaded(hub, user, home):
    theirs = put(user / ".lmstudio/models/pub/a-GGUF/a-Q4_K_M.gguf")
    folder = Path(pull(hub).path).parent
    notes, outside = put(folder / "notes.txt"), put(home / "models/outside.gguf")
    record = json.loads((folder / "model.json").read_text())
    (folder / "model.json").write_text(json.dumps(record | {"files": [*record["files"], "../../../outside.gguf"]}))
    for spec in ("a-Q4_K_M", str(theirs), "pub/a-GGUF", str(outside), str(notes)):
        with pytest.raises(RedkilnError, match="did not download"):
            plan_removal(spec)
    plan_removal("m").run()
    assert list(folder.iterdir()) == [notes] and theirs.exists() and outside.exists()


def test_a_file_that_was_in_the_models_folder_before_is_neither_overwritten_nor_deleted(hub, home):
    theirs = put(home / "models/owner/m/Q8_0/m-Q8_0.gguf", b"GGUF of their own")
    with pytest.raises(RedkilnError, match="did not download it"):
        pull(hub)
    assert theirs.read_bytes() == b"GGUF of their own"
    put(theirs)
    assert pull(hub).path == str(theirs) and hub.downloads == []
    plan_removal("owner/m").run()
    assert list(theirs.parent.iterdir()) == [theirs]


def test_an_index_from_a_newer_release_is_reported_and_left_alone(hub, home):
    index = put(home / "known_models.json", b'{"format_version": 99}')
    model = pull(hub)
    models, [problem] = list_models()
    assert models == [model] and "version 99" in problem.cause and index.read_bytes() == b'{"format_version": 99}'


def test_the_commands_list_and_remove(hub, user, home):
    ollama(user, "gpt-oss:20b", hollow("tiny-llama", metadata={"general.architecture": "gptoss"})[0])
    model = pull(hub)
    ours, theirs = redkiln_json("models")
    assert {key: ours[key] for key in ("name", "path", "bytes", "available")} == {
        "name": model.name, "path": model.path, "bytes": len(DATA), "available": True
    }  # fmt: skip
    assert theirs["origin"] == "Ollama" and "llama.cpp cannot load" in theirs["problem"]
    assert_clear_error(redkiln("remove", "m"), "deletes redkiln's copy", "--yes")
    assert redkiln_json("remove", "m", "--yes") == {"name": model.name, "freed_bytes": len(DATA)}
    assert not any((home / "models").iterdir())


def test_ollamas_newer_store_wins_and_gives_the_weights_made_for_llamacpp(user):
    root = user / ".ollama/models"
    old, converted = (ollama(user, name, hollow("tiny-qwen3")[0]) for name in ("qwen3:8b", "llamacpp:ab12"))
    legacy = root / "manifests/registry.ollama.ai/library"
    put(root / "blobs/sha256-child", (legacy / "llamacpp/ab12").read_bytes())
    entries = [
        {"runner": "mlx", "digest": "sha256:absent"},
        {"runner": "ggml", **json.loads((legacy / "qwen3/8b").read_text())},
        {"runner": "llamacpp", "digest": "sha256:child"},
    ]
    put(root / "manifests-v2/ollama.com/library/qwen3/8b", json.dumps({"layers": None, "manifests": entries}).encode())
    put(root / "manifests-v2/ollama.com/me/plain/latest", (legacy / "qwen3/8b").read_bytes())
    found = {entry.model.name: entry.model.path for entry in take_stock().entries}
    assert found == {"ollama:qwen3:8b": str(converted), "ollama:me/plain:latest": str(old)}


def test_variables_in_the_hub_caches_place_are_expanded_as_its_client_does(user, monkeypatch):
    monkeypatch.setenv("HF_HOME", "$HOME/hf")
    put(user / "hf/hub/models--owner--c-GGUF/snapshots/abc/c-Q6_K.gguf")
    assert listed() == {"c-Q6_K": "Hub cache"}
