"""Nothing that a user has is lost to a save: not by a name that they give, and not to another process."""

import errno
import os
import shutil
import stat
import subprocess
import sys
import threading
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from msgspec.structs import replace

from redkiln.app.library.hub import downloads
from redkiln.app.profiles.store import Profile, ProfileStore
from redkiln.app.rates import sweep
from redkiln.app.rates.export import exported, save_all
from redkiln.app.rates.record import read_rates, saved_records
from redkiln.engine.common.storage import replacing
from support.commands import COMMAND, assert_clear_error
from support.faulty_worker import faulty_starter
from support.in_process import redkiln
from support.records import XTX_RECORD, saved

pytestmark = pytest.mark.slow

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="links, modes and pipes differ")
MARKDOWN = exported([XTX_RECORD], "markdown")


@pytest.fixture
def record(tmp_path):
    return saved(XTX_RECORD, tmp_path)


@pytest.fixture
def notes(tmp_path):
    (tmp_path / "README.md").write_text("my notes")
    return tmp_path / "README.md"


@pytest.fixture
def bench(tiny, undisturbed, monkeypatch):
    monkeypatch.setattr(sweep.Sweep.__init__, "__defaults__", (faulty_starter(),))
    return lambda *options: redkiln("bench", tiny.path, "--tiers", "1K", "--set", "threads=1", *options)


def test_a_file_is_replaced_only_with_force_and_that_is_known_before_the_work(home, record, notes, bench):
    for done in (redkiln("rates", "export", record, "-o", notes), bench("-o", notes)):
        assert notes.read_text() == "my notes"
        assert_clear_error(done, "exists already", "--force")
    assert_clear_error(redkiln("rates", "reproduce", record, "--yes", "-o", notes), "exists already")
    assert not (home / "logs").exists()
    assert redkiln("rates", "export", record, "-o", notes, "--force").returncode == 0
    assert notes.read_text() == MARKDOWN


@pytest.mark.parametrize("force", [[], ["--force"]])
def test_a_model_or_the_commands_own_input_is_never_replaced(tiny_model, record, tmp_path, force):
    model = Path(shutil.copy(tiny_model, tmp_path / "my.gguf"))
    done = redkiln("bench", model, "--tiers", "1K", "-o", model, *force)
    assert model.read_bytes() == tiny_model.read_bytes()
    assert_clear_error(done, "it is a model")
    assert_clear_error(redkiln("rates", "export", record, "-o", record, *force), "what this command reads")
    assert_clear_error(redkiln("rates", "export", record, "-o", tmp_path, *force), "it is a folder")
    assert_clear_error(redkiln("rates", "export", record, "-o", tmp_path / "no" / "x", *force), "no folder")


def test_a_neighbour_and_a_long_name_come_to_no_harm(record, tmp_path):
    (tmp_path / "row.md.new").write_text("my draft")
    for name in ("row.md", "窯" * 84 + ".md") if sys.platform == "linux" else ("row.md",):
        for force in ([], ["--force"]):
            assert redkiln("rates", "export", record, "-o", tmp_path / name, *force).returncode == 0
            assert (tmp_path / "row.md.new").read_text() == "my draft"
    assert len(list(tmp_path.glob("*.new"))) == 1


@posix_only
def test_links_and_permissions_stay(record, notes, tmp_path):
    (link := tmp_path / "link.md").symlink_to(tmp_path / "new.md")
    assert redkiln("rates", "export", record, "-o", link).returncode == 0
    assert link.is_symlink() and (tmp_path / "new.md").read_text() == MARKDOWN
    link.unlink(), link.symlink_to(notes), notes.chmod(0o640)
    redkiln("rates", "export", record, "-o", link, "--force")
    assert link.is_symlink() and notes.read_text() == MARKDOWN and stat.S_IMODE(notes.stat().st_mode) == 0o640
    (twin := tmp_path / "twin.md").hardlink_to(notes)
    for format_name in ("csv", "json", "csv"):  # shorter, longer and shorter than what is there
        redkiln("rates", "export", record, "-o", twin, "--force", "--format", format_name)
        assert notes.read_text() == exported([XTX_RECORD], format_name)
    notes.chmod(0o444)
    assert_clear_error(redkiln("rates", "export", record, "-o", notes, "--force"), "read-only")


@posix_only
def test_a_pipe_and_the_standard_output_are_written_to(record, notes, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        assert redkiln("rates", "export", record, "-o", pipe).returncode == 0
        assert pipe.is_fifo() and reader.read() == MARKDOWN.encode()
    (link := tmp_path / "stdout").symlink_to("/dev/stdout")
    with notes.open("a") as log:
        subprocess.run([*COMMAND, "rates", "export", record, "--format", "svg", "-o", link], stdout=log, check=True)
    assert notes.read_text() == "my notes" + exported([XTX_RECORD], "svg")


def test_a_file_that_appears_during_the_work_stays_and_so_does_the_result(bench, tmp_path, monkeypatch):
    def start_and_write(*arguments):
        (tmp_path / "row.json").write_text("mine")
        return faulty_starter()(*arguments)

    monkeypatch.setattr(sweep.Sweep.__init__, "__defaults__", (start_and_write,))
    done = bench("-o", tmp_path / "row.json")
    assert (tmp_path / "row.json").read_text() == "mine"
    assert done.returncode == 1 and "| 100.0 |" in done.stdout and len(saved_records()[0]) == 1


def test_on_a_full_data_disk_the_result_is_still_saved_or_printed(home, bench, tmp_path, monkeypatch):
    def full_at_home(path, mode="r", *rest, real=Path.open, **options):
        if path.is_relative_to(home) and mode[0] in "wx":
            raise OSError(errno.ENOSPC, "No space left on device", str(path))
        return real(path, mode, *rest, **options)

    monkeypatch.setattr(Path, "open", full_at_home)
    done = bench("-o", tmp_path / "row.json")
    assert done.returncode == 0 and len(read_rates(tmp_path / "row.json").runs) == 3, done.stderr
    assert "No space left" in done.stderr and "Saved as" not in done.stderr
    done = bench()
    assert done.returncode == 1 and "| 100.0 |" in done.stdout and "was not saved" in done.stderr


@posix_only
def test_no_sweep_loses_anothers_runs(tiny, bench, tmp_path, monkeypatch):
    monkeypatch.setattr(time, "strftime", lambda *_: "2026-10-25-023000")
    bench(), bench()
    (path, stale), _ = saved_records()[0]
    (link := tmp_path / "row.md").symlink_to(path)
    assert bench("--extend", link, "-o", link, "--tiers", "2K").returncode == 0 and link.is_symlink()
    list(sweep.Sweep(tiny, {"threads": 1}, sweep.SweepRequest(["3K"], extends=(path, stale))).run())
    assert read_rates(path).measured_tiers == ["1K", "2K", "3K"]


def test_the_apps_export_leaves_an_edited_one(record):
    first = save_all(record, XTX_RECORD)
    assert save_all(record, XTX_RECORD) == first
    first.with_suffix(".md").write_text("my post")
    second = save_all(record, XTX_RECORD)
    assert (first.with_suffix(".md").read_text(), second.with_suffix(".md").read_text()) == ("my post", MARKDOWN)


_SAVER = """
import sys
from redkiln.app.config.edit import save_setting
print(flush=True), sys.stdin.read()
for number in range(20):
    save_setting("top_k", number + 1, [f"{sys.argv[1]}{number}"])
"""


def test_two_processes_that_save_settings_at_once_lose_none(home):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    savers = [subprocess.Popen([sys.executable, "-P", "-c", _SAVER, name], **pipes) for name in "ab"]
    for step in (lambda one: one.stdout.readline(), lambda one: one.stdin.close(), lambda one: one.wait()):
        results = [step(saver) for saver in savers]
    assert len(tomllib.loads((home / "config.toml").read_text())["models"]) == 40 and results == [0, 0]


def test_profiles_and_the_download_queue_lose_nothing_to_another_writer(tiny, monkeypatch):
    profile = Profile(created="", engine="llamacpp", runtime="app", chooses_engine=False, software={}, settings={})

    def write(number):
        ProfileStore(tiny, None).adopt(replace(profile, depth=number))
        (queue := downloads.Downloads())._thread = threading.current_thread()  # so that nothing is fetched
        queue.start(f"owner/m{number}")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(24)))
    assert len(ProfileStore(tiny, None).history()) == len(downloads._read_queue()) == 24


def test_two_writers_do_not_mix_and_a_killed_ones_file_is_cleared(tmp_path):
    path = tmp_path / "file"
    killed = "import os, pathlib, sys; from redkiln.engine.common.storage import replacing\n"
    killed += "with replacing(pathlib.Path(sys.argv[1])) as aside: aside.write_text('half'); os._exit(0)"
    subprocess.run([sys.executable, "-P", "-c", killed, path], check=True)
    with replacing(path) as first:
        first.write_text("first")
        with replacing(path) as second:
            second.write_text("second")
    assert path.read_text() == "first" and list(tmp_path.glob("file*")) == [path]
