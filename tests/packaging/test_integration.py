"""The desktop entry, and completion."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from redkiln.app.cli import main
from redkiln.app.cli.completing import answer
from redkiln.app.library.local.store import ModelRecord, model_folder
from redkiln.app.setup.desktop import entry_text
from redkiln.engine.common.storage import write_record

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="for Linux's desktops and shells")


@on_linux
def test_the_desktop_entry_comes_and_goes(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "share"))
    monkeypatch.setenv("REDKILN_HOME", '/my "data" $5 100% a\\b\nName=é')
    entry = Path(json.loads(CliRunner().invoke(main, ["desktop", "--json"]).stdout)["path"])
    keys = dict(line.split("=", 1) for line in entry.read_text("utf-8").splitlines()[1:])
    assert entry == tmp_path / "share/applications/redkiln.desktop" and keys["Name"] == "redkiln"
    assert keys["Exec"].startswith(r'env "REDKILN_HOME=/my \\"data\\" \\$5 100%% a\\\\b\nName=é" ')
    assert keys["TryExec"] == sys.executable and Path(keys["Icon"]).read_text().startswith("<svg")
    if shutil.which("desktop-file-validate"):
        monkeypatch.setenv("REDKILN_HOME", '/my "data" $5 100% a\\b é')
        CliRunner().invoke(main, ["desktop"])
        checked = subprocess.run(["desktop-file-validate", entry], capture_output=True)
        assert (checked.returncode, checked.stdout) == (0, b"")
    assert CliRunner().invoke(main, ["desktop", "--remove"]).stdout.startswith("Removed")
    assert not [path for path in (tmp_path / "share").rglob("*") if path.is_file()]
    assert CliRunner().invoke(main, ["desktop", "--remove"]).stdout == "There was no entry.\n"


def test_the_entry_for_packagers_is_the_same():
    shipped = Path(__file__).parents[2] / "packaging/redkiln.desktop"
    assert shipped.read_text("utf-8") == entry_text(["redkiln"], "redkiln", "redkiln")


@pytest.fixture
def library(home):
    for name in (
        "ann/Twin:Q8_0",
        "bo/Twin:Q8_0",
        "ann/Smol:Q4_0",
        "ann/Smol:Q8_0",
        "my $(model):F16",
        "evil\n\x1b:F16",
    ):
        folder = model_folder(f"owner/{name.encode().hex()}", "Q")
        write_record(folder / "model.json", ModelRecord(name=name, files=()))


def offered(line, replacing=None):
    kind, *rows = answer(main, f"redkiln {line}", replacing).split("\n")
    return [row.partition("\t")[0] for row in rows] + (["FILES"] if kind == "files" else [])


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("do", ["doctor"]),
        ("kernels c", ["check", "compile"]),
        ("setup --up", ["--update"]),
        ("setup --only ", ["vulkan", "rocm", "hip"]),
        ("ask smol", ["Smol:Q4_0", "Smol:Q8_0"]),
        ("tune --yes bo", ["bo/Twin:Q8_0"]),
        ("ask Twin", ["FILES"]),
        ("ask evil", []),
        ("ask ./mod", ["FILES"]),
        ("ask 'my $", ["my $(model):F16"]),
        ("kernels check synthetic:qwen3-8", ["synthetic:qwen3-8b"]),
        ("ask Smol ", []),
        ("pull huggingfacetb/", ["HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0"]),
        ("--set kv", ["kv_type="]),
        ("ask Smol --set engine=", ["engine=llamacpp", "engine=triton", "engine=auto"]),
        ("ask Smol --set=graph=o", ["--set=graph=on", "--set=graph=off"]),
        ("ask Smol --set preset=rx79", ["preset=rx7900xtx"]),
        ("ask Smol --set til", ["tiles."]),
        ("ask Smol --set env.RADV_PERF", ["env.RADV_PERFTEST="]),
        ("rates export ", ["FILES"]),
        ('nonsense ; --set "thr', ["threads="]),
    ],
)
def test_what_tab_offers(library, line, words):
    assert offered(line) == words


def test_completion_writes_nothing_and_survives_a_damaged_config(home):
    assert offered("ask ") == ["synthetic:"] and offered("tune x --knob ") and not home.exists()
    home.mkdir()
    (home / "config.toml").write_text("[")
    assert offered("ask ") == [] and offered("ask --set thr") == ["threads="]


@on_linux
def test_bash_gets_the_part_after_a_colon_or_an_equals_sign_quoted(library):
    script = """
        source <(redkiln completion bash)
        compopt() { :; }
        tab() {
            COMP_LINE=$1 COMP_POINT=${#1} COMP_WORDS=(redkiln "$2") COMP_CWORD=1
            _redkiln redkiln "$2" && echo "${COMPREPLY[@]}"
        }
        tab 'redkiln ask Smol:Q' Q
        tab 'redkiln ask m --set engine=t' t
        tab 'redkiln ask my' my
    """
    variables = os.environ | {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.defpath])}
    done = subprocess.run(["bash", "-c", script], env=variables, capture_output=True, text=True)
    assert done.stdout.splitlines() == ["Q4_0 Q8_0", "triton", r"my\ \$\(model\):F16"], done.stderr
