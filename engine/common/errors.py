"""The failures that a user can do something about."""

import sys

_LONG_PATH = 248  # from which Windows makes no folder, by default; a file's limit is 260


class RedkilnError(Exception):
    """An expected failure: shown as its cause and its fix, never as a traceback."""

    def __init__(self, cause: str, fix: str = "") -> None:
        super().__init__(cause, fix)
        self.cause = cause
        self.fix = fix

    def __str__(self) -> str:
        return f"{self.cause}\n{self.fix}" if self.fix else self.cause


class EngineFailure(RedkilnError):
    """The worker crashed, hung or computed wrongly, as against refusing a job."""


class DoesNotFit(RedkilnError):
    """The memory plan refused a load."""


class Stopped(Exception):
    """The user stopped a job that has no partial result to show."""


def quoted(value: object) -> str:
    """For a message. A value from a file may be of any length."""
    return text if len(text := repr(value)) <= 200 else f"{text[:200]}…"


def from_os_error(error: OSError) -> RedkilnError:
    """A full disk or a denied folder, in plain words."""
    where = f": {error.filename}" if error.filename else ""
    if sys.platform == "win32" and isinstance(error, FileNotFoundError) and len(str(error.filename)) >= _LONG_PATH:
        fix = "Turn on long paths in Windows' settings, or set models_dir to a folder with a short name."
        return RedkilnError(f"This path may be too long for Windows{where}.", fix)
    return RedkilnError(f"{error.strerror or error}{where}.")


def too_long(prompt_tokens: int, context: int) -> RedkilnError:
    return no_room_for(f"{prompt_tokens:,} tokens", context)


def no_room_for(length: str, context: int) -> RedkilnError:
    return RedkilnError(
        f"The prompt is {length} long, which leaves no room in the context of {context:,} tokens.",
        "Shorten it, or raise the limit with --set context=N.",
    )
