"""One model for all of a user's redkilns: its holder lends the worker over a Unix socket or a Windows named pipe.

A note that only the user can read gives the channel's address and key. Each job has a connection of its own.
"""

import os
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Listener, answer_challenge, deliver_challenge
from pathlib import Path
from typing import Any

import msgspec
import psutil

from redkiln.app.library.local.store import LocalModel
from redkiln.engine.api.events import Event, Loaded
from redkiln.engine.api.messages import Completion, Request
from redkiln.engine.common.errors import EngineFailure, RedkilnError, Stopped
from redkiln.engine.common.paths import data_dir
from redkiln.engine.common.storage import read_record, replacing
from redkiln.engine.settings import Overrides, Settings, parse_settings, without_sampling
from redkiln.engine.worker.client import error_for
from redkiln.engine.worker.messages import Cancel, CountTokens, Done, Failed, ModelJob, encode, response_decoder
from redkiln.engine.worker.serving import explain

Run = Callable[[ModelJob, None, threading.Event], Iterator[Event]]
_FORMAT_VERSION = 1
_POLL_S, _PATIENCE_S = 0.05, 10.0
_BROKEN = (OSError, EOFError, AuthenticationError)
# A job that measures or adjusts would change the model under its holder.
_jobs = msgspec.json.Decoder(tuple[int, Request | Completion | CountTokens])


class _Note(msgspec.Struct, frozen=True):
    address: str
    key: bytes
    path: str
    asked: Settings
    loaded: Loaded
    app_pid: int
    worker_pid: int
    format_version: int = _FORMAT_VERSION


def _note_path() -> Path:
    return data_dir() / "channel.json"


class Lender:
    """Runs other processes' jobs, until it is closed."""

    def __init__(self, model: LocalModel, asked: Settings, loaded: Loaded, worker_pid: int, run: Run) -> None:
        self._run, self._path, self._is_closed = run, _note_path(), False
        self._listener = Listener(backlog=16)  # on Unix, in a folder that only the user can enter
        address, key = str(self._listener.address), secrets.token_bytes()
        self._note = _Note(address, key, os.path.realpath(model.path), asked, loaded, os.getpid(), worker_pid)
        with replacing(self._path) as aside:
            aside.touch(0o600)
            aside.write_bytes(msgspec.json.encode(self._note))
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        with suppress(OSError, RedkilnError):  # after a crash of our worker, the note may be another holder's
            if read_record(self._path, _Note, _FORMAT_VERSION).key == self._note.key:
                self._path.unlink()
        with suppress(OSError):  # nothing else wakes `accept`
            Client(self._note.address).close()

    def _accept(self) -> None:
        with suppress(OSError), self._listener:
            while not self._is_closed:
                threading.Thread(target=self._answer, args=(self._listener.accept(),), daemon=True).start()

    def _answer(self, connection: Any) -> None:
        with suppress(*_BROKEN), connection:
            deliver_challenge(connection, self._note.key)
            answer_challenge(connection, self._note.key)
            line, enough = connection.recv_bytes(), threading.Event()
            last: Event = Done()
            try:
                # Read to its end even if the borrower has left, since a job that is abandoned may cost the worker.
                for event in self._run(_jobs.decode(line)[1], None, enough):
                    try:
                        if connection.poll():  # a cancel, or the connection's end
                            enough.set()
                        connection.send_bytes(encode(0, event))
                    except OSError:
                        enough.set()
            except msgspec.DecodeError as error:
                last = Failed(f"The redkiln that holds the model cannot run this job: {error}.", "Quit it.")
            except RedkilnError as error:
                last = _holder_left() if self._is_closed else explain(error)
            connection.send_bytes(encode(0, last))


class Borrowed:
    """Another process's worker."""

    def __init__(self, note: _Note) -> None:
        self._note, self._process = note, psutil.Process(note.worker_pid)
        self.pid = note.worker_pid
        remark = f"The model is shared with the redkiln that loaded it (process {note.app_pid})."
        self.loaded = msgspec.structs.replace(note.loaded, notes=(*note.loaded.notes, remark))

    @property
    def alive(self) -> bool:
        with suppress(psutil.Error):
            return self._process.is_running() and self._process.status() != psutil.STATUS_ZOMBIE
        return False

    def run(self, job: ModelJob, stop: threading.Event | None, enough: threading.Event | None) -> Iterator[Event]:
        """As `Worker.run`, but it never ends the worker."""
        try:
            with _connect(self._note) as connection:
                connection.send_bytes(encode(0, job))
                yield from _follow(connection, stop or threading.Event(), enough or threading.Event())
        except _BROKEN as error:
            raise error_for(_holder_left()) from error


def borrow(model: LocalModel, command_line: Overrides) -> Borrowed | None:
    """The worker that already holds this model, if there is one."""
    try:
        note = read_record(_note_path(), _Note, _FORMAT_VERSION)
        borrowed = Borrowed(note)
    except (OSError, RedkilnError, psutil.Error):  # the note is missing, or its writer was killed
        return None
    if note.path != os.path.realpath(model.path) or not borrowed.alive:
        return None
    try:
        _connect(note).close()
    except _BROKEN:
        return None
    wanted, usual = parse_settings(without_sampling(command_line)), parse_settings()
    for key in wanted.__struct_fields__:
        value, held = getattr(wanted, key), getattr(note.loaded.settings, key)
        if value not in (held, getattr(note.asked, key), getattr(usual, key)):
            cause = f"Another redkiln (process {note.app_pid}) holds this model with {key}={held}, not {value}."
            raise RedkilnError(cause, "Leave that setting out, or unload the model there.")
    return borrowed


def _connect(note: _Note) -> Any:
    connection = Client(note.address)
    if not connection.poll(_PATIENCE_S):
        connection.close()
        fix = "If it was suspended, let it go on or quit it."
        raise EngineFailure(f"The redkiln that holds the model (process {note.app_pid}) does not answer.", fix)
    answer_challenge(connection, note.key)
    deliver_challenge(connection, note.key)
    return connection


def _follow(connection: Any, stop: threading.Event, enough: threading.Event) -> Iterator[Event]:
    has_begun, cancelled_at = False, None
    while True:
        if cancelled_at is None and (stop.is_set() or enough.is_set()):
            cancelled_at = time.monotonic()
            with suppress(OSError):  # the reply has just ended
                connection.send_bytes(encode(0, Cancel()))
        if not connection.poll(_POLL_S):
            if cancelled_at and stop.is_set() and (not has_begun or time.monotonic() - cancelled_at > _PATIENCE_S):
                raise Stopped
            continue
        _, message = response_decoder.decode(connection.recv_bytes())
        if isinstance(message, Failed):
            raise error_for(message)
        if isinstance(message, Done):
            return
        has_begun = True
        yield message


def _holder_left() -> Failed:
    return Failed("The redkiln that held the model has closed it.", "Try again to load it here.", engine_failed=True)
