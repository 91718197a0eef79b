"""Which model a request's `model` means. It is only ever compared with names: never opened, never downloaded."""

import re
from collections.abc import Callable
from pathlib import Path

from redkiln.app.library.local.inventory import take_stock
from redkiln.app.library.local.known import Unavailable
from redkiln.app.library.local.store import LocalModel, spellings
from redkiln.app.library.local.suitability import require_chat_model
from redkiln.app.server.errors import ApiError, Json
from redkiln.app.session.session import Session
from redkiln.engine.common.errors import quoted

_BUILT_IN = re.compile(r"|default|redkiln|(\w+/)?(claude-|gpt-\d|chatgpt-|codex-|o\d(-|$)|davinci-)[\w.:\[\]-]*")
"""Names that clients send when nobody chose one."""


class Models:
    def __init__(self, served: Callable[[], Session]) -> None:
        """`served` gives the session that the server was started for. In the app, that is the chat's."""
        self._served = served
        self._others: dict[str, Session] = {}
        self._contexts: dict[str, int | None] = {}

    def find(self, name: str) -> LocalModel:
        served = self._served().model
        if served and name.lower() in (*spellings(served.name.lower()), served.path.lower()):
            return served
        if name and (entry := take_stock().find(name)):
            if not entry.is_available:
                raise Unavailable(entry.model)
            require_chat_model(model := LocalModel(entry.model.name, entry.model.path, entry.model.bytes))
            return model
        if not _BUILT_IN.fullmatch(name.lower()):
            names = ", ".join(self.names()[:20])
            message = f"There is no model {quoted(name)} on this PC, and a request downloads none. Use one of: {names}."
            raise ApiError(404, message, "model_not_found", "model")
        if not served:
            raise ApiError(503, "The model is not on this PC yet. Try again shortly.", "loading")
        return served

    def session_for(self, model: LocalModel) -> Session:
        served = self._served()
        if served.model and served.model.path == model.path:
            return served
        if model.path not in self._others:
            self._others[model.path] = Session(model, served.command_line, served.start, "lends")
        return self._others[model.path]

    def names(self) -> list[str]:
        return [one["id"] for one in self.listing()]

    def listing(self) -> list[Json]:
        """The served model comes first, since many clients take that one."""
        served = self._served().model
        entries = (one for one in take_stock().entries if one.can_chat_now)
        paths = {served.name: served.path} if served else {}
        for entry in entries:
            paths.setdefault(entry.model.name, entry.model.path)
        return [self.described(name, path) for name, path in paths.items()]

    def described(self, name: str, path: str) -> Json:
        """With OpenAI's keys, Anthropic's, and llama-server's for the context."""
        file, context = Path(path), self.context_of(path)
        created = int(file.stat().st_mtime) if file.exists() else 0
        entry = {"id": name, "object": "model", "created": created, "owned_by": "redkiln"}
        entry |= {"type": "model", "display_name": name}
        return entry | ({"context_length": context, "meta": {"n_ctx": context}} if context else {})

    def context_of(self, path: str) -> int | None:
        """At that model's latest load."""
        self.note_contexts()
        return self._contexts.get(path)

    def note_contexts(self) -> None:
        for session in self._sessions():
            if session.model and (loaded := session.loaded):
                self._contexts[session.model.path] = loaded.settings.context

    @property
    def is_busy(self) -> bool:
        return any(session.is_busy for session in self._sessions())

    def unload(self, served_too: bool) -> None:
        for session in self._sessions() if served_too else list(self._others.values()):
            session.close()

    def _sessions(self) -> list[Session]:
        return [*self._others.values(), self._served()]
