"""Proxies, tokens and mirrors, as people set them: they work, or are named in an error that holds no secret."""

import base64
import os
import subprocess
import sys

import pytest
from huggingface_hub import close_session, constants, get_session
from huggingface_hub.utils import _auth, _headers

from redkiln.app.library.hub.downloads import Downloads
from support.commands import COMMAND, assert_clear_error, wait_until
from support.commands import redkiln as new_process
from support.in_process import redkiln
from support.records import XTX_RECORD, saved
from support.socks import SocksProxy

pytestmark = pytest.mark.slow

SECRET = "s3cr3t"


@pytest.fixture(autouse=True)
def repo(hub, tiny_model, monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    hub.repos["owner/m"] = {"m-Q8_0.gguf": tiny_model.read_bytes()}
    close_session()
    yield
    close_session()


@pytest.fixture
def proxy(hub):
    with SocksProxy(hub.server_port) as server:
        yield server
        server.shutdown()


def assert_named_and_secret(done, *words):
    assert_clear_error(done, *words)
    assert SECRET not in done.stderr


@pytest.mark.parametrize("form", ["socks5://127.0.0.1:{}", "socks://127.0.0.1:{}/", "socks5h://me:p%40ss@127.0.0.1:{}"])
def test_a_pull_goes_through_a_socks_proxy(proxy, hub, monkeypatch, form):
    monkeypatch.setenv("ALL_PROXY", form.format(proxy.port))
    monkeypatch.setenv("HF_ENDPOINT", "http://localhost:" + str(hub.server_port))
    assert redkiln("pull", "owner/m").returncode == 0
    assert proxy.hosts == ["localhost"] * len(hub.requests) and hub.downloads == [("m-Q8_0.gguf", 0)]
    assert set(proxy.logins) == ({("me", "p@ss")} if "@" in form else set())


def test_no_proxy_is_heeded_and_a_proxy_that_fails_is_named(proxy, monkeypatch):
    proxy.hangs_up = True
    monkeypatch.setenv("ALL_PROXY", f"socks5://me:{SECRET}@127.0.0.1:{proxy.port}")
    assert_named_and_secret(redkiln("search", "m"), f"Check the proxy, socks5://127.0.0.1:{proxy.port},")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    assert "owner/m" in redkiln("search", "m").stdout


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("ALL_PROXY", f"socks4://me:{SECRET}@127.0.0.1:1"),
        ("HTTP_PROXY", f"http://me:{SECRET}/x@127.0.0.1:1"),
        ("HF_TOKEN", f"\u201chf_{SECRET}\u201d"),
        ("HF_TOKEN", f"hf_{SECRET}\u200b"),
        ("HF_TOKEN", f'"hf_{SECRET}"'),
        ("HF_TOKEN", f"hf_{SECRET}\vx"),
        ("HF_ENDPOINT", f"me:{SECRET}@127.0.0.1"),
        ("HF_ENDPOINT", f"http://me:{SECRET}#@127.0.0.1"),
        ("HF_ENDPOINT", "http://127.0.0.1:{wrapped}"),
        ("HF_HUB_DOWNLOAD_TIMEOUT", "-1"),
        ("SSL_CERT_FILE", __file__),
    ],
)
def test_a_variable_that_cannot_be_used_is_named(hub, monkeypatch, name, value):
    monkeypatch.setenv(name, value.replace("{wrapped}", str(hub.server_port + 2**16)))
    assert_named_and_secret(redkiln("pull", "owner/m"), name)
    assert not hub.requests


def test_the_app_shows_no_token_either(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", f"hf_{SECRET}\u2019")
    download = Downloads().start("owner/m")
    wait_until(lambda: download.state == "failed")
    assert "HF_TOKEN" in download.problem.cause and SECRET not in str(download.problem)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_token_file_that_is_not_plain_text_is_named(tmp_path, monkeypatch, encoding):
    (path := tmp_path / "token").write_text(f"hf_{SECRET}", encoding)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(path))
    monkeypatch.setattr(_headers, "get_token", _auth._get_token_from_file)
    assert_named_and_secret(redkiln("search", "m"), str(path))


def test_a_mirrors_password_is_sent_and_never_shown(hub, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", hub.endpoint.replace("//", f"//me:{SECRET}@"))
    assert redkiln("pull", "owner/m").returncode == 0
    login = "Basic " + base64.b64encode(f"me:{SECRET}".encode()).decode()
    assert {one["Authorization"] for one in hub.received_headers} == {login}
    hub.repos["owner/gated"], hub.facts["owner/gated"] = hub.repos["owner/m"], {"gated": True}
    assert_named_and_secret(redkiln("pull", "owner/gated"), f"{hub.endpoint}/owner/gated")
    hub.refusals.append(("/api/models", 200, {}))
    assert_named_and_secret(redkiln("search", "m"), "did not answer as the Hub does")
    hub.shutdown(), hub.server_close()
    assert_named_and_secret(redkiln("search", "m"), f"Cannot reach {hub.endpoint} ")


def test_a_pull_asks_for_the_model_alone_and_tells_nothing_of_the_machine(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    for name in ("HF_HUB_DISABLE_TELEMETRY", "DISABLE_TELEMETRY", "DO_NOT_TRACK"):
        monkeypatch.delenv(name, raising=False)
    assert new_process("pull", "owner/m").returncode == 0
    assert [path for path in hub.requests if "owner/m" not in path] == [] and not (tmp_path / "hf").exists()
    assert {one["User-Agent"] for one in hub.received_headers} == {"redkiln"}


def test_variables_that_the_hubs_client_cannot_start_with_do_no_harm(monkeypatch):
    monkeypatch.setenv("HF_HUB_DOWNLOAD_TIMEOUT", "30.5")
    monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", "")
    monkeypatch.setenv("HF_HUB_ENABLE_HF_TRANSFER", "1")
    done = new_process("search", "m")
    assert done.stderr == "" and "owner/m" in done.stdout


@pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell")
def test_closed_standard_streams_do_no_harm(tmp_path):
    command = [*COMMAND, "rates", "export", saved(XTX_RECORD, tmp_path), "-o", tmp_path / "row.md"]
    done = subprocess.run(["sh", "-c", '"$@" <&- >&-', "sh", *command], capture_output=True, text=True)
    assert done.returncode == 0 and "Example-8B" in (tmp_path / "row.md").read_text(), done.stderr


def test_another_user_of_the_hubs_client_gets_its_answers_whole(hub):
    assert redkiln("search", "m").returncode == 0  # which puts our transport into that client
    url = f"{hub.endpoint}/owner/m/resolve/main/m-Q8_0.gguf"
    assert get_session().get(url, follow_redirects=False).headers["Location"].startswith("/cdn/")
    assert get_session().get(url).content == hub.repos["owner/m"]["m-Q8_0.gguf"]
