"""Each dialect through its vendor's own library, on a scripted worker and on a tiny model."""

import json

import anthropic
import httpx2
import openai
import pytest

from redkiln.engine.runtimes.routes import start_worker
from support.serving import say, serving

pytestmark = pytest.mark.slow

CITY = {"type": "object", "properties": {"city": {"enum": ["Köln", "Oslo"]}}, "required": ["city"]}
CITY |= {"additionalProperties": False}
CALLS = say(
    {"think": "Two "},
    {"think": "cities."},
    "Looking.",
    {"call": [0, "weather", '{"city": ']},
    {"call": [0, "weather", '"Köln"}']},
    {"call": [1, "weather", '{"city": "Oslo"}']},
)
HTTP = httpx2.Client(trust_env=False)
ARGUMENTS = [{"city": "Köln"}, {"city": "Oslo"}]


def user(text):
    return [{"role": "user", "content": text}]


def served(tmp_path_factory, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("REDKILN_HOME", str(tmp_path_factory.mktemp("server")))
        with serving(*arguments) as server:
            patch.undo()
            server.openai = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
            server.claude = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)
            yield server


@pytest.fixture(scope="module")
def scripted(tmp_path_factory, tiny_model):
    yield from served(tmp_path_factory, tiny_model)


@pytest.fixture(scope="module")
def real(tmp_path_factory, tiny_model):
    yield from served(tmp_path_factory, tiny_model, start_worker, {"context": 2048, "threads": 1})


@pytest.mark.parametrize("streams", [False, True])
def test_a_chat_has_reasoning_text_and_parallel_calls(scripted, streams):
    chats, request = scripted.openai.chat.completions, {"model": "tiny", "messages": user(CALLS)}
    if streams:
        with chats.stream(**request, stream_options={"include_usage": True}) as stream:
            reply = stream.get_final_completion()
    else:
        reply = chats.create(**request)
    message = reply.choices[0].message
    assert (message.reasoning_content, message.content) == ("Two cities.", "Looking.")
    assert [json.loads(call.function.arguments) for call in message.tool_calls] == ARGUMENTS
    assert (reply.choices[0].finish_reason, reply.usage.prompt_tokens_details.cached_tokens) == ("tool_calls", 70)

    results = [{"role": "tool", "tool_call_id": call.id, "content": "rain"} for call in message.tool_calls]
    later = [*user("Hi"), message.model_dump(), *results, {"role": "developer", "content": "Be brief."}]
    job = json.loads(chats.create(model="tiny", messages=later).choices[0].message.content)
    assert [one["role"] for one in job["messages"]] == ["user", "assistant", "tool", "tool", "developer"]
    assert job["messages"][1]["reasoning"] == "Two cities." and job["messages"][3]["tool_call_id"] == "call_1"


@pytest.mark.parametrize("streams", [False, True])
def test_a_message_has_thinking_text_and_tool_uses(scripted, streams):
    messages, request = scripted.claude.messages, {"model": "claude-any", "max_tokens": 99}
    if streams:
        with messages.stream(**request, messages=user(CALLS)) as stream:
            reply = stream.get_final_message()
    else:
        reply = messages.create(**request, messages=user(CALLS))
    thinking, text, *calls = reply.content
    assert (thinking.thinking, text.text, [call.input for call in calls]) == ("Two cities.", "Looking.", ARGUMENTS)
    assert (reply.model, reply.stop_reason) == ("tiny", "tool_use")
    assert (reply.usage.input_tokens, reply.usage.cache_read_input_tokens, reply.usage.output_tokens) == (30, 70, 6)

    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "rain"} for call in calls]
    later = [
        *user("Hi"),
        {"role": "assistant", "content": reply.content},
        *user([*results, {"type": "text", "text": "So?"}]),
    ]
    stamp = "x-anthropic-billing-header: cc_version=2.1.9.f3a; cc_entrypoint=cli; cch=a5145;"
    system = [{"type": "text", "text": stamp}, {"type": "text", "text": "Be brief."}]
    job = json.loads(messages.create(**request, system=system, messages=later).content[0].text)
    assert [one["content"] for one in job["messages"]] == ["Be brief.", "Hi", "Looking.", "rain", "rain", "So?"]
    assert [json.loads(call["arguments"]) for call in job["messages"][2]["tool_calls"]] == ARGUMENTS


@pytest.mark.parametrize("streams", [False, True])
def test_a_response_has_an_item_for_each(scripted, streams):
    responses = scripted.openai.responses
    if streams:
        with responses.stream(model="tiny", input=CALLS) as stream:
            numbers = [event.sequence_number for event in stream]
            reply = stream.get_final_response()
        assert numbers == list(range(len(numbers)))
    else:
        reply = responses.create(model="tiny", input=CALLS)
    reasoning, _, *calls = reply.output
    assert (reasoning.content[0].text, reply.output_text, reply.status) == ("Two cities.", "Looking.", "completed")
    assert [json.loads(call.arguments) for call in calls] == ARGUMENTS
    assert (reply.usage.input_tokens_details.cached_tokens, reply.usage.output_tokens_details.reasoning_tokens) == (
        70,
        2,
    )

    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "rain"} for call in calls]
    later = [*user("Hi"), *(item.model_dump() for item in reply.output), *results]
    job = json.loads(responses.create(model="tiny", instructions="Be brief.", input=later).output_text)
    assert [one["role"] for one in job["messages"]] == ["system", "user", "assistant", "tool", "tool"]
    assert (job["messages"][2]["reasoning"], len(job["messages"][2]["tool_calls"])) == ("Two cities.", 2)


def test_codexs_namespaces_and_free_text_tools_are_mapped_there_and_back(scripted):
    inner = {"type": "function", "name": "find", "parameters": CITY}
    tools = [{"type": "namespace", "name": "maps", "description": "", "tools": [inner]}]
    tools += [{"type": "custom", "name": "patch"}, {"type": "web_search"}]
    script = say({"call": [0, "maps__find", "{}"]}, {"call": [1, "patch", '{"input": "a\\nb"}']})
    found, patch = output = scripted.openai.responses.create(model="tiny", input=script, tools=tools).output
    assert (found.namespace, found.name, patch.type, patch.input) == ("maps", "find", "custom_tool_call", "a\nb")
    later = [*(item.model_dump() for item in output), *user("So?")]
    job = json.loads(scripted.openai.responses.create(model="tiny", input=later, tools=tools).output_text)
    assert [tool["name"] for tool in job["tools"]] == ["maps__find", "patch"]
    assert [call["name"] for call in job["messages"][0]["tool_calls"]] == ["maps__find", "patch"]


def test_a_tool_that_claude_code_searched_for_is_named_to_the_model(scripted):
    found = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "tool_reference", "tool_name": "Glob"}]}
    job = scripted.claude.messages.create(model="tiny", max_tokens=9, messages=user([found])).content[0].text
    assert json.loads(job)["messages"][0]["content"] == "The tool Glob is available."


def test_a_call_that_was_cut_off_cannot_be_taken_for_a_whole_one(scripted):
    cut = say({"call": [0, "run", '{"command": "rm -r /tmp']}, end="max_tokens")
    assert scripted.openai.chat.completions.create(model="", messages=user(cut)).choices[0].finish_reason == "length"
    message = scripted.claude.messages.create(model="", max_tokens=1, messages=user(cut))
    assert (message.stop_reason, [block.type for block in message.content]) == ("max_tokens", ["text"])
    events = list(scripted.openai.responses.create(input=cut, tools=[{"type": "custom", "name": "run"}], stream=True))
    assert events[-1].type == "response.incomplete" and all(one.type != "response.output_item.done" for one in events)


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_over_the_context_is_each_dialects_own_error(scripted, stream):
    long = say(too_long=True)
    with pytest.raises(openai.BadRequestError, match="maximum context length is 4096") as chat:
        scripted.openai.chat.completions.create(model="tiny", messages=user(long), stream=stream)
    with pytest.raises(openai.APIError) as response:
        list(scripted.openai.responses.create(model="tiny", input=long, stream=stream))
    assert chat.value.code == response.value.code == "context_length_exceeded"
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long: 5000 tokens > 4095 maximum"):
        scripted.claude.messages.create(model="tiny", max_tokens=9, messages=user(long), stream=stream)


@pytest.mark.parametrize(
    ("route", "fields", "named"),
    [
        ("chat/completions", {"n": 2}, "`n`"),
        ("chat/completions", {"logit_bias": {"5": 1}}, "`logit_bias`"),
        ("chat/completions", {"frequency_penalty": 0.5}, "`frequency_penalty`"),
        ("chat/completions", {"temperature": -1}, "temperature"),
        ("chat/completions", {"messages": []}, "`messages`"),
        ("chat/completions", {"messages": [{"role": "robot", "content": ""}]}, "messages[0].role"),
        ("chat/completions", {"tool_choice": "required"}, "tool_choice"),
        ("chat/completions", {"json_schema": json.loads('{"a":' * 70 + "1" + "}" * 70)}, "nested"),
        ("completions", {"prompt": ["a", "b"]}, "`prompt`"),
        ("responses", {"previous_response_id": "resp_1"}, "`previous_response_id`"),
        ("responses", {"tools": [{"type": "file_search"}]}, "`tools[0]`"),
        ("messages", {"chat_template_kwargs": {"style": "terse"}}, "`chat_template_kwargs.style`"),
        ("messages", {"messages": [*user("Hi"), {"role": "assistant", "content": "{"}]}, "prefilled"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(scripted, route, fields, named):
    body = {"responses": {"input": "Hi"}, "completions": {}}.get(route, {"messages": user("Hi")}) | fields
    reply = HTTP.post(f"{scripted.url}/v1/{route}", json=body)
    assert reply.status_code == 400 and named in reply.json()["error"]["message"]


def test_a_requests_sampling_goes_over_the_users_and_neutral_values_pass(scripted, home):
    home.mkdir()
    (home / "config.toml").write_text("format_version = 1\ntemperature = 0.3\ntop_k = 7\n")
    fields = {"temperature": 1.5, "seed": -1, "stop": "END", "n": 1, "frequency_penalty": 0, "user": "x", "top_p": None}
    reply = scripted.openai.chat.completions.create(model="gpt-4o", messages=user("Hi"), **fields)
    sampling = json.loads(reply.choices[0].message.content)["sampling"]
    assert [sampling[key] for key in ("temperature", "top_k", "seed", "stop")] == [1.5, 7, None, ["END"]]


def test_a_real_model_keeps_to_a_schema_in_every_dialect(real):
    form, limit = {"type": "json_schema", "name": "city", "schema": CITY}, {"model": "tiny", "max_tokens": 400}
    wanted = {"type": "json_schema", "json_schema": form}
    texts = [
        real.openai.chat.completions.create(**limit, messages=user("Hi"), response_format=wanted)
        .choices[0]
        .message.content,
        real.openai.responses.create(input="Hi", text={"format": form}).output_text,
        real.claude.messages.create(**limit, messages=user("Hi"), output_config={"format": form}).content[0].text,
    ]
    assert all(json.loads(text) in ARGUMENTS for text in texts)
    with pytest.raises(openai.BadRequestError, match="uniqueItems"):
        real.openai.responses.create(input="Hi", text={"format": form | {"schema": {"uniqueItems": True}}})


def test_a_real_model_makes_a_forced_call_and_counts_as_it_reads(real):
    request = {"model": "tiny", "messages": user("Hi"), "tools": [{"name": "weather", "input_schema": CITY}]}
    reply = real.claude.messages.create(**request, max_tokens=400, tool_choice={"type": "tool", "name": "weather"})
    assert reply.stop_reason == "tool_use" and reply.content[-1].input in ARGUMENTS
    counted = real.claude.messages.count_tokens(**request).input_tokens
    assert counted == reply.usage.input_tokens + reply.usage.cache_read_input_tokens


@pytest.mark.filterwarnings("ignore:deprecated")
def test_a_completion_streams_what_it_returns_whole_with_logprobs(real):
    request = {"model": "tiny", "prompt": "Once", "max_tokens": 6, "temperature": 0, "logprobs": 2}
    whole = real.openai.completions.create(**request).choices[0]
    chunks = [chunk.choices[0] for chunk in real.openai.completions.create(**request, stream=True)]
    assert "".join(one.text for one in chunks) == whole.text and chunks[-1].finish_reason == "length"
    assert [token for one in chunks if one.logprobs for token in one.logprobs.tokens] == whole.logprobs.tokens
    chat = real.openai.chat.completions.create(
        model="tiny", messages=user("Hi"), max_tokens=3, temperature=0, logprobs=True, top_logprobs=2
    )
    assert [one.top_logprobs[0].logprob for one in chat.choices[0].logprobs.content] == [
        one.logprob for one in chat.choices[0].logprobs.content
    ]
    with pytest.raises(openai.BadRequestError, match="filling in the middle"):
        real.openai.completions.create(model="tiny", prompt="def", suffix="return")


def test_the_model_and_its_context_are_listed(real):
    assert [one.id for one in real.openai.models.list()] == [one.id for one in real.claude.models.list()] == ["tiny"]
    assert HTTP.get(f"{real.url}/props").json()["default_generation_settings"]["n_ctx"] == 2048
    assert HTTP.get(f"{real.url}/health").json() == {"status": "ok"}
