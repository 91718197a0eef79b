"""The SQLite file that holds the chats, and its failures in plain words."""

import shutil
import sqlite3
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import msgspec

from redkiln.app.chat.schema import SCHEMA_VERSION, migrate, read_as_current
from redkiln.engine.common.errors import RedkilnError, from_os_error
from redkiln.engine.common.storage import check_version
from redkiln.engine.common.units import MIB

_DAMAGE_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
_NO_SIDE_FILES = (sqlite3.SQLITE_READONLY, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_FULL)


class _Damaged(Exception):
    pass


def _snapshot(path: Path, options: str, stack: ExitStack) -> sqlite3.Connection:
    """It reads the same whatever is written meanwhile."""
    connection = sqlite3.connect(f"{path.absolute().as_uri()}?{options}", uri=True, isolation_level=None)
    stack.callback(connection.close)
    connection.execute("PRAGMA temp_store = MEMORY")
    connection.execute("BEGIN")
    connection.execute("PRAGMA user_version").fetchone()
    return connection


class Database:
    """For any thread. A read never waits for a write, and the first write makes or migrates the file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._writer: sqlite3.Connection | None = None
        self._write_lock = threading.RLock()

    @contextmanager
    def reading(self) -> Iterator[sqlite3.Connection]:
        with self._explained("read"), ExitStack() as stack:
            yield self._open_to_read(stack)

    @contextmanager
    def writing(self, durable: bool = True) -> Iterator[sqlite3.Connection]:
        """One transaction. Any outlasts the process; a durable one also outlasts a power cut."""
        with self._write_lock, self._explained("saved"):
            try:
                self._writer = writer = self._writer or self._open_to_write()
                writer.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
                with writer:
                    writer.execute("BEGIN IMMEDIATE")
                    migrate(writer, self._version(writer))
                    yield writer
            except sqlite3.Error:
                self.close()  # so that the next write checks the file again
                raise

    def erase_deleted(self) -> None:
        """Deleted words stay in the search index, in the gaps of pages and in the log, until each is written anew."""
        with self._write_lock:
            with self.writing() as writer:
                writer.execute("INSERT INTO words (words) VALUES ('optimize')")
            with self._explained("saved"):
                writer.execute("VACUUM")
                if writer.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                    raise RedkilnError(f"Another program is reading {self.path}.")

    def prepare(self) -> None:
        """Do now what the first write would have to wait for."""
        with self._write_lock, self._explained("saved"):
            if self.path.exists():
                self._writer = self._writer or self._open_to_write()

    def check(self) -> None:
        """Read every page. SQLite alone would go on writing to a file whose damage it has not come across."""
        with self.reading() as connection:
            if (verdict := connection.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
                raise _Damaged(verdict.splitlines()[-1])

    def close(self) -> None:
        with self._write_lock:
            if self._writer:
                self._writer.close()
                self._writer = None

    def _open_to_read(self, stack: ExitStack) -> sqlite3.Connection:
        if self.path.exists():
            try:
                connection = _snapshot(self.path, "mode=ro", stack)
            except sqlite3.Error as error:
                if error.sqlite_errorcode & 0xFF not in _NO_SIDE_FILES:
                    raise
                connection = self._open_without_writing(stack)
            if version := self._version(connection):
                read_as_current(connection, version)
                return connection
        empty = stack.enter_context(closing(sqlite3.connect(":memory:")))
        migrate(empty, 0)
        return empty

    def _open_without_writing(self, stack: ExitStack) -> sqlite3.Connection:
        """Even to read, SQLite makes files beside this one, which a read-only folder or a full disk does not allow."""
        path = self.path.resolve()
        log = path.with_name(f"{path.name}-wal")
        if not (log.exists() and log.stat().st_size):
            return _snapshot(path, "immutable=1", stack)
        # That way would miss the latest writes.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for file in (path, log):
            shutil.copyfile(file, folder / file.name)
        return _snapshot(folder / path.name, "mode=ro", stack)

    def _open_to_write(self) -> sqlite3.Connection:
        self.check()
        self.path.parent.mkdir(parents=True, exist_ok=True)
        if not self.path.exists():
            self.path.touch(mode=0o600)
        connection = sqlite3.connect(self.path, isolation_level=None, check_same_thread=False)
        try:
            for pragma in ("journal_mode = WAL", "foreign_keys = ON", "secure_delete = ON"):
                connection.execute(f"PRAGMA {pragma}")
        except sqlite3.Error:
            connection.close()
            raise
        return connection

    def _version(self, connection: sqlite3.Connection) -> int:
        version: int = connection.execute("PRAGMA user_version").fetchone()[0]
        check_version(self.path, version, SCHEMA_VERSION)
        if version < 1 and connection.execute("SELECT 1 FROM sqlite_master").fetchone():
            raise _Damaged("it holds another program's tables")
        return max(version, 0)

    @contextmanager
    def _explained(self, verb: str) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, _Damaged, msgspec.DecodeError, UnicodeError, OSError) as error:
            raise self._explain(error, f"Chats cannot be {verb}") from error

    def _explain(self, error: Exception, effect: str) -> RedkilnError:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if isinstance(error, UnicodeEncodeError):
            return RedkilnError(f"{effect}: {error.object[:80]!a} holds bytes that are not text.")
        if code in _DAMAGE_CODES or isinstance(error, _Damaged | msgspec.DecodeError | UnicodeDecodeError):
            fix = f"It is left as it is. Restore it from a backup, or move {self.path.name}* away to start anew."
            return RedkilnError(f"{self.path} is damaged: {error}.", fix)
        if code == sqlite3.SQLITE_BUSY:
            return RedkilnError(f"{effect}: another program has locked {self.path}.", "Close it, then try again.")
        if code == sqlite3.SQLITE_FULL or self._is_disk_full():
            fix = "Free some space. What was saved before is unharmed."
            return RedkilnError(f"{effect}: the disk that holds {self.path} is full.", fix)
        cause = from_os_error(error).cause if isinstance(error, OSError) else f"{self.path}: {error}."
        return RedkilnError(f"{effect}: {cause}", "Check the file's and its folder's permissions, and the disk.")

    def _is_disk_full(self) -> bool:
        # With no room for its side files, SQLite reports only an I/O error.
        with suppress(OSError):
            return shutil.disk_usage(next(filter(Path.exists, self.path.absolute().parents))).free < MIB
        return False
