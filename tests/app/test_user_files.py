"""Files as people save them give the clean result, or a message that names the cause."""

import codecs
import io
import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from redkiln.app.config.file import parse_config, read_config
from redkiln.app.config.knobs import changes_of, load_catalogue, parse_knobs
from redkiln.app.rates.record import saved_records
from redkiln.app.session import session
from redkiln.engine import open_backend
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.common.units import MIB
from redkiln.engine.common.user_files import read_stream
from redkiln.engine.gguf.header import part_paths
from support.commands import assert_clear_error
from support.gguf_bytes import gguf_bytes
from support.in_process import redkiln
from support.models import rewrite, write_tiny
from support.scripted_worker import start_scripted_worker

V1 = Path(__file__).parent / "stored" / "v1"
AWKWARD_FOLDER = "Mes fichiers #1 [窯] 100%"
SAVED = {
    "Notepad of old": lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
    "PowerShell": lambda text: codecs.BOM_UTF16_LE + text.replace("\n", "\r\n").encode("utf-16-le"),
    "CR alone": lambda text: text.replace("\n", "\r").encode(),
    "big-endian": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
}


@pytest.fixture
def home(home, monkeypatch):
    (moved := home / AWKWARD_FOLDER).mkdir(parents=True)
    monkeypatch.setenv("REDKILN_HOME", str(moved))
    return moved


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_config_knobs_and_records_read_the_same_however_saved_and_named(home, save):
    for name, place in {"config.toml": "", "knobs.toml": "knobs/Mine é.TOML", "rates.json": "rates/A é.JSON"}.items():
        (path := home / (place or name)).parent.mkdir(exist_ok=True)
        path.write_bytes(save((V1 / name).read_text("utf-8")))
    (home / "knobs" / "._Mine é.TOML").write_bytes(b"\0\5\x16\7")
    assert read_config() == parse_config((V1 / "config.toml").read_text("utf-8"))
    assert all(knob in load_catalogue() for knob in parse_knobs("", (V1 / "knobs.toml").read_text("utf-8")))
    [(path, _)], problems = saved_records()
    assert not problems and redkiln("rates", "export", path) == redkiln("rates", "export", V1 / "rates.json")


def test_a_piped_prompt_and_an_attachment_reach_the_model_as_clean_text(home, tiny_model, monkeypatch):
    monkeypatch.setattr(session.Session.__init__, "__defaults__", (start_scripted_worker, "alone"))
    (notes := home / "Notes é.TXT").write_bytes(SAVED["Notepad of old"]("cône\n6\n"))
    done = redkiln("ask", tiny_model, "--attach", notes, stdin=SAVED["PowerShell"]("窯 🔥\nhow hot?\n"))
    assert done.stdout == "Turn 1: File Notes é.TXT:\n```\ncône\n6\n```\n\n窯 🔥\nhow hot?\n"


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ("a\nb\ncafé".encode("cp1252"), "not valid UTF-8 or UTF-16 text, at line 3"),
        ("a\n上".encode("utf-16")[:-1], "not valid UTF-8 or UTF-16 text, at line 2"),
        ("a = 1".encode("utf-16-le"), "UTF-16 with no BOM"),
        ("a = 1".encode("utf-32"), "UTF-32"),
    ],
)
def test_any_other_encoding_is_named_wherever_text_comes_in(home, tiny_model, data, words):
    (path := home / "file").write_bytes(data)
    assert_clear_error(redkiln("ask", tiny_model, stdin=data), "The piped input", words)
    for command in (["tune", tiny_model, "--knobs-file"], ["rates", "export"]):
        assert_clear_error(redkiln(*command, path), str(path), words)
    attached = redkiln("ask", tiny_model, "--attach", path)  # it also lists the code pages
    assert attached.returncode == 1 and str(path) in attached.stderr and words in attached.stderr
    path.rename(home / "config.toml")
    assert_clear_error(redkiln("models"), "config.toml", words)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (r'models_dir = "C:\Users\me"', "single quotes"),
        (r'models_dir = "D:\temp\new"', "single quotes"),
        ("theme = \u201cnord\u201d", "straight quotes"),
        ("top_k\u00a0= 3", "invisible space"),
        ("graph = True", "lower case"),
        ("temperature = 0,6", "decimal point"),
        ("vram_budget = 12GiB", "in quotes"),
        ("Temperature = 0.6", "Did you mean 'temperature'"),
        ('[Models."m"]\ncontext = 4096', "Did you mean 'models'"),
        ("[models.Qwen3.5-9B]\ncontext = 4096", '[models."Qwen3.5-9B"]'),
        ("stop = " + "[" * 5000, "nested too deeply"),
        ("a" + ".a" * 99_999 + " = 1", "far too long"),
        ("context = 0x" + "f" * 9999, "far too long"),
    ],
    ids=lambda text: text[:20],
)
def test_a_usual_slip_in_the_config_file_is_named(home, text, words):
    (home / "config.toml").write_text(text, "utf-8")
    assert_clear_error(redkiln("models"), "config.toml", words)


def test_values_and_model_names_may_have_any_letter_case():
    config = parse_config('theme = "Nord"\nmodels_dir = "Auto"\n[models.A]\ntop_k = 1\n[models.a]\nseed = 2')
    assert (config.preferences.theme, config.preferences.models_dir) == ("nord", None)
    assert config.per_model == {"a": {"top_k": 1, "seed": 2}}
    [knob] = parse_knobs(
        "", '[[knob]]\nid = "t"\nsettings.threads = ["Cores"]\napplies.gfx = ["GFX11"]\nmoves = "Long"'
    )
    assert (changes_of(knob), knob.applies.gfx) == ([{"threads": "cores"}], ("gfx11",))
    assert part_paths(Path("M-00001-OF-00002.GGUF"))[1] == Path("M-00002-OF-00002.GGUF")


def test_a_records_key_in_another_case_is_not_passed_over(home):
    (path := home / "r.json").write_text((V1 / "rates.json").read_text("utf-8").replace('"stall"', '"Stall"'))
    assert_clear_error(redkiln("rates", "export", path), "'Stall'", "Write it as 'stall'")


def test_a_config_file_under_another_name_is_not_passed_over(home):
    (home / "Config.TOML.txt").write_text("top_k = 1")
    assert_clear_error(redkiln("models"), "Config.TOML.txt", "Rename it to config.toml")


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, every name is Unicode")
def test_a_file_name_in_another_encoding_does_not_stop_the_list(home, tiny_model):
    (home / "config.toml").write_text('model_folders = ["."]')
    for name in (os.fsdecode(b"caf\xe9.gguf"), "Thé 窯.GGUF"):
        shutil.copy(tiny_model, home / name)
    done = redkiln("models", "--json")
    assert [model["name"] for model in json.loads(done.stdout)] == ["Thé 窯"]
    assert r"caf\udce9.gguf' is not UTF-8" in done.stderr


def test_past_its_limit_a_file_is_refused(home, tiny_model):
    (path := home / "large").touch()
    commands = {1: ["tune", tiny_model, "--knobs-file"], 4: ["rates", "export"], 16: ["ask", tiny_model, "--attach"]}
    for limit, command in commands.items():
        os.truncate(path, limit * MIB + 1)
        assert_clear_error(redkiln(*command, path), "too large", f"{limit} MiB")
    assert_clear_error(redkiln("ask", tiny_model, stdin=path.read_bytes()), "piped input is too large", "16 MiB")
    path.rename(home / "config.toml")
    assert_clear_error(redkiln("models"), "too large", "1 MiB")


def test_a_pipe_is_read_up_to_the_limit_and_little_further():
    assert len(read_stream(io.BytesIO(b"y" * MIB), "", MIB)) == MIB
    with pytest.raises(RedkilnError, match="too large"):
        read_stream(endless := io.BytesIO(b"y" * 4 * MIB), "", MIB)
    assert endless.tell() < 2 * MIB


def test_a_cut_empty_or_lying_model_is_refused_before_any_engine_starts(home, tmp_path):
    whole = write_tiny(tmp_path, "llama")
    (home / "config.toml").write_text('model_folders = ["."]')
    shutil.move(rewrite(whole, {"llama.block_count": 2**31}), home / "layers.gguf")
    (home / "cut.gguf").write_bytes(whole.read_bytes()[:-9])
    (home / "empty.gguf").touch()
    (home / "pointer.gguf").write_text("version https://git-lfs.github.com/spec/v1\n")
    (home / "shape.gguf").write_bytes(gguf_bytes({}, {"w": ((100,), 8)}))
    causes = {"layers": "block_count", "cut": "cut short", "empty": "is empty", "pointer": "LFS", "shape": "rows of"}
    listed = redkiln("models").stderr.splitlines()
    for name, words in causes.items():
        assert any(f"{name}.gguf" in line and words in line for line in listed), name
        for engine in ("llamacpp", "triton"):
            assert_clear_error(redkiln("ask", home / f"{name}.gguf", "hi", "--set", f"engine={engine}"), words)
        assert_clear_error(redkiln("import", home / f"{name}.gguf"), words)
    assert not (home / "logs").exists()


def test_a_vocabulary_that_does_not_match_the_embedding_is_refused(tmp_path):
    path = rewrite(write_tiny(tmp_path, "llama"), {"tokenizer.ggml.tokens": ["a", "b"]})
    with pytest.raises(RedkilnError, match="2 tokens for an embedding of"):
        open_backend(path, {"engine": "triton", "gpu": "none"})


def test_a_failed_assertion_in_llama_cpp_ends_the_worker(tmp_path):
    path = write_tiny(tmp_path, "llama", architecture="mistral3")  # whose keys are left to llama.cpp
    path = rewrite(path, {"mistral3.attention.layer_norm_rms_epsilon": -1.0})
    assert_clear_error(redkiln("ask", path, "hi", "--json", "--set", "gpu=none", "--set", "threads=2"), "ended")
