"""Text files that go with a message."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

import msgspec

from redkiln.engine.common.errors import RedkilnError, from_os_error
from redkiln.engine.common.user_files import read_text

_ONLY_TEXT = "Only text can be attached, in UTF-8 or UTF-16."


class Attachment(msgspec.Struct, frozen=True):
    """A copy, so that the chat reads the same after the file has changed."""

    name: str
    text: str

    @property
    def label(self) -> str:
        lines = self.text.count("\n") + (not self.text.endswith("\n"))
        return f"{self.name} ({lines:,} line{'s' * (lines != 1)})"


def typed_path(text: str) -> Path:
    """A terminal quotes the path of a file that is dropped on it, or escapes its spaces."""
    text = text.strip()
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        text = text[1:-1]
    elif os.sep == "/":
        text = text.replace("\\ ", " ")
    return Path(os.path.expanduser(text))  # noqa: PTH111  (Path's own raises for an unknown user)


def read_attachment(path: Path) -> Attachment:
    try:
        if not path.is_file():  # reading a pipe or a device might never end
            raise RedkilnError(f"{path} is not a file." if path.exists() else f"There is no file {path}.")
        text = read_text(path)
    except OSError as error:
        raise from_os_error(error) from error
    except RedkilnError as error:
        raise RedkilnError(error.cause, _ONLY_TEXT if error.fix else "") from error
    if not text.strip():
        raise RedkilnError(f"{path} is empty.")
    return Attachment(path.name.encode(errors="replace").decode(), text)


def fenced(text: str) -> str:
    """In a fence longer than any that the text holds."""
    fence = "`" * max([3, *(len(run) + 1 for run in set(re.findall("```+", text)))])
    return "\n".join((fence, text.removesuffix("\n"), fence))


def with_attachments(text: str, attachments: Sequence[Attachment]) -> str:
    """What the model reads. The files come first, so that an edit of the question leaves them in the cache."""
    return "\n\n".join(filter(None, [*(f"File {file.name}:\n{fenced(file.text)}" for file in attachments), text]))
