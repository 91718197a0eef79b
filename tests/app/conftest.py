import os
import socket

import pytest

from redkiln.app.library.local.store import LocalModel
from redkiln.app.measure.disturbance import DisturbanceMonitor
from redkiln.app.tuner.passages import graded_text
from support.hub import Hub
from support.models import write_tiny


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    path = write_tiny(tmp_path_factory.mktemp("tiny"), "llama", "F16", context=8192)
    return LocalModel(path.stem, str(path), path.stat().st_size)


@pytest.fixture
def undisturbed(monkeypatch):
    """For scripted timings: the other tests are load on this machine."""
    monkeypatch.setattr(DisturbanceMonitor, "since", lambda *_: None)


@pytest.fixture
def short_texts(monkeypatch):
    """A tiny model takes a token for each byte, so a grade's texts would be four times as long as for a real one."""
    monkeypatch.setattr("redkiln.app.tuner.passages.graded_text", lambda name: graded_text(name)[:400])


@pytest.fixture
def hub(no_network, monkeypatch):
    with Hub() as server:
        monkeypatch.setenv("HF_ENDPOINT", server.endpoint)
        yield server
        server.shutdown()


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    """The Hub's address is a port of ours on which nothing listens, and the user's own token is not sent."""
    monkeypatch.setattr("huggingface_hub.utils._headers.get_token", lambda: os.environ.get("HF_TOKEN"))
    monkeypatch.delenv("HF_TOKEN", raising=False)
    monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")  # for commands, which read it as they start
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{reserved.getsockname()[1]}")
        yield
