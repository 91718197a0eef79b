"""Recorded steps and padded chunks give what plain launches give."""

import numpy as np
import pytest
import torch

from redkiln.engine import open_backend
from redkiln.engine.api.events import ignore_progress
from redkiln.engine.backends.triton import chunk_graphs
from redkiln.engine.backends.triton.blocks.base import Chunk
from redkiln.engine.backends.triton.dummy_model import DummyModel, Features
from redkiln.engine.backends.triton.runner import Graphs
from redkiln.engine.backends.triton.self_check import replays_match
from redkiln.engine.convert.shapes import SHAPES
from redkiln.engine.convert.synthetic import synthetic_header
from redkiln.presets.preset import load_preset
from support import graphs
from support.drafts import draft_logits
from support.models import write_tiny
from support.tiers import in_ci

pytestmark = pytest.mark.slow

TOKENS = np.random.default_rng(3).integers(3, 500, 256).tolist()
SETTINGS = {"engine": "triton", "gpu": "none", "threads": 1, "context": 256, "prefill_chunk": 128}
KINDS = ["qwen35moe-mtp", "qwen4exp-mtp", "gemma4-e", "deepseek2", "gpt-oss"]


@pytest.fixture(autouse=True)
def on_graphs(monkeypatch):
    graphs.with_graphs(monkeypatch)


def chat(path, recorded):
    """Turns for each kind of bucket, with steps and drafts between them. The last has no room for its padding."""
    with open_backend(path, SETTINGS) as backend:
        if recorded:
            backend.model.runner.warm_up(0, Graphs(True, True), ignore_progress)
        rows = []
        for count in (3, 70, 32, 13, 41, 75):
            start = len(backend.tokens)
            rows += [backend.prefill(TOKENS[start : start + count]), *backend.replay(TOKENS[:3])]
            if backend.settings.speculation == "mtp":
                rows.append(draft_logits(backend, 7)[0])
        return np.stack(rows)


def difference(path):
    """A last bit can change a value's int8 code, so this is the median over positions."""
    return np.median(np.abs(chat(path, recorded=True) - chat(path, recorded=False)).max(1))


@pytest.mark.parametrize("kind", in_ci(KINDS, *KINDS[:3]))
def test_a_chat_through_graphs_is_the_chat_without(tmp_path, kind):
    assert difference(write_tiny(tmp_path, kind, "F32")) < 0.01


def test_padding_that_reaches_the_state_fails_that_comparison(tmp_path, monkeypatch):
    monkeypatch.setattr(Chunk, "last_rows", lambda _, rows, count: rows[-count:])
    assert difference(write_tiny(tmp_path, "qwen4exp", "F32")) > 0.01


def test_a_turn_is_one_replay_unless_its_attention_would_run_too_long(tmp_path, monkeypatch):
    with open_backend(write_tiny(tmp_path, "llama", "F32"), SETTINGS) as backend:
        runner = backend.model.runner
        assert runner.chunk_graphs.graph_for(0, 29) is None
        runner.warm_up(0, Graphs(True, True), ignore_progress)
        monkeypatch.setattr(runner.prefiller, "forward", None)
        backend.prefill(TOKENS[:29])
        monkeypatch.setattr(chunk_graphs, "LAUNCH_FLOPS", 1)
        assert runner.chunk_graphs.graph_for(29, 29) is None


@pytest.mark.parametrize(
    ("shape", "features", "expected"),
    [
        ("tiny-qwen4exp-mtp", Features(1, has_draft_layer=True), (True, True)),
        ("tiny-qwen4exp", Features(0, False, True, swaps_experts=True, reads_experts_from_disk=True), (True, None)),
        ("tiny-qwen3moe", Features(0, False, True, guessed_experts=2), (True, None)),
    ],
)
def test_the_self_check_accepts_sound_graphs(shape, features, expected):
    header, cpu = synthetic_header(SHAPES[shape], "F32"), torch.device("cpu")
    dummy = DummyModel(header, load_preset("cpu"), cpu, graphs._run, [0, 1], features=features)
    dummy.exercise()
    assert replays_match(dummy) == expected
