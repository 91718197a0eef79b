"""What a chat template accepts, found by trying it, and a conversation put into that form."""

import re
from collections.abc import Sequence
from functools import cached_property
from itertools import groupby
from typing import Any

from redkiln.engine.api.messages import Message
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.text.stream import opened_reasoning
from redkiln.engine.text.template import ChatTemplate, TemplateOverrun

_QUESTION = {"role": "user", "content": "Which kiln?"}
_ANSWER = {"role": "assistant", "content": "That kiln."}
_SYSTEM = {"role": "system", "content": "Mind the kiln."}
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

    def render(self, turns: Sequence[Message], reasoning: bool | None = None, opens_reply: bool = True) -> str:
        variables = {} if reasoning is None else self._reasoning_variables[reasoning]
        rendered = self._template.render(self._messages(turns), opens_reply, variables)
        # A template that always opens the reasoning has no switch, but the reasoning can be closed at once.
        closing = opened_reasoning(rendered) if reasoning is False and opens_reply else None
        return rendered + (closing or "")

    def _messages(self, turns: Sequence[Message]) -> list[dict[str, str]]:
        """Roles alternate, even after a reply that was stopped before its first word or never began."""
        spoken = [turn for turn in turns if turn.role != "assistant" or turn.text.strip()]
        if any(turn.role == "system" for turn in spoken) and not self._takes_system:
            spoken = [Message("user", turn.text) if turn.role == "system" else turn for turn in spoken]
        return [
            {"role": role, "content": "\n\n".join(turn.text for turn in run)}
            | (self._reply_fields if role == "assistant" else {})
            for role, run in groupby(spoken, key=lambda turn: turn.role)
        ]

    @cached_property
    def _takes_system(self) -> bool:
        """Some refuse a system prompt, and some leave it out without a word."""
        return _SYSTEM["content"] in self._tried([_SYSTEM, _QUESTION])

    @cached_property
    def _reply_fields(self) -> dict[str, str]:
        return {} if self._tried([_QUESTION, _ANSWER, _QUESTION]) else {"reasoning_content": ""}

    @cached_property
    def _reasoning_variables(self) -> dict[bool, dict[str, Any]]:
        # A word that the template does not know might be passed to the model as it is.
        known = [
            (name, off, on)
            for name, off, on in _REASONING_SWITCHES
            if not isinstance(off, str) or re.search(f"['\"]{off}['\"]", self._template.source)
        ]
        for name, off, on in (*known, *_LEAST_REASONING):
            without, with_it = (self._tried([_QUESTION], {name: value}) for value in (off, on))
            if without and with_it and without != with_it:
                is_off_by_default = self._tried([_QUESTION]) == without
                return {False: {name: off}, True: {name: on} if is_off_by_default else {}}
        return {False: {}, True: {}}

    def _tried(self, messages: list[dict[str, str]], variables: dict[str, Any] | None = None) -> str:
        try:
            return self._template.render(messages, variables=variables)
        except TemplateOverrun:
            raise
        except RedkilnError:
            return ""
