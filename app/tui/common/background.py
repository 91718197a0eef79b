"""Runs a blocking job on a thread, and hands its events to the UI a frame at a time."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from queue import SimpleQueue
from typing import TypeVar

from redkiln.engine.api.events import Event
from redkiln.engine.common.errors import from_os_error

_FRAME_S = 0.04
Result = TypeVar("Result")


async def on_thread(job: Callable[[], Result]) -> Result:
    """As `asyncio.to_thread`, but quitting does not wait for a silent server or a drive that has gone."""
    results = []

    def run() -> Iterator[Event]:
        results.append(job())
        yield from ()

    async for _ in in_batches(run()):
        pass
    return results[0]


async def in_batches(events: Iterable[Event]) -> AsyncIterator[list[Event]]:
    """The job never waits for the screen: a slow frame only makes the next batch larger."""
    arrived: SimpleQueue[Event] = SimpleQueue()
    failures: list[Exception] = []

    def consume() -> None:
        try:
            for event in events:
                arrived.put(event)
        except OSError as error:
            failures.append(from_os_error(error))
        except Exception as error:
            failures.append(error)

    # A daemon, so that quitting never waits for a stalled download.
    thread = threading.Thread(target=consume, daemon=True)
    thread.start()
    while thread.is_alive() or not arrived.empty():
        await asyncio.sleep(_FRAME_S)
        if batch := [arrived.get() for _ in range(arrived.qsize())]:
            yield batch
    if failures:
        raise failures[0]
