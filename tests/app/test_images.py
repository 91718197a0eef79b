"""Images outside the engine: finding and pulling a projector, the session's move to llama.cpp, and the server."""

import base64
import json
import shutil
from pathlib import Path

import anthropic
import openai
import pytest
from msgspec.structs import replace

from redkiln.app.library.hub.obtain import find_local
from redkiln.app.library.hub.pulling import pull
from redkiln.app.library.local.importing import import_model
from redkiln.app.library.local.projectors import find_projector, projectors_by_name
from redkiln.app.library.local.removing import plan_removal
from redkiln.app.session.session import Session
from redkiln.engine.api.errors import NoVision
from redkiln.engine.api.events import Fragment, Loaded, ReloadedForImages
from redkiln.engine.api.messages import Message, Request
from redkiln.engine.common.errors import DoesNotFit
from redkiln.engine.gguf.header import read_header
from redkiln.engine.memory.planner import Planner
from redkiln.engine.runtimes import installed
from redkiln.engine.runtimes.routes import start_worker
from redkiln.engine.settings import Sampling, parse_settings
from redkiln.presets.preset import load_preset
from support.serving import serving
from support.sysfs import XTX
from support.vision import drawn, png, smolvlm, write_projector, write_tiny_vision

pytestmark = pytest.mark.slow

QUICK = {"context": 512, "threads": 1}


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return write_tiny_vision(tmp_path_factory.mktemp("vision"))


@pytest.mark.parametrize(
    ("model", "others", "expected"),
    [
        ("Qwen3.6-27B-UD-Q4_K_XL", "Qwen3.6-27B-Q8_0 mmproj-BF16 mmproj-F16 mmproj-F32", "mmproj-F16"),
        ("gemma-3-4b-it-Q4_K_M", "mmproj-model-f16", "mmproj-model-f16"),
        ("google_gemma-3-4b-it-Q4_0", "other-Q4_0 mmproj-google_gemma-3-4b-it-f16", "mmproj-google_gemma-3-4b-it-f16"),
        ("Tuned-8B.Q4_K_M", "Tuned-8B.mmproj-Q8_0 Tuned-8B.mmproj-f16", "Tuned-8B.mmproj-f16"),
        ("llava-v1.5-7b-Q4_K", "llava-v1.5-7b-mmproj-model-f16", "llava-v1.5-7b-mmproj-model-f16"),
        ("Qwen3-8B-Q4_K_M", "Qwen3-VL-8B-Q4_K_M mmproj-F16", None),
        ("Qwen3-8B-Q4_K_M", "mmproj-Qwen3-VL-8B-F16", None),
    ],
)
def test_a_projector_belongs_to_the_model_that_it_names_or_lies_alone_with(model, others, expected):
    names = [f"{name}.gguf" for name in others.split()]
    projectors = [name for name in names if "mmproj" in name]
    found = projectors_by_name(f"{model}.gguf", projectors, set(names) - set(projectors))
    assert found[:1] == ([f"{expected}.gguf"] if expected else [])


def test_a_projector_is_found_where_other_programs_keep_it(tmp_path, seeing, monkeypatch):
    repo = tmp_path / "owner" / "m-GGUF"
    (repo / "Q8_0").mkdir(parents=True)
    models = [Path(shutil.copy(seeing, folder / "m-Q8_0.gguf")) for folder in (repo, repo / "Q8_0")]
    write_projector(repo / "mmproj-F16.gguf", model_width=64)
    (repo / "mmproj-BF16.gguf").write_text("cut short")
    assert find_projector(models[0]) is None
    right = write_projector(repo / "mmproj-F32.gguf")
    assert [find_projector(model) for model in models] == [right, right]
    *_, imported = import_model(str(models[0]), name="mine")
    assert find_projector(Path(imported.path)).parent == Path(imported.path).parent

    blobs, manifests = tmp_path / "ollama/blobs", tmp_path / "ollama/manifests/registry.ollama.ai/library/llava"
    blobs.mkdir(parents=True), manifests.mkdir(parents=True)
    layers = []
    for kind, path in (("model", seeing), ("projector", right)):
        shutil.copy(path, blobs / f"sha256-{kind}")
        layers.append({"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{kind}"})
    (manifests / "7b").write_text(json.dumps({"layers": layers}))
    monkeypatch.setenv("OLLAMA_MODELS", str(blobs.parent))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("REDKILN_OTHER_APPS")
    assert find_projector(Path(find_local("ollama:llava:7b").path)) == blobs / "sha256-projector"


def test_a_pull_brings_the_projector_and_a_removal_takes_it(hub, tmp_path, seeing):
    hub.repos["owner/m"] = repo = {"m-Q4_K_M.gguf": seeing.read_bytes()}
    *_, model = pull("owner/m")
    assert find_projector(Path(model.path)) is None
    repo["mmproj-base-F16.gguf"] = write_projector(tmp_path / "other", model_width=64).read_bytes()
    repo |= dict.fromkeys(
        ["mmproj-base-F32.gguf", "mmproj-base-Q8_0.gguf"], write_projector(tmp_path / "p").read_bytes()
    )
    *_, model = pull("owner/m")
    assert find_projector(Path(model.path)).name == "mmproj-base-Q8_0.gguf"
    assert len(list(Path(model.path).parent.glob("*.gguf"))) == 2 and hub.downloads.count(("m-Q4_K_M.gguf", 0)) == 1
    plan_removal("owner/m").run()
    assert not Path(model.path).parent.exists()


def test_the_plan_counts_the_projector_where_it_is_needed_or_costs_nothing(machine, seeing):
    from redkiln.engine.hardware.detection import detect_gpus

    machine(XTX)
    planner, preset = Planner(read_header(seeing), "llamacpp", detect_gpus()[0], True), load_preset("rx7900xtx")
    asked = {"projector": str(find_projector(seeing)), "speculation": "off", "gpu_layers": 99}

    def settled(**changes):
        settings, choice = planner.settle(parse_settings(asked, changes), preset)
        return settings.vision, choice.plan

    (_, blind), (vision, plan) = settled(vision=False), settled()
    assert vision and plan.total - blind.total == plan.projector > find_projector(seeing).stat().st_size
    assert settled(vram_budget=blind.total) == (None, blind)
    with pytest.raises(DoesNotFit, match="projector"):
        settled(vram_budget=blind.total, vision=True)


def test_a_model_with_no_vision_refuses_before_it_loads(tiny_model, seeing, monkeypatch):
    for model, overrides, cause in (
        (tiny_model, {}, "came with no projector"),
        (seeing, {"vision": "off"}, "vision is off"),
        (seeing, {"engine": "triton"}, "engine=triton"),
        (seeing, {"projector": str(tiny_model)}, "no vision projector"),
    ):
        with Session(str(model), overrides, start=None) as session, pytest.raises(NoVision, match=cause):
            list(session.load(images=True))
    monkeypatch.setattr(installed, "_has_library", lambda *_: False)
    with pytest.raises(NoVision, match="installed without the part that reads images"):
        Session(str(seeing), {}).require_vision()


def test_an_image_moves_a_session_from_triton_to_llamacpp(seeing):
    with Session(str(seeing), QUICK) as session:
        list(session.load())
        assert not session.loaded.settings.vision and not session.loaded.memory_plan.projector
        session.loaded = replace(session.loaded, engine="triton")  # as after a race that it won
        *_, loaded, moved = session.load(images=True)
        assert isinstance(loaded, Loaded) and (loaded.engine, loaded.settings.vision) == ("llamacpp", True)
        assert isinstance(moved, ReloadedForImages) and "from the Triton engine to llama.cpp" in moved.message
        assert not list(session.load()) and not list(session.load(images=True))
        *_, finished = session.run(Request((Message("user", (png("red"), "?")),), Sampling(max_tokens=2)))
        assert finished.generated_tokens


def asking(server, image, text, max_tokens=2):
    """The three dialects' requests, each giving its answer, and how many tokens it had in all and found cached."""
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
    claude = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)
    data = base64.b64encode(image.data).decode()
    url, greedy = f"data:image/png;base64,{data}", {"model": "default", "extra_body": {"temperature": 0}}

    def chat(url=url, role="user"):
        content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}]
        done = client.chat.completions.create(
            messages=[{"role": role, "content": content}], max_tokens=max_tokens, **greedy
        )
        return done.choices[0].message.content, done.usage.prompt_tokens, done.usage.prompt_tokens_details.cached_tokens

    def responses(source=None):
        content = [{"type": "input_image"} | (source or {"image_url": url}), {"type": "input_text", "text": text}]
        done = client.responses.create(
            input=[{"role": "user", "content": content}], max_output_tokens=max_tokens, **greedy
        )
        return done.output_text, done.usage.input_tokens, done.usage.input_tokens_details.cached_tokens

    def messages(source=None, as_result=False):
        source = source or {"type": "base64", "media_type": "image/png", "data": data}
        content = [{"type": "image", "source": source}, {"type": "text", "text": text}]
        content = [{"type": "tool_result", "tool_use_id": "1", "content": content}] if as_result else content
        turns = [{"role": "user", "content": content}]
        done = claude.messages.create(messages=turns, max_tokens=max_tokens, **greedy)
        counted = claude.messages.count_tokens(model="default", messages=turns).input_tokens
        return "".join(block.text for block in done.content), counted, done.usage.cache_read_input_tokens

    return chat, responses, messages


def test_every_dialect_takes_inline_images_and_no_other(seeing, tiny_model, tmp_path):
    (file := tmp_path / "a.png").write_bytes(png("red").data)
    with serving(seeing, start_worker, QUICK) as server:
        pid, (chat, responses, messages) = server.session.worker_pid, asking(server, png("red"), "What?")
        answer, tokens, cached = chat()
        assert not cached and responses() == messages() == (answer, tokens, tokens - 1)
        assert asking(server, png("blue"), "What?")[0]()[2] < tokens / 4  # only what precedes the first tile
        assert messages(as_result=True)[1] > tokens and server.session.worker_pid == pid
        for refused, cause in (
            (lambda: chat(str(file)), "opens no URL"),
            (lambda: chat(file.as_uri()), "opens no URL"),
            (lambda: responses({"file_id": str(file)}), "opens no URL"),
            (lambda: messages({"type": "url", "url": f"{server.url}/health"}), "opens no URL"),
            (lambda: chat("data:image/png;base64,é!"), "not base64"),
            (lambda: chat("data:image/png;base64,AAAA"), "not a PNG"),
            (lambda: chat(role="system"), "only a user's message"),
        ):
            with pytest.raises((openai.BadRequestError, anthropic.BadRequestError), match=cause):
                refused()
    with serving(tiny_model) as server, pytest.raises(openai.BadRequestError, match="cannot read images"):
        asking(server, png("red"), "What?")[0]()


@pytest.mark.exhaustive
def test_a_trained_model_answers_from_the_image():
    with serving(smolvlm(), start_worker, {"context": 2048}) as server:
        turns = [Message("user", (drawn("red", "KILN 42"), "What does the text say?"))]
        for expected in ("kiln", "red"):
            assert not list(server.session.load(images=True))
            events = list(server.session.run(Request(tuple(turns), Sampling(temperature=0, max_tokens=20))))
            print(answer := "".join(event.answer for event in events if isinstance(event, Fragment)), events[-1])
            assert expected in answer.lower()
            turns += [Message("assistant", answer.strip()), Message("user", "What colour is the circle?")]
        assert events[-1].prompt_tokens - events[-1].cached_tokens < 40 < events[-1].cached_tokens
        other = drawn("blue", "GLAZE")
        for dialect, question, expected in (
            (0, "What colour is the circle?", "blue"),
            (2, "What does the text say?", "glaze"),
            (1, "What shape is on the left?", "circle"),
        ):
            print(reply := asking(server, other, question, 20)[dialect]())
            assert expected in reply[0].lower() and (reply[2] > 300) == bool(dialect)
