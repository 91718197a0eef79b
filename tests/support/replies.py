"""Whole replies, put together as a client would."""

import json

from redkiln.engine.text.stream import ReplyStream


def joined_calls(deltas):
    """Each call's name and arguments. Arguments that are no JSON stay text."""
    calls = {}
    for delta in deltas:
        calls.setdefault((delta.index, delta.id, delta.name), []).append(delta.arguments)
    assert [index for index, *_ in calls] == list(range(len(calls)))
    return [(name, _decoded("".join(parts))) for (*_, name), parts in calls.items()]


def parsed(reply, form, size):
    """The answer, the reasoning and the calls of a reply that comes `size` bytes at a time."""
    stream, data, texts, deltas = ReplyStream(form=form), reply.encode(), [], []
    for at in range(0, len(data) + size, size):
        texts.append(stream.feed(data[at : at + size], final=at >= len(data)))
        deltas += stream.calls.take()
    return *("".join(part) for part in zip(*texts, strict=True)), joined_calls(deltas)


def _decoded(text):
    try:
        return json.loads(text)
    except ValueError:
        return text
