import shutil
from pathlib import Path

import pytest

from redkiln.app.library.hub.obtain import find_local, obtain
from redkiln.app.library.local.store import list_models
from redkiln.engine.api.events import Progress
from redkiln.engine.common.errors import RedkilnError

BIG = b"GGUF" + bytes(range(256)) * 12_000


def pull(spec):
    *_, model = obtain(spec)
    return model


@pytest.fixture
def repo(hub):
    names = ["m-Q4_K_M.gguf", "m-Q8_0.gguf", "m-UD-Q8_0.gguf", "mmproj-F16.gguf"]
    names += [f"big/m-F16-0000{part}-of-00002.gguf" for part in (2, 1)]
    hub.repos["owner/m-GGUF"] = {name: BIG + name.encode() for name in names}
    return hub.repos["owner/m-GGUF"]


def test_pull_takes_the_named_quant_with_progress(repo):
    *events, model = obtain("owner/m-GGUF:q8_0")
    assert (model.name, Path(model.path).read_bytes()) == ("owner/m-GGUF:Q8_0", repo["m-Q8_0.gguf"])
    done = [event.done for event in events if isinstance(event, Progress) and event.total == model.bytes]
    assert done == sorted(done) and (done[0], done[-1]) == (0, model.bytes)


def test_the_default_quant_and_split_files(repo):
    assert pull("owner/m-GGUF").name == "owner/m-GGUF:Q4_K_M"
    split = Path(pull("owner/m-GGUF:F16").path)
    assert split.name == "m-F16-00001-of-00002.gguf" and split.with_name("m-F16-00002-of-00002.gguf").exists()


def test_a_model_that_is_here_needs_no_network_and_has_short_names(repo, hub):
    model = pull("owner/m-GGUF:Q8_0")
    hub.repos.clear()
    assert pull("owner/m-GGUF:Q8_0") == pull("owner/m-GGUF") == find_local("M-gguf") == model


def test_an_ambiguous_or_unknown_name_lists_the_choices(repo):
    pull("owner/m-GGUF:Q8_0"), pull("owner/m-GGUF:Q4_K_M")
    for spec, words in [
        ("m-GGUF", "several models"),
        ("m-GUF:Q8_0", "Did you mean 'm-GGUF:Q8_0'"),
        ("hello", "'hello'.\nGive a name"),
        ("owner/m-GGUF:Q3_K", "F16, Q4_K_M, Q8_0, UD-Q8_0"),
        ("owner/other", "has no owner/other"),
        ("synthetic:huge", "qwen3-8b"),
    ]:
        with pytest.raises(RedkilnError, match=words):
            pull(spec)


@pytest.mark.parametrize("honours_range", [True, False])
def test_a_broken_download_goes_on(repo, hub, honours_range):
    hub.cut_after = 2**21 + 5
    with pytest.raises(RedkilnError, match="goes on from where"):
        pull("owner/m-GGUF:Q8_0")
    assert list_models() == ([], [])
    hub.cut_after, hub.honours_range = None, honours_range
    assert Path(pull("owner/m-GGUF:Q8_0").path).read_bytes() == repo["m-Q8_0.gguf"]
    assert hub.downloads[-1] == ("m-Q8_0.gguf", 2**21 if honours_range else 0)


def test_a_damaged_download_is_not_kept(repo, hub, home):
    hub.corrupt = True
    with pytest.raises(RedkilnError, match="SHA-256"):
        pull("owner/m-GGUF")
    assert not [path for path in home.rglob("*") if path.is_file()]


def test_a_full_disk_is_found_before_the_download(repo, hub, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=2**20)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(RedkilnError, match="1 MiB free"):
        pull("owner/m-GGUF")
    assert hub.downloads == []


def test_a_checkpoint_of_another_family_costs_no_download(hub):
    hub.repos["owner/bert"] = {"config.json": b'{"model_type": "bert"}', "model.safetensors": BIG}
    with pytest.raises(RedkilnError, match="'bert'"):
        pull("owner/bert")
    assert hub.downloads == [("config.json", 0)]


def test_a_record_from_a_newer_release_is_reported_and_left_alone(repo):
    record = Path(pull("owner/m-GGUF").path).with_name("model.json")
    record.write_text('{"format_version": 99}')
    models, [problem] = list_models()
    assert models == [] and "format version 99" in problem.cause
