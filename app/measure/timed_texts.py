"""Conversations to time. How much speculation gains, and which experts run, depends on the text."""

import random
from collections.abc import Iterable, Sequence
from itertools import zip_longest

from redkiln.engine.api.messages import Message

Turns = tuple[Message, ...]

_MOST_TURNS, _LONGEST_MESSAGE = 64, 16_000
_THINGS = ("order", "parcel", "ticket", "invoice", "reading", "sample", "booking", "message", "payment", "report")
_FIELDS = ("price", "weight", "length", "score", "amount", "delay", "count", "height")
_GROUPS = ("city", "owner", "month", "status", "label", "team")
_NAMES = ("result", "summary", "found", "output", "collected", "answer")
_FUNCTIONS = (
    """def {field}_by_{group}({thing}s, limit={number}):
    {old} = {{}}
    for {thing} in {thing}s:
        if {thing}.{field} is None or {thing}.{field} > limit:
            continue
        key = {thing}.{group}.strip().lower()
        {old}[key] = {old}.get(key, 0) + {thing}.{field}
    return sorted({old}.items())""",
    """function largest({thing}s, {group}) {{
  const {old} = [];
  for (const {thing} of {thing}s) {{
    if ({thing}.{group} === {group} && {thing}.{field} >= {number}) {{
      {old}.push({{ id: {thing}.id, {field}: {thing}.{field} }});
    }}
  }}
  return {old}.sort((a, b) => b.{field} - a.{field});
}}""",
    """double mean_{field}(const struct {thing} *{thing}s, int n, int {group}) {{
    double {old} = 0;
    int used = 0;
    for (int i = 0; i < n && used < {number}; i++) {{
        if ({thing}s[i].{group} != {group}) continue;
        {old} += {thing}s[i].{field};
        used++;
    }}
    return used ? {old} / used : 0;
}}""",
)


def code_edit(number: int) -> Turns:
    """A request for a small change to a function, so that most of the reply quotes the prompt."""
    rng = random.Random(number)
    old, new = rng.sample(_NAMES, 2)
    words = {"thing": rng.choice(_THINGS), "field": rng.choice(_FIELDS), "group": rng.choice(_GROUPS)}
    code = rng.choice(_FUNCTIONS).format(old=old, number=rng.randint(10, 999), **words)
    return (Message("user", f"```\n{code}\n```\n\nRename `{old}` to `{new}`. Reply with only the whole function."),)


def own_turns(chats: Iterable[Sequence[Message]]) -> list[Turns]:
    """The latest things that the user asked, each after the exchange before it, taken from the chats in turn."""
    rounds = zip_longest(*(_questions(chat)[::-1] for chat in chats))
    return [turns for one_from_each in rounds for turns in one_from_each if turns][:_MOST_TURNS]


def _questions(chat: Sequence[Message]) -> list[Turns]:
    said = [
        Message(one.role, one.text[-_LONGEST_MESSAGE:])
        for one in chat
        if one.role in ("user", "assistant") and one.text.strip()
    ]
    spans = (said[max(at - 2, 0) : at + 1] for at, one in enumerate(said) if one.role == "user")
    # Many templates refuse roles that do not alternate.
    return [tuple(span if [one.role for one in span] == ["user", "assistant", "user"] else span[-1:]) for span in spans]
