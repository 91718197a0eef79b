import subprocess
import sys

import pytest

from support.commands import assert_clear_error, redkiln, redkiln_json

pytestmark = pytest.mark.slow

QUESTION = "What is the capital of France?"
ASK_KEYS = ["text", "engine", "device", "prompt_tokens", "generated_tokens", "stop_reason"]
ASK_KEYS += ["prefill_tps", "decode_tps", "ttft_s"]


@pytest.mark.parametrize("engine", ["llamacpp", "triton"])
def test_smollm2_knows_the_capital_of_france(smollm2, engine):
    reply = redkiln_json("ask", smollm2, QUESTION, "--temperature", 0, "--max-tokens", 7, "--set", f"engine={engine}")
    assert reply["text"] == "The capital of France is Paris."
    assert (reply["engine"], reply["generated_tokens"], reply["stop_reason"]) == (engine, 7, "max_tokens")
    assert all(reply[key] for key in ASK_KEYS)


def test_stdout_holds_only_the_answer_and_piped_input_joins_the_prompt(smollm2):
    flags = "--temperature", 0, "--set", "stop=."
    done = redkiln("ask", smollm2, "Answer this.", *flags, stdin=f"\ufeff{QUESTION}\r\n".encode())
    assert done.stdout == "The capital of France is Paris\n"
    assert done.stderr == ""


def test_the_system_prompt_and_the_config_file_take_effect(tiny_model, home):
    home.mkdir()
    (home / "config.toml").write_text(
        "\ufeffmax_tokens = 9\nthreads = 1\ntop_k = 3\n[models.TINY]\nmax_tokens = 2\ntop_k = 4\n", "utf-8"
    )
    plain = redkiln_json("ask", tiny_model, "hi", "--set", "top_k=5")
    assert [plain["settings"][key] for key in ("threads", "max_tokens", "top_k")] == [1, 2, 5]
    assert redkiln_json("ask", tiny_model, "hi", "--system", "Be brief.")["prompt_tokens"] > plain["prompt_tokens"]


def test_native_logs_go_to_a_file(tiny_model, home):
    done = redkiln("ask", tiny_model, "hi", "--max-tokens", 1, "--json")
    assert done.stderr == ""
    assert "llama_model_loader" in (home / "logs" / "worker.log").read_text("utf-8")


@pytest.mark.parametrize("command", ["ask", "chat"])
def test_a_missing_or_foreign_file_is_named(tmp_path, command):
    prompt = ["hi"] if command == "ask" else []
    assert_clear_error(redkiln(command, tmp_path / "gone.gguf", *prompt), "no file", "gone.gguf")
    (tmp_path / "page.gguf").write_text("<html>")
    assert_clear_error(redkiln(command, tmp_path / "page.gguf", *prompt), "not a GGUF")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["word " * 100, "--set", "context=64"], ["tokens long", "context of 64"]),
        (["hi", "--set", "contxt=64"], ["Unknown setting 'contxt'", "'context'"]),
        (["hi", "--set", "engine=cuda"], ["'cuda'", "llamacpp, triton, auto"]),
        (["hi", "--set", "context"], ["KEY=VALUE"]),
        (["hi", "--temperature", "-1"], ["'temperature'", ">= 0"]),
        (["hi", "--set", "gpu=7"], ["gpu=7", "none"]),
        (["hi", "--set", "kv_type=q8_0", "--set", "flash_attention=off"], ["requires flash_attn"]),
        (["hi", "--set", "kv_type=q4_0", "--set", "engine=triton"], ["kv_type=q4_0", "engine=llamacpp"]),
        (["caf\udce9"], ["not text"]),
        ([], ["no prompt"]),
    ],
)
def test_a_bad_request_gets_a_clear_error(tiny_model, arguments, words):
    assert_clear_error(redkiln("ask", tiny_model, *arguments, "--json"), *words)


def test_a_cut_file_is_refused(tiny_model, tmp_path):
    (cut := tmp_path / "cut.gguf").write_bytes(tiny_model.read_bytes()[:-1000])
    assert_clear_error(redkiln("ask", cut, "hi"), "cut short")


def test_odd_model_arguments(tiny_model):
    assert_clear_error(redkiln("ask", "~nobody-here/x.gguf", "hi"), "no file")
    assert_clear_error(redkiln("pull", tiny_model), "not a Hub repo")


def test_no_network(no_network):
    assert_clear_error(redkiln("pull", "owner/model"), "Cannot reach", "owner/model")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("context = = 3", ["line 1"]),
        ("[models.a]\nthreds = 2", ["'threads'"]),
        ("format_version = 2", ["Update redkiln"]),
    ],
)
def test_a_bad_config_file_is_named(tiny_model, home, text, words):
    home.mkdir()
    (home / "config.toml").write_text(text)
    assert_clear_error(redkiln("ask", tiny_model, "hi"), "config.toml", *words)


def test_a_synthetic_model_is_written_once_and_listed():
    assert redkiln_json("ask", "synthetic:tiny-qwen3", "hi", "--max-tokens", 3)["generated_tokens"] == 3
    [model] = redkiln_json("models")
    assert model["name"] == "synthetic:tiny-qwen3:Q4_K_M" and model["bytes"] > 0
    assert redkiln_json("pull", "synthetic:tiny-qwen3") == model


def test_versus_compares_triton_with_llamacpps_better_arm(tiny_model):
    report = redkiln_json(
        "versus", tiny_model, "--prefill", 20, "--depth", 40, "--turn-after", 60, "--steps", 4, "--runs", 1
    )
    decode = [arm["rates"]["decode"]["median"] for arm in report["arms"][:3]]
    assert [arm["loaded"]["engine"] for arm in report["arms"]] == 2 * ["llamacpp"] + 4 * ["triton"]
    assert report["arms"][0]["loaded"]["settings"]["env"] == {"GOMP_SPINCOUNT": "300000"}
    assert report["speedups"]["decode"] == pytest.approx(decode[2] / max(decode[:2]))
    assert list(report["speedups"]) == ["prefill 20", "decode", "decode at 40", "turn"]
    turns = [arm["turn_ms"]["median"] for arm in report["arms"]]
    assert all(turns) and report["speedups"]["turn"] == pytest.approx(min(turns[:2]) / turns[2])


def test_starting_the_ui_imports_nothing_heavy():
    code = "import sys, redkiln.app.cli, redkiln.app.tui.app; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-P", "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert not {"torch", "triton", "llama_cpp", "numpy", "huggingface_hub"} & set(loaded)
