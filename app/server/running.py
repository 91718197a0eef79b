"""A server on a thread of its own, for the command line and the app alike."""

import asyncio
import errno
import socket
import threading
from collections.abc import Callable, Sequence
from typing import Self

import uvicorn

from redkiln.app.server.activity import Served
from redkiln.app.server.answering import Service
from redkiln.app.server.guard import Guard, is_loopback
from redkiln.app.server.models import Models
from redkiln.app.server.routes import build_app
from redkiln.app.session.session import Session
from redkiln.engine.common.errors import RedkilnError, quoted

LOOPBACK = "127.0.0.1"
_IDLE_CONNECTION_S = 120  # longer than clients keep theirs, so that none sends a request into one that is closing
_LAST_WORDS_S = 2


class Server:
    """It takes its port as it is made, so that a taken one is reported before a model loads."""

    def __init__(
        self,
        served: Callable[[], Session],
        port: int,
        host: str = LOOPBACK,
        key: str | None = None,
        origins: Sequence[str] = (),
        report: Callable[[Served], None] = lambda _: None,
    ) -> None:
        """`report` is called, on the server's thread, as each request ends."""
        if not key and not is_loopback(host):
            fix = "Set REDKILN_API_KEY or --api-key to a long secret, and give it to your clients."
            raise RedkilnError(f"Other machines could reach {quoted(host)}, so it needs a key.", fix)
        if not key and "*" in origins:
            raise RedkilnError("Every web page could use the server, so it needs a key.", "Name the page's origin.")
        self._socket = _listening(host, port)
        address, self.port = self._socket.getsockname()[:2]
        address = {"0.0.0.0": LOOPBACK, "::": "::1"}.get(address, address)
        self.url = f"http://[{address}]:{self.port}" if ":" in address else f"http://{address}:{self.port}"
        self._service = Service(Models(served), report)
        app = Guard(build_app(self._service), key, origins)
        # No log: an access log or a traceback may hold a client's words.
        self._uvicorn = uvicorn.Server(
            uvicorn.Config(
                app,
                http="h11",
                ws="none",
                lifespan="off",
                log_config=None,
                log_level="critical",
                access_log=False,
                proxy_headers=False,
                timeout_keep_alive=_IDLE_CONNECTION_S,
                timeout_graceful_shutdown=_LAST_WORDS_S,
            )
        )
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve()), daemon=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    @property
    def requests(self) -> list[Served]:
        """The latest last."""
        return list(self._service.requests)

    @property
    def is_paused(self) -> bool:
        return self._service.is_paused

    def start(self) -> Self:
        self._service.marker.put()
        self._service.models.note_contexts()
        self._thread.start()
        return self

    def close(self) -> None:
        """Clients are told that the server is stopping. The served session stays as it is."""
        self._service.is_stopping = True
        if self._thread.is_alive():
            self._thread.join()
        self._socket.close()
        self._service.models.unload(served_too=False)
        self._service.marker.remove()

    async def _serve(self) -> None:
        pausing = asyncio.create_task(self._service.make_way_for_measurements())
        serving = asyncio.create_task(self._uvicorn.serve([self._socket]))
        while not (self._service.is_stopping or serving.done()):
            await asyncio.sleep(0.1)
        pausing.cancel()
        await self._service.drain(0)
        self._uvicorn.should_exit = True
        await serving


def _listening(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except (OSError, TypeError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            fix = "Quit that program, or choose another port with --port or the setting serve_port."
            raise RedkilnError(f"Another program uses port {port}.", fix) from error
        cause = f"The server cannot listen on {quoted(host)}, port {port}: {getattr(error, 'strerror', error)}."
        raise RedkilnError(cause, "Give one of this PC's own addresses, and a port above 1023.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or a token would wait for the next
    return listener
