"""Downloads against the Hub's stand-in, as it refuses, changes, stalls and breaks off."""

import errno
import shutil
import subprocess
import threading
from pathlib import Path

import pytest

from redkiln.app.common.display import describe_progress
from redkiln.app.library.hub import search as hub_client
from redkiln.app.library.hub import transfer
from redkiln.app.library.hub.downloads import Downloads
from redkiln.app.library.hub.obtain import obtain
from redkiln.app.library.local.partials import list_partials
from redkiln.app.library.local.removing import plan_removal
from redkiln.app.library.local.store import list_models
from redkiln.engine.api.events import Progress
from redkiln.engine.common.errors import RedkilnError, Stopped
from support.commands import COMMAND, wait_until
from support.hub import TOKEN, Sparse

pytestmark = pytest.mark.slow

MIB = 2**20
DATA = b"GGUF" + bytes(range(256)) * 12_000
SPEC, FILE = "owner/m:Q8_0", "m-Q8_0.gguf"


@pytest.fixture(autouse=True)
def repo(hub):
    hub.repos["owner/m"] = {FILE: DATA}
    return hub.repos["owner/m"]


def pulled(spec=SPEC, **options):
    *events, model = obtain(spec, **options)
    return Path(model.path).read_bytes(), " ".join(event.stage for event in events)


def bytes_so_far():
    return sum(partial.done for partial in list_partials())


def break_off(hub, spec=SPEC):
    hub.cut_after = MIB
    with pytest.raises(RedkilnError, match="broke off"):
        pulled(spec)
    hub.cut_after = None


def test_a_download_killed_halfway_resumes_from_its_bytes(hub):
    hub.silent_after = 2 * MIB
    with subprocess.Popen([*COMMAND, "pull", SPEC]) as first:
        wait_until(lambda: bytes_so_far() == 2 * MIB)
        waiting = obtain(SPEC)
        assert "Being downloaded already" in (event.stage for event in waiting)
        with pytest.raises(RedkilnError, match="being downloaded"):
            plan_removal(SPEC).run()
        first.kill()
    hub.silent_after = None
    [partial] = list_partials()
    assert (partial.name, partial.total, list_models()) == (SPEC, len(DATA), ([], []))
    *_, model = waiting
    assert Path(model.path).read_bytes() == DATA and hub.downloads == [(FILE, 0), (FILE, 2 * MIB)]
    assert sorted(path.name for path in Path(model.path).parent.iterdir()) == [FILE, "model.json"]


@pytest.mark.parametrize("name", [FILE, "renamed-Q8_0.gguf"])
def test_a_file_that_changed_on_the_hub_starts_afresh_and_leaves_no_old_part(hub, repo, home, name):
    break_off(hub)
    repo.clear()
    repo[name], hub.revision = DATA[:-1] + b"!", "d" * 40
    content, stages = pulled()
    assert content == repo[name] and hub.downloads[-1] == (name, 0) and not any(home.rglob("*.part"))
    assert ("Changed on the Hub" in stages) == (name == FILE)


def test_a_new_commit_of_the_same_file_costs_nothing_and_one_in_mid_download_is_named(hub):
    break_off(hub)
    job = obtain(SPEC)
    assert "Downloading m" in (event.stage for event in job)
    hub.revision = "d" * 40
    with pytest.raises(RedkilnError, match="changed on the Hub"):
        list(job)
    assert pulled()[0] == DATA and hub.downloads[-1] == (FILE, MIB)


def test_bytes_that_were_spoilt_on_disk_fail_the_hash_and_the_next_try_works(hub, home):
    break_off(hub)
    next(home.rglob("*.part")).write_bytes(bytes(MIB))
    with pytest.raises(RedkilnError, match="SHA-256"):
        pulled()
    assert not list_partials() and pulled()[0] == DATA


def test_a_server_that_ignores_range_is_named(hub):
    break_off(hub)
    hub.honours_range = False
    content, stages = pulled()
    assert content == DATA and "cannot resume" in stages


def test_a_silent_server_times_out_and_does_not_hold_up_a_stop(hub, monkeypatch):
    hub.silent_after, stop = MIB, threading.Event()
    monkeypatch.setenv("HF_HUB_DOWNLOAD_TIMEOUT", "900")
    with pytest.raises(Stopped):
        for event in obtain(SPEC, stop):
            if event.done == MIB:
                stop.set()
    monkeypatch.setenv("HF_HUB_DOWNLOAD_TIMEOUT", "1")
    with pytest.raises(RedkilnError, match="sent nothing of owner/m for 1 s"):
        pulled()
    assert bytes_so_far() == MIB


def test_with_patience_a_rate_limit_and_a_broken_connection_are_waited_out(hub):
    hub.limit_rate("/resolve/", reset_s=0)
    hub.cut_after = 2 * MIB
    content, stages = pulled(patience_s=5)
    assert content == DATA and hub.downloads == [(FILE, 0), (FILE, 2 * MIB)]
    assert "(HTTP 429). Trying again in 1 s" in stages and "broke off" in stages


@pytest.mark.parametrize("where", ["/api/models/", "/tree/", "/resolve/"])
def test_a_long_rate_limit_says_how_long(hub, where):
    hub.limit_rate(where, reset_s=55)
    with pytest.raises(RedkilnError, match=r"rate limit.*\nTry again in 55 s.*HF_TOKEN"):
        pulled(patience_s=30)


@pytest.mark.parametrize(
    ("spec", "facts", "token", "words"),
    [
        ("owner/absent", {}, "", "has no owner/absent .*401"),
        ("owner/absent", {}, TOKEN, "has no owner/absent .*404"),
        (SPEC, {"private": True}, "", "401.*\n.*private repo needs HF_TOKEN"),
        (SPEC, {}, "hf_expired", "does not accept your token"),
        (SPEC, {"gated": "manual"}, "", "gated.*\nAccept its terms at .*/owner/m, and set HF_TOKEN"),
        (SPEC, {"gated": "manual"}, TOKEN, "your token has no access yet"),
        ("owner/a..b", {}, "", "not a Hub repo name"),
    ],
)
def test_a_refusal_is_explained_and_leaves_nothing(hub, home, monkeypatch, spec, facts, token, words):
    hub.facts["owner/m"] = facts
    monkeypatch.setenv("HF_TOKEN", token) if token else None
    with pytest.raises(RedkilnError, match=words):
        pulled(spec, patience_s=30)
    assert not any(home.glob("models/*"))


def test_a_403_gives_the_hubs_own_reason(hub):
    hub.refusals.append(("/tree/", 403, {"X-Error-Message": "Access to this resource is disabled."}))
    with pytest.raises(RedkilnError, match=r"refuses owner/m .*resource is disabled"):
        pulled()


def test_a_token_opens_a_gated_repo(hub, monkeypatch):
    hub.facts["owner/m"] = {"gated": "auto", "accepted": True}
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert pulled()[0] == DATA


def test_a_sign_in_page_is_not_taken_for_the_hub(hub):
    hub.refusals.append(("/tree/", 200, {}))
    with pytest.raises(RedkilnError, match="did not answer as the Hub does"):
        pulled()


def test_a_file_over_50_gb_comes_in_ranges_and_resumes_past_50_gb(hub, repo, home, monkeypatch):
    repo[FILE], usage = Sparse(b"GGUF", 63 * 10**9), shutil.disk_usage(".")._replace(free=10**12)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    break_off(hub)
    part = next(home.rglob("*.part"))
    with part.open("r+b") as file:
        file.truncate(55 * 10**9)
    break_off(hub)
    assert hub.downloads == [(FILE, 0), (FILE, 55 * 10**9)] and bytes_so_far() == 55 * 10**9 + MIB
    part.unlink()


def test_ranges_join_into_the_file(hub, monkeypatch):
    hub.largest_response = MIB
    monkeypatch.setattr(transfer, "LONGEST_REQUEST", MIB)
    assert pulled()[0] == DATA and [start for _, start in hub.downloads] == [0, MIB, 2 * MIB]


def test_the_token_does_not_follow_a_pages_link_to_another_host(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    hub.repos, hub.page_size = {f"owner/m{number}": {FILE: b""} for number in range(3)}, 1
    with type(hub)() as other:
        hub.links_to = other.endpoint
        found = hub_client.search("m")
        other.shutdown()
    assert len(found) == 3 and not other.requests
    assert [headers["Authorization"] for headers in hub.received_headers] == [f"Bearer {TOKEN}"] * 3


def test_a_listing_reports_a_rate_limit_and_does_not_wait_it_out(hub):
    hub.limit_rate("/api/models", 1)
    with pytest.raises(RedkilnError, match="rate limit"):
        hub_client.search("m")
    assert len(hub.requests) == 1


def test_lists_are_followed_through_their_pages(hub, repo):
    hub.page_size = 2
    repo |= {f"F16/m-F16-0000{part}-of-00003.gguf": DATA[: 100 * part] for part in (1, 2, 3)}
    hub.repos |= {f"owner/m{number}": {FILE: b""} for number in range(5)} | {"owner/m-plain": {"README.md": b""}}
    hub.facts = {f"owner/m{number}": {"downloads": number + 1} for number in range(5)}
    *_, model = obtain("owner/m:F16")
    assert model.bytes == 600
    assert [hit.id[6:] for hit in hub_client.search("m")] == ["m4", "m3", "m2", "m1", "m0", "m"]
    hub.requests.clear()
    assert len(hub_client.search("m", limit=3)) == 3 and len(hub.requests) == 2


@pytest.mark.parametrize("name", ["../../../../out-Q4_0.gguf", "a\\..\\..\\out-Q4_0.gguf", "/tmp/out-Q4_0.gguf"])
def test_a_name_that_leaves_its_folder_is_never_asked_for(hub, repo, tmp_path, name):
    repo |= {name: DATA, "v1..2-Q5_0.gguf": DATA}
    with pytest.raises(RedkilnError, match="name is unsafe"):
        pulled("owner/m:Q4_0")
    assert pulled("owner/m:Q5_0")[0] == DATA
    assert not any("out-" in path for path in hub.requests) and not any(tmp_path.rglob("*out-*"))


def test_helpers_and_incomplete_splits_are_refused_before_a_download(hub, repo):
    repo |= dict.fromkeys(["mmproj-F16.gguf", "MTP/mtp-m-Q8_0.gguf", "m-F16-00001-of-00002.gguf"], DATA)
    for quant, words in [("mmproj-f16", "not a chat model, but a vision"), ("F16", "only 1 of the 2 parts")]:
        with pytest.raises(RedkilnError, match=words):
            pulled(f"owner/m:{quant}")
    pulled()
    assert hub.downloads == [(FILE, 0)]


def test_only_the_missing_bytes_need_room_and_a_disk_that_fills_keeps_them(hub, monkeypatch):
    break_off(hub)
    usage = shutil.disk_usage(".")._replace(free=len(DATA) - MIB)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)

    def fail(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(RedkilnError, match=r"No space left.*\n.*goes on from"):
        patch.setattr(
            transfer.os, "fsync", lambda file, sync=transfer.os.fsync: (fail if bytes_so_far() > MIB else sync)(file)
        )
        pulled()
    assert pulled()[0] == DATA and len(hub.downloads) == 2


def test_progress_has_a_speed_and_a_time_left(hub):
    hub.bytes_per_s = 4 * MIB
    speeds = [event.bytes_per_s for event in obtain(SPEC) if isinstance(event, Progress) and event.bytes_per_s]
    assert speeds and max(speeds) < 2 * hub.bytes_per_s
    progress = Progress("Downloading m", 1024 * MIB, 4096 * MIB, "bytes", 20 * MIB)
    assert describe_progress(progress) == "Downloading m: 1.0 GiB of 4.0 GiB, 20 MiB/s, 2.6 min left"


def test_the_queue_goes_on_after_a_restart_but_not_what_was_paused(hub, repo, home):
    repo |= {"m-Q4_0.gguf": DATA, "m-Q5_0.gguf": DATA}
    hub.silent_after, first = MIB, Downloads()
    paused, running, queued = (first.start(spec) for spec in ("owner/m:Q4_0", SPEC, "owner/m:Q5_0"))
    wait_until(lambda: paused.done == MIB)
    first.pause(paused)
    wait_until(lambda: running.done == MIB)
    assert (paused.state, queued.state) == ("paused", "queued")
    first.close()
    hub.silent_after, second = None, Downloads()
    resumed = second.resume_interrupted()
    wait_until(lambda: not any(download.is_active for download in resumed))
    assert [model.name for model in list_models()[0]] == ["owner/m:Q5_0", SPEC] and (FILE, MIB) in hub.downloads
    second.find_unfinished()
    left = second.get("owner/m:Q4_0")
    assert (left.state, left.done, left.total) == ("paused", MIB, len(DATA))
    second.drop(left)
    assert not (home / "models/owner/m/Q4_0").exists() and Downloads().resume_interrupted() == []


def test_a_queue_from_a_newer_release_is_left_alone(home):
    home.mkdir()
    (home / "downloads.json").write_text(newer := '{"format_version": 99}')
    with pytest.raises(RedkilnError, match="format version 99"):
        Downloads().resume_interrupted()
    download = Downloads().start(SPEC)
    wait_until(lambda: not download.is_active)
    assert download.model and (home / "downloads.json").read_text() == newer
