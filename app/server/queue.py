"""Whose request runs next. Clients take turns, so that an agent's ten requests do not hold up an editor's one."""

import asyncio
from collections import deque

from redkiln.app.server.errors import ApiError

MOST_WAITING = 64
Ticket = asyncio.Future[None]


class FairQueue:
    """For the event loop's thread alone."""

    def __init__(self) -> None:
        self._waiting: dict[str, deque[Ticket]] = {}
        """The client whose turn is next comes first."""
        self._running: tuple[str, Ticket] | None = None

    @property
    def is_idle(self) -> bool:
        return self._running is None

    def join(self, client: str) -> Ticket:
        """The ticket is done when its turn has come. It must `leave`, whether that came or not."""
        if sum(map(len, self._waiting.values())) >= MOST_WAITING:
            raise ApiError(429, f"{MOST_WAITING} requests are waiting already. Try again shortly.", "queue_full")
        ticket: Ticket = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(client, deque()).append(ticket)
        self._advance()
        return ticket

    def leave(self, client: str, ticket: Ticket) -> None:
        if self._running == (client, ticket):
            self._running = None
            if client in self._waiting:
                self._waiting[client] = self._waiting.pop(client)
        else:
            self._remove(client, ticket)
        self._advance()

    def _advance(self) -> None:
        if self._running is None and self._waiting:
            client = next(iter(self._waiting))
            self._running = client, (ticket := self._waiting[client][0])
            self._remove(client, ticket)
            ticket.set_result(None)

    def _remove(self, client: str, ticket: Ticket) -> None:
        self._waiting[client].remove(ticket)
        if not self._waiting[client]:
            del self._waiting[client]
