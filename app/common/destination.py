"""Saving to a path that a user names. Whatever is there already may be their only copy."""

import os
import stat
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.common.storage import replacing

_ANOTHER_NAME = "Save under another name."


class AlreadyThere(RedkilnError):
    """A screen can catch this to ask, and then try again with `force`."""

    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} exists already.", "Choose another name, or add --force to replace it.")


class Destination:
    """Make one before the work starts: it raises at once for a path that `write` would refuse.

    `force` allows a file to be replaced, but never a model, a read-only file, or one of the job's `inputs`.
    """

    def __init__(self, path: Path, force: bool = False, inputs: Iterable[Path] = ()) -> None:
        self.path = Path(os.path.expanduser(path))  # noqa: PTH111  (Path's own raises for an unknown user)
        self._force, self._inputs = force, tuple(inputs)
        self._check()

    def write(self, text: str) -> None:
        """As UTF-8. It checks again, as a file may have appeared during the work."""
        data, found = text.encode(errors="replace"), self._check()
        try:
            if found is None:
                _create(self._target, data)
            elif (descriptor := _own_output(found)) is not None:
                sys.stdout.flush()
                with os.fdopen(descriptor, "wb", closefd=False) as stream:
                    stream.write(data)
            elif not stat.S_ISREG(found.st_mode):
                self.path.write_bytes(data)
            elif _is_replaceable(self._target, found):
                with replacing(self._target) as aside:
                    aside.write_bytes(data)
            else:
                _overwrite(self.path, data, found.st_size)
        except FileExistsError as error:
            raise AlreadyThere(self.path) from error
        except OSError as error:
            raise self._refusal(error.strerror or str(error)) from error
        self._force = True  # what is there now is ours

    @property
    def _target(self) -> Path:
        return Path(os.path.realpath(self.path))

    def _check(self) -> os.stat_result | None:
        """What the path leads to, if anything."""
        try:
            found = self.path.stat()
        except FileNotFoundError:
            if not (folder := self._target.parent).is_dir():
                raise self._refusal(f"there is no folder {folder}") from None
            if not os.access(folder, os.W_OK):
                raise self._refusal(f"the folder {folder} is read-only") from None
            return None
        except (OSError, ValueError) as error:
            raise self._refusal(getattr(error, "strerror", None) or str(error)) from error
        if _own_output(found) is not None and not self._is_input():
            return found
        if stat.S_ISDIR(found.st_mode):
            raise self._refusal("it is a folder", "Name a file in it.")
        if stat.S_ISBLK(found.st_mode) or stat.S_ISSOCK(found.st_mode):
            raise self._refusal("it is a drive or a socket")
        if stat.S_ISREG(found.st_mode):
            self._check_file(found)
        return found

    def _check_file(self, found: os.stat_result) -> None:
        if self._is_input():
            raise self._refusal("that is what this command reads")
        with suppress(OSError), self.path.open("rb") as file:
            if file.read(4) == b"GGUF":
                raise self._refusal("it is a model")
        if found.st_size and not self._force:  # an empty one, such as mktemp makes, has nothing to lose
            raise AlreadyThere(self.path)
        # Root passes the first test whatever the mode says.
        if not os.access(self.path, os.W_OK) or not found.st_mode & 0o222:
            raise self._refusal("it is read-only")

    def _is_input(self) -> bool:
        return any(one.exists() and self.path.samefile(one) for one in self._inputs)

    def _refusal(self, why: str, fix: str = _ANOTHER_NAME) -> RedkilnError:
        return RedkilnError(f"Cannot save as {self.path}: {why}.", fix)


def _own_output(found: os.stat_result) -> int | None:
    """/dev/stdout may lead to a log that the shell is appending to."""
    for descriptor in (1, 2):
        with suppress(OSError):
            if found.st_ino and os.path.samestat(found, os.fstat(descriptor)):
                return descriptor
    return None


def _is_replaceable(target: Path, found: os.stat_result) -> bool:
    """A new file in its place would lose its other names and its owner, and be unseen by whoever holds it open."""
    is_ours = sys.platform == "win32" or (found.st_uid, found.st_gid) == (os.geteuid(), os.getegid())
    return is_ours and found.st_size > 0 and found.st_nlink == 1 and os.access(target.parent, os.W_OK)


def _create(path: Path, data: bytes) -> None:
    file = path.open("xb")
    try:
        with file:
            file.write(data)
    except BaseException:
        path.unlink()
        raise


def _overwrite(path: Path, data: bytes, old_size: int) -> None:
    """The file grows first, so that a full disk is met before any old byte is lost."""
    try:
        with path.open("ab") as file:
            file.write(data[old_size:])
    except OSError:
        os.truncate(path, old_size)
        raise
    with path.open("r+b") as file:
        file.write(data)
        file.truncate()
