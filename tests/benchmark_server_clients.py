"""Other people's programs against a server that this script starts on loopback.

python tests/benchmark_server_clients.py MODEL CHECK=PATH... [KEY=VALUE...]

Install each outside the project's environment. PATH is the program, or for the last a folder:

agents=PYTHON     a tool loop through openai-agents, in both of OpenAI's dialects
aider=AIDER       one turn
codex=CODEX       one turn
schemathesis=ST   generated requests, none of which may get a 500
llamacpp=FOLDER   llama.cpp's tools/server/tests. This Python runs them, and needs requests, wget and websockets
                  They ask for the model `test`, so serve a file named test.gguf
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import msgspec

from redkiln.app.server.clients import client_settings
from redkiln.app.server.dialects.chat import ChatBody
from redkiln.app.server.dialects.completions import CompletionBody
from redkiln.app.server.dialects.messages import MessagesBody
from redkiln.app.server.dialects.responses import ResponsesBody
from support.serving import serve_command

AGENT = """
import sys
from agents import Agent, ModelSettings, Runner, function_tool, set_default_openai_api, set_tracing_disabled
set_tracing_disabled(True)
set_default_openai_api(sys.argv[1])
asked = []

@function_tool
def get_temperature(city: str) -> str:
    "The current temperature in a city."
    asked.append(city)
    return "17 degrees Celsius"

settings = ModelSettings(temperature=0, max_tokens=100)
agent = Agent("Weather", model="default", tools=[get_temperature], model_settings=settings)
answer = Runner.run_sync(agent, "What is the current temperature in Oslo?", max_turns=4).final_output
print(sys.argv[1], asked, repr(answer))
sys.exit(not (asked and "17" in answer))
"""
BODIES = {
    "chat/completions": ChatBody,
    "completions": CompletionBody,
    "responses": ResponsesBody,
    "messages": MessagesBody,
    "messages/count_tokens": MessagesBody,
}
LLAMACPP_TESTS = ("chat_completion", "compat_anthropic", "compat_oai_responses")


def agents(python, url, home):
    return [[python, "-c", AGENT, dialect] for dialect in ("chat_completions", "responses")]


def aider(program, url, home):
    (home / "hello.py").write_text('print("Hello")\n')
    # Without this, aider looks the model up on the web.
    (home / ".aider.model.metadata.json").write_text(
        json.dumps({"openai/default": {"max_input_tokens": 8192, "litellm_provider": "openai", "mode": "chat"}})
    )
    quiet = ["--no-analytics", "--no-check-update", "--no-show-release-notes", "--no-detect-urls", "--no-git"]
    quiet += ["--no-suggest-shell-commands", "--no-auto-lint", "--no-show-model-warnings", "--no-pretty"]
    options = client_settings(url, None)["aider"].split()[1:]
    return [[program, *options, *quiet, "--message", "Make it print Goodbye.", "hello.py"]]


def codex(program, url, home):
    (home / ".codex").mkdir()
    quiet = "\n[analytics]\nenabled = false\n[feedback]\nenabled = false\n[features]\nplugins = false\napps = false\n"
    settings = "check_for_update_on_startup = false\n" + client_settings(url, None)["Codex"] + quiet
    (home / ".codex" / "config.toml").write_text(settings)
    return [[program, "exec", "--skip-git-repo-check", "--sandbox", "read-only", "Say hello, and nothing else."]]


def schemathesis(program, url, home):
    schemas, parts = msgspec.json.schema_components(
        BODIES.values(), schema_hook=lambda _: {"description": "any"}, ref_template="#/components/schemas/{name}"
    )
    for body in BODIES.values():  # or nearly every request would end at a 404
        parts[body.__name__]["properties"]["model"] = {"const": "default"}
    answers = {"responses": {"default": {"description": "any"}}}
    paths = {
        f"/v1/{route}": {"post": answers | {"requestBody": {"content": {"application/json": {"schema": schema}}}}}
        for route, schema in zip(BODIES, schemas, strict=True)
    }
    name = {"parameters": [{"name": "name", "in": "path", "required": True, "schema": {"type": "string"}}]}
    paths |= {path: {"get": answers} for path in ("/health", "/props", "/v1/models")}
    paths["/v1/models/{name}"] = {"get": answers | name}
    document = {"openapi": "3.1.0", "info": {"title": "redkiln", "version": "1"}, "paths": paths}
    (home / "api.json").write_text(json.dumps(document | {"components": {"schemas": parts}}))
    limits = ["--max-examples", "100", "--seed", "1", "--phases", "coverage,fuzzing", "--suppress-health-check", "all"]
    return [[program, "run", "api.json", "--url", url, "--checks", "not_a_server_error", *limits]]


def llamacpp(folder, url, home):
    """Their conftest.py would choose a port of its own, and download their models."""
    shutil.copytree(folder, home / "tests", ignore=shutil.ignore_patterns("conftest.py"))
    files = [f"tests/unit/test_{name}.py" for name in LLAMACPP_TESTS] + ["tests/unit/test_completion.py"]
    # The other tests of completions are for llama-server's own route. Those with images name hosts on the web.
    chosen = "(not test_completion.py or openai_library) and not vision and not image"
    return [[sys.executable, "-m", "pytest", "-q", "--tb=line", "-rf", "-m", "not slow", "-k", chosen, *files]]


CHECKS = {check.__name__: check for check in (agents, aider, codex, schemathesis, llamacpp)}


def passes(check, path, url):
    with tempfile.TemporaryDirectory() as home:
        variables = {"PATH": os.environ["PATH"], "HOME": home, "OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_KEY": "none"}
        variables |= {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "DO_NOT_TRACK": "1", "COLUMNS": "200"}
        if check == "llamacpp":
            variables |= {"DEBUG_EXTERNAL": "1", "PORT": url.rpartition(":")[2]}
            variables["PYTHONPATH"] = os.pathsep.join(filter(None, [f"{home}/tests", os.environ.get("PYTHONPATH")]))
        codes = [
            subprocess.run(command, cwd=home, env=variables, stdin=subprocess.DEVNULL, timeout=2400).returncode
            for command in CHECKS[check](path, url, Path(home))
        ]
    print(f"{check}: exit codes {codes}", flush=True)
    return not any(codes)


def main(model, *assignments):
    wanted = {key: value for key, _, value in (one.partition("=") for one in assignments) if key in CHECKS}
    with serve_command(model, *(one for one in assignments if one.partition("=")[0] not in CHECKS)) as server:
        results = [passes(check, path, server.url) for check, path in wanted.items()]
    return results and all(results)


if __name__ == "__main__":
    sys.exit(not main(*sys.argv[1:]))
