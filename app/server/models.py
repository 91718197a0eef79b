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

_BUILT_IN = re.compile(r"|default|redkiln|(\w+/)?(claude-|gpt-\d|chatgpt-|codex-|o\d(-|$)|text-davinci-)[\w.:\[\]-]*")
"""Names that clients send when nobody chose one."""


class Models:
    def __init__(self, served: Callable[[], Session]) -> None:
        """`served` gives the session that the server was started for. In the app, that is the chat's."""
        self._served = served
        self._other: Session | None = None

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
        if not (self._other and self._other.model and self._other.model.path == model.path):
            if self._other:
                self._other.close()
            self._other = Session(model, served.command_line, served.start, "lends")
        return self._other

    def names(self) -> list[str]:
        return [one["id"] for one in self.listing()]

    def listing(self) -> list[Json]:
        """The served model comes first, since many clients take that one."""
        served = self._served().model
        entries = (one for one in take_stock().entries if one.is_available and not one.is_helper and one.is_for_chat)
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
        """None unless that model is loaded."""
        for session in filter(None, (self._served(), self._other)):
            if session.model and session.model.path == path and (loaded := session.loaded):
                return loaded.settings.context
        return None

    def unload(self, served_too: bool) -> None:
        for session in filter(None, (self._other, self._served() if served_too else None)):
            session.close()
