"""What was typed and not sent. It is kept on disk, and the next start offers it again."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from redkiln.app.chat.attachments import Attachment
from redkiln.engine.common.errors import RedkilnError, from_os_error
from redkiln.engine.common.paths import data_dir
from redkiln.engine.common.storage import read_record, write_record
from redkiln.engine.common.units import GIB

if TYPE_CHECKING:
    from filelock import BaseFileLock

_FORMAT_VERSION = 1


class Draft(msgspec.Struct, frozen=True):
    text: str = ""
    attachments: tuple[Attachment, ...] = ()
    format_version: int = _FORMAT_VERSION

    def __bool__(self) -> bool:
        return bool(self.text.strip() or self.attachments)


class DraftFile:
    """One window's. It holds its file's lock until it closes, so no other window takes a draft that is being typed."""

    def __init__(self) -> None:
        self._folder = data_dir() / "drafts"
        self._held: tuple[Path, BaseFileLock] | None = None
        self._busy = threading.Lock()
        self._is_closed = False
        self.saved = Draft()

    def take_up(self) -> Draft:
        """The latest that a closed window left, if any. Call it before the first `save`."""
        with self._busy, _explained("read"):
            left = [path for path in self._folder.glob("*.json") if path.stem.isdecimal()]
            for path in sorted(left, key=lambda path: -path.stat().st_mtime):
                if not self._is_closed and self._hold(path):
                    try:
                        self.saved = read_record(path, Draft, _FORMAT_VERSION, limit=GIB)
                    except BaseException:
                        self._let_go()  # so that the file is left as it is
                        raise
                    break
            return self.saved

    def save(self, draft: Draft) -> None:
        with self._busy, _explained("saved"):
            if draft == self.saved or self._is_closed:
                return
            if draft:
                write_record(self._own_path(), draft)
            elif self._held:
                self._held[0].unlink(missing_ok=True)
            self.saved = draft

    def close(self) -> None:
        with self._busy:
            self._is_closed = True
            self._let_go()

    def _own_path(self) -> Path:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        paths = (self._folder / f"{number}.json" for number in count(1))
        while not self._held:
            if self._hold(path := next(paths)) and path.exists():
                self._let_go()
        return self._held[0]

    def _hold(self, path: Path) -> bool:
        from filelock import FileLock, Timeout  # slow to import, and most starts find no draft

        lock = FileLock(path.with_suffix(".lock"), thread_local=False)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            return False
        self._held = path, lock
        return True

    def _let_go(self) -> None:
        if self._held:
            self._held[1].release()
            self._held = None


@contextmanager
def _explained(verb: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RedkilnError(f"The unsent draft cannot be {verb}: {from_os_error(error)}") from error
