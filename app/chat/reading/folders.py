"""Which files of a folder go with it. Nothing that may be a secret does, unless it is named by itself."""

import os
import re
import stat
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath

from redkiln.app.chat.attachments import some_of
from redkiln.app.chat.reading.ignoring import IgnoreRules, folded, patterns_in
from redkiln.engine.api import images
from redkiln.engine.common.errors import RedkilnError

MOST_FILES, MOST_ENTRIES = 1000, 20_000
SECRET = "may hold secrets"
NARROW_IT = "Name a smaller folder, or a pattern such as src/**/*.py."
_SECRET_NAME = re.compile(
    r".*\.(env|pem|key|p12|pfx|ppk|jks|keystore|kdbx|ovpn|tfstate|tfvars)(\.(bak|backup|old|local|txt|json))?"
    r"|id_(rsa|dsa|ecdsa|ed25519).*|_netrc|kubeconfig|secrets\.\w+"
    r"|(.*[-_. ])?(secrets?|credentials?|passwords?|api[-_]?keys?|service[-_]?account)"
    r"(([-_. ].*)?\.(json|ya?ml|toml|ini|cfg|conf|txt|csv|xml|properties))?|token(\.(txt|json))?",
    re.IGNORECASE,
)
_PRIVATE_KEY = re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(\s|\\n)+[\w+/]")
_INSTALLED = ("node_modules", "__pycache__", "site-packages")


def holds_private_key(text: str) -> bool:
    return bool(_PRIVATE_KEY.search(text))


class LeftOut:
    def __init__(self) -> None:
        self._names: defaultdict[str, list[str]] = defaultdict(list)

    def add(self, reason: str, name: str) -> None:
        self._names[reason].append(name)

    def __str__(self) -> str:
        return "; ".join(f"{some_of(names, 3)} ({reason})" for reason, names in self._names.items())


class Walk:
    def __init__(self, folder: Path, pattern: str | None, check_stop: Callable[[], None]) -> None:
        self._root, self._check_stop = folder.resolve(), check_stop
        self._title = str(folder / (pattern or ""))
        self._wanted = list(patterns_in(f"/{pattern}")) if pattern else None
        self._depth = pattern.count("/") if pattern and "**" not in pattern else None
        self._entries = 0
        self.left_out = LeftOut()

    def names(self) -> list[str]:
        """From the folder on, with each folder's files before its subfolders."""
        names = []
        for name in self._walk():
            names.append(name)
            if len(names) > MOST_FILES:
                raise RedkilnError(f"{self._title} has too many files: the limit is {MOST_FILES:,}.", NARROW_IT)
        return names

    def _walk(self) -> Iterator[str]:
        waiting = [(self._root, "", IgnoreRules.above(self._root))]
        while waiting:
            folder, prefix, rules = waiting.pop()
            try:
                entries = self._list(folder)
            except PermissionError:
                if not prefix:
                    raise
                self.left_out.add("not readable", prefix)
                continue
            rules, below = rules.inside(folder), []
            for entry in entries:
                name, is_folder = prefix + entry.name, entry.is_dir(follow_symlinks=False)
                if not self._is_wanted(name, is_folder) or entry.name == ".git":
                    continue
                if reason := self._reason_against(entry, is_folder, rules):
                    self.left_out.add(reason, name + "/" * is_folder)
                elif is_folder:
                    below.append((Path(entry), f"{name}/", rules))
                else:
                    yield name
            waiting += reversed(below)

    def _list(self, folder: Path) -> list[os.DirEntry[str]]:
        self._check_stop()
        entries = []
        with os.scandir(folder) as listing:
            for entry in listing:
                entries.append(entry)
                if self._entries + len(entries) > MOST_ENTRIES:
                    cause = f"{self._title} is too large to search: the limit is {MOST_ENTRIES:,} files and folders."
                    raise RedkilnError(cause, NARROW_IT)
        self._entries += len(entries)
        return sorted(entries, key=lambda entry: entry.name)

    def _is_wanted(self, name: str, is_folder: bool) -> bool:
        if is_folder:
            return self._depth is None or name.count("/") < self._depth
        if self._wanted is None:
            return True
        # A pattern that names a folder takes all that is in it.
        path = PurePosixPath(folded(name))
        return any(
            one.matches(os.fsencode(part), part != path) for one in self._wanted for part in (path, *path.parents[:-1])
        )

    def _reason_against(self, entry: os.DirEntry[str], is_folder: bool, rules: IgnoreRules) -> str:
        path, status = Path(entry), entry.stat(follow_symlinks=False)
        if entry.name.startswith(".") or getattr(status, "st_file_attributes", 0) & stat.FILE_ATTRIBUTE_HIDDEN:
            return "hidden"
        if rules.ignores(path, is_folder):
            return "ignored by Git"
        if entry.is_symlink() or (is_folder and path.resolve() != path):  # or a junction, on Windows
            return "link"
        if _SECRET_NAME.fullmatch(entry.name):
            return SECRET
        if is_folder:
            is_installed = entry.name in _INSTALLED or os.path.exists(path / "pyvenv.cfg")  # noqa: PTH110  (never raises)
            return "installed packages" * is_installed
        if not stat.S_ISREG(status.st_mode):  # reading a pipe or a device might never end
            return "not a file"
        return "image" * (self._wanted is None and path.suffix.lower() in images.SUFFIXES)
