"""A request's life: it waits its turn, runs on a thread, and is cancelled if its client leaves."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import Any

from msgspec.structs import replace
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from redkiln.app.library.local.store import LocalModel
from redkiln.app.server.activity import Served, is_reading
from redkiln.app.server.dialects.writer import Order
from redkiln.app.server.errors import ApiError, ContextExceeded, as_api_error, json_response
from redkiln.app.server.models import Models
from redkiln.app.server.queue import FairQueue
from redkiln.app.session.pausing import GRACE_S, Marker, is_anyone
from redkiln.app.session.sampling import sampling_for
from redkiln.engine.api.errors import NoVision
from redkiln.engine.api.events import Event, Finished, Fragment, Progress
from redkiln.engine.api.messages import Request
from redkiln.engine.common.errors import Stopped
from redkiln.engine.worker.messages import Counted, CountTokens

KEEP_ALIVE_S = 5.0
HEADERS_WAIT_S = 15.0
"""A stream's status is held back this long at most, so that a refusal can still be an HTTP error."""
RESUME_AFTER_S = 3.0
_HUNG_S = 300.0
"""After a cancel. A chunk of a prompt cannot be interrupted, and on a CPU it may take minutes."""
_POLL_S = 0.2
_KEPT_REQUESTS = 200
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Service:
    """What all requests share. It lives on the event loop's thread."""

    def __init__(self, models: Models, report: Callable[[Served], None]) -> None:
        self.models, self.queue, self.report = models, FairQueue(), report
        self.requests: deque[Served] = deque(maxlen=_KEPT_REQUESTS)
        self.answers: set[Answer] = set()
        self.is_paused = self.is_stopping = False
        self.marker = Marker("serving")

    def refusal(self) -> ApiError | None:
        if self.is_stopping:
            return ApiError(503, "The server is stopping.", "stopping")
        if self.is_paused:
            return ApiError(503, "The server is paused while redkiln tunes or measures. Try again later.", "paused")
        return None

    async def make_way_for_measurements(self) -> None:
        seen_at = 0.0
        while True:
            if is_anyone("measuring"):
                if not self.is_paused:
                    self.is_paused = True
                    deadline = time.monotonic() + GRACE_S
                    await self.drain(GRACE_S)
                    while self.models.is_busy and time.monotonic() < deadline:  # with a chat's reply
                        await asyncio.sleep(_POLL_S)
                    await asyncio.to_thread(self.models.unload, served_too=True)
                    self.marker.remove()
                seen_at = time.monotonic()
            elif self.is_paused and time.monotonic() - seen_at > RESUME_AFTER_S:
                self.marker.put()
                self.is_paused = False
            await asyncio.sleep(_POLL_S)

    async def drain(self, grace_s: float) -> None:
        """Those that wait are turned away. The one that runs may go on for `grace_s`."""
        deadline = time.monotonic() + grace_s
        while self.answers:
            for answer in self.answers:
                if not answer.is_running or time.monotonic() >= deadline:
                    answer.stop.set()
                    answer.give_up()
            await asyncio.sleep(_POLL_S / 4)


class Answer(Response):
    def __init__(self, service: Service, order: Order, model: LocalModel, client: str, served: Served) -> None:
        self._service, self._order, self._model, self._client, self._served = service, order, model, client, served
        self._events: asyncio.Queue[Event | ApiError] = asyncio.Queue()
        self._unwanted = asyncio.Event()
        self._enough, self.stop = threading.Event(), threading.Event()
        self.is_running = False
        self._ticket = service.queue.join(client)
        order.writer.model = served.model = model.name
        service.answers.add(self)
        self._work = asyncio.create_task(self._take_turn())

    def give_up(self) -> None:
        self._enough.set()
        self._unwanted.set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._watch(receive))
        try:
            if self._order.is_streamed:
                await self._stream(send)
            else:
                await (await self._whole())(scope, receive, send)
        except ApiError as error:
            await error.response(scope["path"])(scope, receive, send)
        finally:
            watcher.cancel()
            self.give_up()

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self.give_up()

    async def _whole(self) -> Response:
        writer = self._order.writer
        while True:
            match event := await self._events.get():
                case ApiError():
                    raise event
                case Counted():
                    return json_response({"input_tokens": event.prompt_tokens})
                case Fragment():
                    writer.add(event)
                    writer.take()
                case Finished():
                    writer.finish(event)
                    return json_response(writer.whole(event))

    async def _stream(self, send: Send) -> None:
        first = await self._first_event()
        writer = self._order.writer
        if isinstance(first, ApiError) and not (isinstance(first, ContextExceeded) and writer.STREAMS_OVERFLOW):
            raise first
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        writer.began(first.total if isinstance(first, Progress) else 0)
        async for output in self._output(first):
            await send({"type": "http.response.body", "body": output, "more_body": True})
        await send({"type": "http.response.body", "body": writer.take()})

    async def _first_event(self) -> Event | ApiError | None:
        """That shows whether the request was accepted."""
        with suppress(TimeoutError):
            async with asyncio.timeout(HEADERS_WAIT_S):
                while True:
                    event = await self._events.get()
                    if isinstance(event, ApiError | Fragment | Finished) or is_reading(event):
                        return event
        return None

    async def _output(self, event: Event | ApiError | None) -> AsyncIterator[bytes]:
        writer, due = self._order.writer, time.monotonic() + KEEP_ALIVE_S
        while not isinstance(event, ApiError | Finished):
            if isinstance(event, Fragment):
                writer.add(event)
            if self._events.empty():  # what came while a slow client read goes out in one write
                if time.monotonic() >= due:
                    writer.keep_alive()
                if output := writer.take():
                    yield output
                    due = time.monotonic() + KEEP_ALIVE_S
            event = None
            with suppress(TimeoutError):
                async with asyncio.timeout(due - time.monotonic()):
                    event = await self._events.get()
        if isinstance(event, ApiError):
            writer.failed(event)
        else:
            writer.finish(event)

    async def _take_turn(self) -> None:
        """The turn is held until the engine has let go, which may be after the client has."""
        service, unwanted = self._service, asyncio.ensure_future(self._unwanted.wait())
        try:
            turn: list[asyncio.Future[Any]] = [self._ticket, unwanted]
            await asyncio.wait(turn, return_when=asyncio.FIRST_COMPLETED)
            if self._unwanted.is_set() or service.refusal():
                raise Stopped
            self.is_running = True
            running = asyncio.ensure_future(asyncio.to_thread(self._run, asyncio.get_running_loop()))
            await asyncio.wait([running, unwanted], return_when=asyncio.FIRST_COMPLETED)
            if not (await asyncio.wait([running], timeout=_HUNG_S))[0]:
                self.stop.set()
            await running
        except Exception as error:
            is_stopped = isinstance(error, Stopped)
            failure = service.refusal() or (ApiError(503, "Cancelled.") if is_stopped else as_api_error(error))
            self._served.state = "cancelled" if is_stopped and not service.refusal() else state_of(failure)
            self._events.put_nowait(failure)
        finally:
            unwanted.cancel()
            service.queue.leave(self._client, self._ticket)
            service.answers.discard(self)
            service.report(self._served)

    def _run(self, loop: asyncio.AbstractEventLoop) -> None:
        job, session = self._order.job, self._service.models.session_for(self._model)
        request = job.request if isinstance(job, CountTokens) else job
        try:
            # A load goes on without its client, or one with a short timeout would never get the model.
            for event in session.load(self.stop, images=isinstance(request, Request) and request.has_images):
                self._served.note(event)
        except (Stopped, NoVision):
            raise
        except Exception as error:
            raise as_api_error(error, 503) from error
        self._service.models.note_contexts()
        if self._enough.is_set():
            raise Stopped
        if not isinstance(job, CountTokens):
            job = replace(job, sampling=sampling_for(session, self._order.sampling))
        last = None
        for last in session.run(job, self.stop, self._enough):
            self._served.note(last)
            if not (isinstance(last, Finished) and last.stop_reason == "cancelled"):
                loop.call_soon_threadsafe(self._events.put_nowait, last)
        if isinstance(last, Counted):
            self._served.state = "done"
        elif not isinstance(last, Finished) or last.stop_reason == "cancelled":
            raise Stopped


def state_of(error: ApiError) -> str:
    return (
        "too long"
        if isinstance(error, ContextExceeded)
        else "paused"
        if error.code == "paused"
        else f"error {error.status}"
    )
