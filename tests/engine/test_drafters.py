"""What `speculation=auto` takes, when it gives way, and drafts from another file."""

import shutil

import numpy as np
import pytest

from redkiln.engine import open_backend
from redkiln.engine.backends.llamacpp.library import llama
from redkiln.engine.backends.triton.assistant import Assistant
from redkiln.engine.backends.triton.model import TritonModel
from redkiln.engine.backends.triton.runner import Graphs
from redkiln.engine.backends.triton.stream_draft import StreamDraftLayer
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.common.units import GIB
from redkiln.engine.convert.shapes import SHAPES
from redkiln.engine.convert.synthetic import synthetic_header
from redkiln.engine.generation.sequence import Sequence
from redkiln.engine.gguf.header import read_header
from redkiln.engine.memory import planner
from redkiln.engine.memory.needs import Footprint
from redkiln.engine.memory.room import Room
from redkiln.engine.models.refusals import FailedSelfCheck
from redkiln.engine.settings import Sampling, parse_settings
from redkiln.presets.preset import load_preset
from support.converted import TOKENS
from support.converted_assistant import PROMPT_TOKENS, converted_assistant
from support.drafts import draft_at_every_step, draft_logits, model_and_head
from support.models import rewrite, write_tiny

pytestmark = pytest.mark.slow

both_engines = pytest.mark.parametrize("engine", ["llamacpp", "triton"])
PROMPT = [int(token) for token in np.random.default_rng(1).integers(3, 500, 30)]
EXACT = {"context": 256, "gpu": "none", "threads": 1}
GREEDY = Sampling(temperature=0, max_tokens=9)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("hybrid"), "qwen35", "F32", has_draft_layer=True)


@both_engines
def test_auto_takes_a_draft_layer_or_else_lookup(engine, hybrid, tiny_model):
    names = [name for name in read_header(hybrid).tensors if name.startswith("blk.2.")]
    for path, way in ((hybrid, "mtp"), (tiny_model, "lookup"), (rewrite(hybrid, {}, dict.fromkeys(names)), "lookup")):
        with open_backend(path, {"engine": engine, **EXACT}) as backend:
            assert backend.settings.speculation == way and not backend.loaded.notes


@both_engines
@pytest.mark.parametrize("shape", ["qwen35-27b-mtp", "qwen35-35b-a3b-mtp"])
def test_drafts_give_way_before_the_model_loses_anything(engine, shape, monkeypatch):
    header, preset = synthetic_header(SHAPES[shape], "Q4_K_M"), load_preset("rx9000")

    def settled(vram, **settings):
        monkeypatch.setattr(planner, "measure_room", lambda *_: Room(vram, 64 * GIB, False))
        return planner.Planner(header, engine, None, on_gpu=True).settle(parse_settings(settings), preset)

    needs = {way: settled(80 * GIB, speculation=way)[1].plan.total for way in ("off", "lookup", "mtp")}
    assert needs["off"] < needs["lookup"] < needs["mtp"]
    for way, vram in needs.items():
        settings, choice = settled(vram)
        assert (settings.speculation, choice.context, choice.offload, choice.plan.total) == (way, 32768, None, vram)
        assert any("--set speculation=mtp" in note for note in choice.notes) == (way != "mtp")
    assert settled(needs["mtp"] - 1, speculation="mtp")[1].context < 32768


def test_auto_runs_with_no_drafts_where_they_cannot_be_taken_back(hybrid, monkeypatch):
    monkeypatch.setattr(llama, "llama_n_rs_seq", lambda _: 0)
    with open_backend(hybrid, {"engine": "llamacpp", **EXACT}) as backend:
        backend.prefill(PROMPT)
        assert len(list(backend.generate(GREEDY))) == 9
        assert backend.settings.speculation == "off" and "cannot take a draft back" in backend.loaded.notes[-1]
    with pytest.raises(RedkilnError, match="cannot take a draft back"):
        open_backend(hybrid, {"engine": "llamacpp", "speculation": "lookup", **EXACT})


def test_a_drafts_kernel_that_fails_its_check_does_not_cost_the_engine(hybrid, monkeypatch):
    def check(self, settings, *_):
        if settings.step_tokens > 1:
            raise FailedSelfCheck("failed its self-check")
        return Graphs()

    monkeypatch.setattr(TritonModel, "_check", check)
    with open_backend(hybrid, {"engine": "triton", **EXACT}) as backend:
        assert backend.settings.speculation == "off" and "failed its self-check" in backend.loaded.notes[0]
    with pytest.raises(FailedSelfCheck):
        open_backend(hybrid, {"engine": "triton", "speculation": "mtp", **EXACT})


def guesses_along_a_chat(path, prompt, **settings):
    """After a prompt, after drafts that fail at each place, after a rewind, in a fork, and after parking."""
    with open_backend(path, EXACT | settings) as backend:
        backend.prefill(prompt[:PROMPT_TOKENS])
        rows = [draft_logits(backend, prompt[PROMPT_TOKENS])]
        list(backend.replay(prompt[PROMPT_TOKENS:][:8]))
        rows.append(draft_logits(backend, 7))
        backend.rewind(PROMPT_TOKENS)
        backend.prefill(prompt[10:])
        rows.append(draft_logits(backend, 7))
        fork = backend.fork()
        assert np.array_equal(draft_logits(fork, 7), rows[-1])
        fork.prefill(prompt[:5])
        backend.activate()
        assert np.abs(draft_logits(backend, 7) - rows[-1]).max() < 1e-3
        return np.stack(rows)


@both_engines
def test_a_draft_head_beside_the_model_drafts_as_it_did_inside(engine, hybrid, tmp_path):
    model, head = model_and_head(hybrid, tmp_path)
    (tmp_path / "mtp-damaged.gguf").write_bytes(b"GGUF")
    inside = guesses_along_a_chat(hybrid, PROMPT, engine=engine)
    assert np.abs(guesses_along_a_chat(model, PROMPT, engine=engine) - inside).max() < 1e-3
    apart = {"speculation": "mtp", "draft_model": str(head)}
    weights = [
        Footprint(read_header(path), engine, parse_settings(settings), load_preset("cpu")).plan(256, None).weights
        for path, settings in ((model, {}), (hybrid, {"speculation": "mtp"}), (model, apart))
    ]
    assert weights[0] < weights[1] <= weights[2]


def test_flash_nexts_draft_file_guesses_as_in_llamacpp(tmp_path, monkeypatch):
    """transformers has no such layer. The prompt is longer than the indexer's 32 tokens."""
    model, _ = model_and_head(write_tiny(tmp_path, "qwen4exp-mtp", "F32"), tmp_path)
    ours, theirs = (guesses_along_a_chat(model, PROMPT + PROMPT[::-1], engine=one) for one in ("triton", "llamacpp"))
    assert np.abs(ours - theirs).max() < 0.05
    monkeypatch.setattr(StreamDraftLayer, "_carried_on", lambda self, *_: self.state[None].zero_())
    assert np.abs(guesses_along_a_chat(model, PROMPT + PROMPT[::-1], engine="triton") - theirs).max() > 0.5


def test_gemmas_assistant_matches_transformers_on_both_engines(tmp_path, monkeypatch):
    folder = converted_assistant()
    model = shutil.copy(folder / "gemma4.gguf", tmp_path)
    shutil.copy(folder / "assistant.gguf", tmp_path / "mtp-gemma4.gguf")
    ours, theirs = (guesses_along_a_chat(model, TOKENS[:40], engine=engine) for engine in ("triton", "llamacpp"))
    for guesses in (ours, theirs):
        assert np.abs(guesses[0] - np.load(folder / "assistant.npy")).max() < 0.05
    assert np.abs(ours - theirs).max() < 0.05  # past the sliding window too
    monkeypatch.setattr(Assistant, "follow_step", lambda *_: None)
    assert np.abs(guesses_along_a_chat(model, TOKENS[:40], engine="triton") - theirs).max() > 0.5


@both_engines
@pytest.mark.parametrize("kind", ["llama", "qwen35"])
def test_a_model_that_drafts_for_itself_is_always_right_through_forks_and_rewinds(engine, kind, tmp_path, monkeypatch):
    """Any token that its drafter had lost, or kept wrongly, would show as a rejected draft."""
    draft_at_every_step(monkeypatch)
    path = write_tiny(tmp_path, kind, "F32")

    def goes_on(sequence, more):
        sequence.prefill(more)
        return [len(step) for step in sequence.generate(GREEDY)] == [4, 4, 1]

    with open_backend(path, {"engine": engine, "draft_model": str(path), "prefill_chunk": 16, **EXACT}) as backend:
        assert backend.settings.speculation == "model" and goes_on(backend, PROMPT)
        fork = backend.fork()
        assert goes_on(fork, [5, 6]) and goes_on(Sequence(backend.model), PROMPT[::-1]) and goes_on(backend, [9])
        assert backend.rewind(len(PROMPT)) == len(PROMPT) and goes_on(backend, [11]) and goes_on(fork, [12, 13])


@both_engines
def test_another_models_drafts_leave_the_text_as_it_is(engine, hybrid, tmp_path, monkeypatch):
    draft_at_every_step(monkeypatch)
    small, texts, plans = write_tiny(tmp_path, "qwen35", "Q8_0", vocabulary=480), [], []
    for settings in ({"speculation": "off"}, {"draft_model": str(small)}):
        with open_backend(hybrid, {"engine": engine, **EXACT, **settings}) as backend:
            backend.prefill([499, *PROMPT])
            texts.append([token for step in backend.generate(GREEDY) for token in step])
            plans.append(backend.loaded.memory_plan)
    assert texts[0] == texts[1] and backend.drafts.accepted < backend.drafts.drafted
    assert plans[1].weights - plans[0].weights > 0.9 * small.stat().st_size


def test_a_file_that_cannot_draft_is_refused_by_name(hybrid, tiny_model, tmp_path):
    _, head = model_and_head(hybrid, tmp_path)
    other = write_tiny(tmp_path, "llama", vocabulary=2000)
    for drafter, words in ((head, "another model"), (other, "vocabulary"), (tmp_path / "Gone.gguf", "no file .*Gone")):
        with pytest.raises(RedkilnError, match=words):
            open_backend(tiny_model, {"draft_model": str(drafter), **EXACT})
    with open_backend(shutil.copy(tiny_model, tmp_path), EXACT) as backend:  # the head is only its neighbour
        assert backend.settings.speculation == "lookup"
