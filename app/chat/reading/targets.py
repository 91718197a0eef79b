"""What a user types to name files: a path or a pattern, perhaps with :ENCODING or :source after it."""

import mimetypes
import os
import re
import shlex
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.common.user_files import is_encoding

_WILDCARD = re.compile(r"[*?]|\[.+\]")
_MENTION = re.compile(r'(?<![^\s(])@(?:"([^"\n]+)"|([^\s"]+))')
_MENTION_SO_FAR = re.compile(r'(?<![^\s(])@(?:"([^"\n]*)|([^\s"]*))\Z')
_CODE = re.compile(r"^ *(```+|~~~+).*?(?:^ *\1|\Z)", re.MULTILINE | re.DOTALL)
_WHOLE_PATH = re.compile(r"""['"]?(?:/[^/\s]+/|[A-Za-z]:\\|file:///)""")
_LONGEST_DROP = 8192
_SOURCE = "source"
_CLOSING = ".,;:!?)'"


class Target(NamedTuple):
    path: Path
    pattern: str | None = None
    """Then `path` is the folder that it starts from."""
    encoding: str | None = None
    keeps_source: bool = False

    def __str__(self) -> str:
        return str(self.path / (self.pattern or ""))


def typed_path(text: str) -> Path:
    """A terminal quotes the path of a file that is dropped on it, or escapes its spaces."""
    text = text.strip()
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        text = text[1:-1]
    elif os.sep == "/":
        text = text.replace("\\ ", " ")
    return _from_home(text)


def target_of(text: str) -> Target:
    """A file that has the very name comes first."""
    if text and os.path.lexists(path := _from_home(text)):
        return Target(path)
    rest, _, ending = text.rpartition(":")
    if rest and ending == _SOURCE:
        return target_of(rest)._replace(keeps_source=True)
    if rest and is_encoding(ending):
        return target_of(rest)._replace(encoding=ending)
    if rest and os.path.isfile(_from_home(rest)):  # noqa: PTH113  (Path's own raises for a long name)
        raise RedkilnError(
            f"There is no encoding {ending!r}.", f"After a colon, give one such as cp1252, or {_SOURCE}."
        )
    parts = _from_home(text).parts
    plain = [*takewhile(lambda part: not _WILDCARD.search(part) or os.path.isdir(_up_to(parts, part)), parts)]  # noqa: PTH112
    if len(plain) == len(parts) or not os.path.isdir(Path(*plain)):  # noqa: PTH112
        raise RedkilnError(f"There is no file or folder {text}.")
    return Target(Path(*plain), "/".join(parts[len(plain) :]))


def targets_in_line(line: str) -> list[Target]:
    """One path, with or without spaces, or else several as a shell would take them."""
    whole: Target | RedkilnError
    try:
        whole = target_of(str(typed_path(_from_uri(line.strip()))))
        if " " not in (whole.pattern or ""):
            return [whole]
    except RedkilnError as failure:
        whole = failure
    try:
        first, *others = (_from_uri(word.strip('"')) for word in shlex.split(line, posix=os.sep == "/"))
        found = target_of(first)
    except (ValueError, RedkilnError):
        if isinstance(whole, RedkilnError):
            raise whole from None
        return [whole]
    return [found, *map(target_of, others)]


def mentions(text: str) -> dict[str, Target | RedkilnError]:
    """Each @path in a message. A word that neither names a file nor looks as if it did, such as @property, is none.

    A folder needs its slash and a code block names nothing, since code has such words as @cache and @Test.
    """
    found: dict[str, Target | RedkilnError] = {}
    for quoted, word in dict.fromkeys(_MENTION.findall(_CODE.sub("", text))):
        name = quoted or _without_closing(word)
        try:
            if name in (".", "./") or re.search(r"\w", name):
                target = target_of(name)
                is_word = not quoted and not re.search(r"[./\\]", name) and target.path.is_dir()
                if not is_word and (not target.pattern or re.search(r"\*[^/]*$", name)):
                    found[name] = target
        except RedkilnError as error:
            if name.startswith(("./", "../", "~/", "/")) or mimetypes.guess_type(name)[0]:
                found[name] = error
    return found


def dropped_mentions(pasted: str, before: str) -> str:
    """A terminal pastes the whole paths of files that are dropped on it. Empty for any other paste.

    In the middle of a message a folder's path is more likely talked about than meant to be read.
    """
    is_apart = not before[-1:].strip() and not before.startswith("/") and before.count("`") % 2 == 0
    if not (is_apart and len(pasted) <= _LONGEST_DROP and _WHOLE_PATH.match(pasted)):
        return ""
    try:
        targets = targets_in_line(pasted)
        if not all(one == Target(one.path) and one.path.is_absolute() for one in targets):
            return ""
        if not all(one.path.is_file() or (one.path.is_dir() and not before.strip()) for one in targets):
            return ""
    except (RedkilnError, OSError):
        return ""
    names = (as_mention(f"{one.path}{os.sep * one.path.is_dir()}") for one in targets)
    text = "".join(name + '"' * (name.count('"') % 2) + " " for name in names)
    return text if list(mentions(text).values()) == targets else ""


def mention_so_far(text: str) -> tuple[int, str] | None:
    """Where the @path at the end of `text` starts, and the path."""
    match = _MENTION_SO_FAR.search(text)
    return (match.start(), match[1] or match[2] or "") if match else None


def as_mention(path: str) -> str:
    """A folder's stays open, for the name of a file in it."""
    is_folder = path.endswith(("/", os.sep))
    return f'@"{path}' + '"' * (not is_folder) if re.search(rf"\s|[{_CLOSING}]$", path) else f"@{path}"


def completions(typed: str) -> list[str]:
    """The paths that `typed` may be the start of, in any letter case. Hidden ones only after a dot."""
    folder, start = os.path.split(typed)
    with suppress(OSError, ValueError), os.scandir(_from_home(folder)) as entries:
        names = [
            entry.name + os.sep * entry.is_dir()
            for entry in entries
            if entry.name.casefold().startswith(start.casefold()) and entry.name.isprintable()
            if start or not entry.name.startswith(".")
        ]
        names.sort(key=lambda name: (not name.startswith(start), name.casefold()))
        return [typed.removesuffix(start) + name for name in names]
    return []


def _without_closing(word: str) -> str:
    """The punctuation of the sentence around it, but not the dots of a folder."""
    word = word.rstrip(_CLOSING[1:])
    return word if word.rpartition("/")[2] in (".", "..") else word.rstrip(_CLOSING)


def _from_uri(text: str) -> str:
    """Some terminals and file managers give a file as a URI."""
    if not text.startswith("file:///"):
        return text
    from urllib.request import url2pathname  # slow to import

    return url2pathname(text.removeprefix("file://"))


def _from_home(text: str) -> Path:
    return Path(os.path.expanduser(text))  # noqa: PTH111  (Path's own raises for an unknown user)


def _up_to(parts: tuple[str, ...], part: str) -> Path:
    return Path(*parts[: parts.index(part) + 1])
