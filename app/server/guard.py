"""Who may ask. Any web page can post to a loopback port, or have its own name resolve to one."""

import ipaddress
import re
import secrets
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from redkiln.app.server.errors import ApiError
from redkiln.engine.common.errors import quoted

_DESKTOP_APPS = r"(app|tauri|vscode-file|vscode-webview)://[\w.-]*"
"""Origins that no web page can have."""
_OPEN_PATHS = ("/health", "/v1/health")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class Guard:
    def __init__(self, app: ASGIApp, key: str | None, origins: Sequence[str]) -> None:
        self._app, self._key = app, key
        self._cors = CORSMiddleware(
            self._with_key,
            allow_origins=[origin.rstrip("/") for origin in origins],
            allow_origin_regex=_DESKTOP_APPS,
            allow_methods=["*"],
            allow_headers=["*"],
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = self._stranger(Headers(scope=scope))
        await (error.response(scope["path"]) if error else self._cors)(scope, receive, send)

    def _stranger(self, headers: Headers) -> ApiError | None:
        host = re.sub(r":\d*$", "", headers.get("host", "")).strip("[]")
        # With a key, the server may have any name: a page that borrows one does not know the key.
        if not self._key and not is_loopback(host):
            return ApiError(403, f"The host {quoted(host)} is not this PC. Use 127.0.0.1, or serve with --api-key.")
        if "origin" in headers and not self._cors.is_allowed_origin(origin := headers["origin"]):
            return ApiError(403, f"Pages from {quoted(origin)} may not use this server. See --allow-origin.")
        return None

    async def _with_key(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, app = Headers(scope=scope), self._app
        given = headers.get("authorization", "").partition(" ")[2].strip(), headers.get("x-api-key", "")
        if (key := self._key) and scope["path"] not in _OPEN_PATHS:
            is_known = any(secrets.compare_digest(one.encode("latin-1"), key.encode()) for one in given)
            error = ApiError(401, "The API key is missing or wrong.", "invalid_api_key")
            app = app if is_known else error.response(scope["path"])
        await app(scope, receive, send)
