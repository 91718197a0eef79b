"""What a chat template accepts and how it frames a reply, found by trying it."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import product
from typing import Any

from redkiln.engine.api.messages import Message, Tool, ToolCall
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.text.calls.known import GRANITE, HARMONY, PROMPTED, SYNTAXES
from redkiln.engine.text.calls.syntax import Syntax
from redkiln.engine.text.framing import ANSWER, QUESTION, THOUGHT, Framing, read_framing
from redkiln.engine.text.history import Form, entries, tool_entries
from redkiln.engine.text.stream import ReplyFormat, ReplyStream
from redkiln.engine.text.template import ChatTemplate, TemplateOverrun

_QUESTION, _ANSWER = Message("user", QUESTION), Message("assistant", ANSWER)
_SYSTEM, _LATER_SYSTEM = Message("system", "Mind the kiln."), Message("system", "Mind the glaze.")
_TOOL = Tool(
    "fire_kiln",
    "Fires it.",
    {"properties": {"ware": {"type": "string", "description": "What."}}, "required": ["ware"]},
)
_CALLS = tuple(ToolCall(ware, _TOOL.name, json.dumps({"ware": ware})) for ware in ("Mugs", "Jugs"))
_CALLING = Message("assistant", "", THOUGHT, _CALLS[:1])
_TOOL_LOOP = (
    _QUESTION,
    Message("assistant", "I will fire both.", THOUGHT, _CALLS),
    *(Message("tool", f"Fired all {call.id.lower()}.", tool_call_id=call.id) for call in _CALLS),
    _ANSWER,
    Message("user", "And then?"),
)
# A variable, with its values for off and for on. Templates agree on no one name.
_REASONING_SWITCHES: tuple[tuple[str, Any, Any], ...] = (
    ("enable_thinking", False, True),
    ("thinking", False, True),
    ("disable_reasoning", True, False),
    ("thinking_budget", 0, -1),
    ("thinking_mode", "disabled", "enabled"),
    ("reasoning_effort", "no_think", "high"),
    ("reasoning_effort", "none", "high"),
)
_LEAST_REASONING = (("reasoning_effort", "low", "high"), ("reasoning_strength", "low", "high"))


class Dialect:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template

    def render(
        self,
        turns: Sequence[Message],
        reasoning: bool | None = None,
        opens_reply: bool = True,
        tools: Sequence[Tool] = (),
    ) -> str:
        variables = {} if reasoning is None else self._reasoning_variables[reasoning]
        uses_tools = tools or any(turn.tool_calls for turn in turns)
        rendered = self._render(turns, tools, self._calling[1] if uses_tools else self._form, opens_reply, variables)
        # A template that always opens the reasoning has no switch, but the reasoning can be closed at once.
        closing = self.framing.opened_reasoning(rendered) if reasoning is False and opens_reply else None
        return rendered + (closing + self.framing.joint if closing else "")

    @property
    def syntax(self) -> Syntax:
        return self._calling[0]

    @cached_property
    def framing(self) -> Framing:
        form, variables = self._form, self._reasoning_variables[True]
        prompt = self._tried([_QUESTION], form, variables=variables)
        answered, reasoned = (
            self._tried([_QUESTION, reply], form, opens_reply=False, variables=variables)
            for reply in (_ANSWER, Message("assistant", ANSWER, THOUGHT))
        )
        if THOUGHT not in reasoned:  # some keep only the reasoning that led to a call
            reasoned = self._tried([_QUESTION, _CALLING], form, [_TOOL], False, variables)
        framing = read_framing(self._template.source, prompt, answered, reasoned)
        for other in (prompt, self._tried([_QUESTION], form, variables=self._reasoning_variables[False])):
            framing = framing.with_reasoning_in(other)
        return framing

    @cached_property
    def _form(self) -> Form:
        """Some refuse a system prompt, and some leave it out without a word."""
        form = Form(needs_reasoning=not self._tried([_QUESTION, _ANSWER, _QUESTION], Form()))
        later = (_SYSTEM, _QUESTION, _LATER_SYSTEM, _ANSWER, Message("system", "Mind it."), Message("user", "Why?"))
        takes_later = self._shows(later, form) and self._shows(later[:3], form)
        return replace(form, takes_system=self._shows(later[:2], form), takes_later_system=takes_later)

    @cached_property
    def _calling(self) -> tuple[Syntax, Form]:
        """The template's own way, if it loses no part of a conversation and its calls can be read."""
        lists_tools = _TOOL.description in self._tried([_QUESTION], self._form, [_TOOL])
        if lists_tools and (syntax := self._own_syntax()):
            for parallel, with_text in product((True, False), repeat=2):
                form = replace(self._form, takes_parallel_calls=parallel, takes_text_with_calls=with_text)
                if self._shows(_TOOL_LOOP, form, [_TOOL]) and self._shows(_TOOL_LOOP[:-2], form, [_TOOL]):
                    return syntax, form
        if lists_tools and GRANITE.start in self._template.source:  # it asks for calls, and never writes one
            return GRANITE, replace(self._form, writes_calls=GRANITE)
        return PROMPTED, replace(self._form, writes_calls=PROMPTED, takes_results=False)

    def _own_syntax(self) -> Syntax | None:
        if self.framing.has_channels:
            return HARMONY
        written = self._tried([_QUESTION, _CALLING], self._form, [_TOOL], opens_reply=False).rpartition(QUESTION)[2]
        for syntax in SYNTAXES.values():
            stream = ReplyStream(form=ReplyFormat(syntax=syntax, tools=(_TOOL,)))
            stream.feed(written.encode(errors="replace"), final=True)
            calls = [(call.name, "".join(call.arguments.split())) for call in stream.calls.take()]
            if calls == [(_TOOL.name, _CALLS[0].arguments.replace(" ", ""))]:
                return syntax
        return None

    @cached_property
    def _reasoning_variables(self) -> dict[bool, dict[str, Any]]:
        # A word that the template does not know might be passed to the model as it is.
        known = [
            (name, off, on)
            for name, off, on in _REASONING_SWITCHES
            if not isinstance(off, str) or re.search(f"['\"]{off}['\"]", self._template.source)
        ]
        for name, off, on in (*known, *_LEAST_REASONING):
            without, with_it = (self._tried([_QUESTION], Form(), variables={name: value}) for value in (off, on))
            if without and with_it and without != with_it:
                is_off_by_default = self._tried([_QUESTION], Form()) == without
                return {False: {name: off}, True: {name: on} if is_off_by_default else {}}
        return {False: {}, True: {}}

    def _shows(self, turns: Sequence[Message], form: Form, tools: Sequence[Tool] = ()) -> bool:
        """Whether every text comes out in its place, and every call."""
        rendered = self._tried(turns, form, tools)
        places = [rendered.find(turn.text) for turn in turns]
        has_calls = all(call.id in rendered for turn in turns for call in turn.tool_calls)
        return has_calls and -1 not in places and places == sorted(places)

    def _render(
        self, turns: Sequence[Message], tools: Sequence[Tool], form: Form, opens_reply: bool, variables: dict[str, Any]
    ) -> str:
        listed = {"tools": tool_entries(tools)} if tools and form.writes_calls is not PROMPTED else {}
        return self._template.render(entries(turns, tools, form), opens_reply, variables | listed)

    def _tried(
        self,
        turns: Sequence[Message],
        form: Form,
        tools: Sequence[Tool] = (),
        opens_reply: bool = True,
        variables: dict[str, Any] | None = None,
    ) -> str:
        try:
            return self._render(turns, tools, form, opens_reply, variables or {})
        except TemplateOverrun:
            raise
        except RedkilnError:
            return ""
