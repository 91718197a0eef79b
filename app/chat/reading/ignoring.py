"""Git's rules for what is no part of a project."""

import io
import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from dulwich.ignore import Pattern, read_ignore_patterns
from dulwich.wildmatch import MalformedPattern

from redkiln.engine.common.user_files import NotText, WrongEncoding, decode_text

_GIT_PATIENCE_S = 5


class _File(NamedTuple):
    folder: Path
    patterns: list[Pattern]


class IgnoreRules(NamedTuple):
    files: tuple[_File, ...] = ()
    """Later ones win."""

    @classmethod
    def above(cls, folder: Path) -> "IgnoreRules":
        """What its repository says of `folder`, before the folder's own .gitignore."""
        chain = [folder, *folder.parents]
        if not (root := next((one for one in chain if (one / ".git").exists()), None)):
            return cls()
        rules = cls()._with(root, _users_own(root))
        for parent in reversed(chain[1 : chain.index(root) + 1]):
            rules = rules.inside(parent)
        return rules

    def inside(self, folder: Path) -> "IgnoreRules":
        rules = self._with(folder, folder / ".git" / "info" / "exclude")
        return rules._with(folder, folder / ".gitignore")

    def ignores(self, path: Path, is_folder: bool) -> bool:
        for folder, patterns in reversed(self.files):
            name = os.fsencode(folded(path.relative_to(folder).as_posix()))
            if last := next((one for one in reversed(patterns) if one.matches(name, is_folder)), None):
                return last.is_exclude
        return False

    def _with(self, folder: Path, path: Path) -> "IgnoreRules":
        """One that cannot be read is an error, since it may name a secret."""
        if not path.is_file():
            return self
        try:
            text = decode_text(data := path.read_bytes(), str(path))
        except (WrongEncoding, NotText):  # Git compares bytes
            text = os.fsdecode(data.replace(b"\0", b"")) if os.name == "posix" else data.decode(errors="replace")
        return IgnoreRules((*self.files, _File(folder, list(patterns_in(text)))))


def folded(name: str) -> str:
    """Letter case counts where it does in the system's file names."""
    return name.lower() if os.name == "nt" else name


def patterns_in(text: str) -> Iterator[Pattern]:
    lines = "\n".join(folded(text).splitlines())
    for line in read_ignore_patterns(io.BytesIO(os.fsencode(lines))):
        with suppress(MalformedPattern):  # Git skips such a line too
            yield Pattern(line)


def _users_own(root: Path) -> Path:
    """The rules that the user keeps for all repositories."""
    usual = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "git", "ignore")
    named = ""
    if git := shutil.which("git"):
        with suppress(OSError, subprocess.SubprocessError):
            command = [git, "-C", str(root), "config", "--path", "--get", "core.excludesFile"]
            done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_GIT_PATIENCE_S)
            named = os.fsdecode(done.stdout).strip()
    return root / named if named else usual
