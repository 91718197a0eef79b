"""Files that go with a message."""

import re
from collections.abc import Sequence
from itertools import groupby

import msgspec

from redkiln.engine.api.messages import Image, Message


class Attachment(msgspec.Struct, frozen=True, omit_defaults=True):
    """A copy, so that the chat reads the same after the file has changed."""

    name: str
    text: str
    detail: str = ""
    """Such as its number of pages."""
    source: str = ""
    """The folder or the pattern that it came with."""
    image: bytes = b""
    """An image has its file's content, and no text."""

    @property
    def label(self) -> str:
        lines = self.text.count("\n") + (not self.text.endswith("\n"))
        return f"{self.name} ({self.detail or counted(lines, 'line')})"


def labels(attachments: Sequence[Attachment]) -> list[str]:
    """A folder has one for all its files."""
    found = []
    for source, group in groupby(attachments, key=lambda file: file.source):
        files = list(group)
        found += [f"{source} ({counted(len(files), 'file')})"] if source else [file.label for file in files]
    return found


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def some_of(names: Sequence[str], most: int) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def fenced(text: str) -> str:
    """In a fence longer than any that the text holds."""
    fence = "`" * max([3, *(len(run) + 1 for run in set(re.findall("```+", text)))])
    return "\n".join((fence, text.removesuffix("\n"), fence))


def with_attachments(text: str, attachments: Sequence[Attachment]) -> str:
    """What the model reads. The files come first, so that an edit of the question leaves them in the cache."""
    files = (f"File {file.name}:\n{fenced(file.text)}" for file in attachments if not file.image)
    return "\n\n".join(filter(None, [*files, text]))


def user_turn(text: str, attachments: Sequence[Attachment], sees_images: bool = True) -> Message:
    """A model that cannot see an image is told that there was one."""
    words, images = with_attachments(text, attachments), [file for file in attachments if file.image]
    if images and sees_images:
        return Message("user", (*(Image(file.image) for file in images), *filter(None, [words])))
    return Message("user", "\n\n".join(filter(None, [*(f"[Image {file.name}, not shown]" for file in images), words])))
