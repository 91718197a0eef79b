"""How much of the context a message's files will take."""

from collections.abc import Sequence
from typing import NamedTuple

from redkiln.app.chat.attachments import Attachment, user_turn
from redkiln.app.session.session import Session
from redkiln.engine.api.errors import PromptTooLong
from redkiln.engine.api.messages import Request
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.settings import Sampling
from redkiln.engine.worker.messages import Counted, CountTokens

CHARACTERS_PER_TOKEN = 4
"""In English prose, roughly."""


class FileTokens(NamedTuple):
    tokens: int
    is_exact: bool
    lacks_images: bool
    """Only a model that is loaded with its vision can count them."""

    def __str__(self) -> str:
        if not self.tokens:
            return "images not counted yet"
        return f"{'about ' * (not self.is_exact)}{self.tokens:,} tokens{' and images' * self.lacks_images}"


def estimate(files: Sequence[Attachment]) -> FileTokens:
    characters = sum(len(file.text) for file in files)
    return FileTokens(-(-characters // CHARACTERS_PER_TOKEN), False, any(file.image for file in files))


def count_files(session: Session, files: Sequence[Attachment]) -> FileTokens:
    """By the model's own tokenizer, with the template around them. With no model loaded, an estimate."""
    guess, loaded = estimate(files), session.loaded
    if not loaded or not (known := [file for file in files if loaded.settings.vision or not file.image]):
        return guess
    try:
        return FileTokens(count_tokens(session, Request((user_turn("", known),), Sampling())), True, known != [*files])
    except PromptTooLong as error:  # so far over that the count was given up
        return guess._replace(tokens=max(guess.tokens, error.prompt_tokens))
    except RedkilnError:  # sending the message reports it
        return guess


def count_tokens(session: Session, request: Request) -> int:
    return sum(event.prompt_tokens for event in session.run(CountTokens(request)) if isinstance(event, Counted))
