"""The syntaxes that redkiln reads. A template's is the one that reads back a call which the template wrote."""

from redkiln.engine.text.calls.gemma import Gemma
from redkiln.engine.text.calls.json_calls import Harmony, JsonObjects, NamedJson
from redkiln.engine.text.calls.syntax import Syntax
from redkiln.engine.text.calls.tagged import Tagged

HARMONY = Harmony()
GRANITE = JsonObjects("<|tool_call|>", "", is_list=True, other_starts=("<tool_call>",))
PROMPTED = JsonObjects("<tool_call>", "</tool_call>", is_list=True)
"""What any other model is asked to write. SmolLM2 was trained on it."""

_FUNCTION = "<function=", ">", "<parameter=", ">", "", "</parameter>"
SYNTAXES: dict[str, Syntax] = {
    "Hermes": JsonObjects("<tool_call>", "</tool_call>", is_list=False),
    "Qwen": Tagged("<tool_call>", *_FUNCTION, "</function> </tool_call>", padding="\n"),
    "Seed": Tagged("<seed:tool_call>", *_FUNCTION, "</function> </seed:tool_call>"),
    "GLM": Tagged("<tool_call>", "", "", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "</tool_call>"),
    "Gemma": Gemma(),
    "Mistral": NamedJson("[TOOL_CALLS]", "[ARGS]"),
    "Mistral Nemo": JsonObjects("[TOOL_CALLS]", "", is_list=True),
    "Apriel": JsonObjects("<tool_calls>", "</tool_calls>", is_list=True),
    "Nemotron": JsonObjects("<TOOLCALL>", "</TOOLCALL>", is_list=True),
    "Harmony": HARMONY,
}
