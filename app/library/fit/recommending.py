"""The model to start with on this machine."""

from collections.abc import Iterator

from redkiln.app.library.fit.assess import Fit, Machine
from redkiln.app.library.fit.catalogue import Listed, catalogue, starter
from redkiln.app.library.fit.speed import bandwidth
from redkiln.app.library.local.store import free_bytes
from redkiln.engine.api.events import Event, Progress
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.common.units import GIB

_BESIDE_THE_WEIGHTS = GIB
_SLOWEST_TPS = 20
"""At the memory's peak; what is left of that in practice is about reading speed."""


class Recommendation(Event, frozen=True):
    listed: Listed
    fit: Fit | None = None
    unchecked_because: str = ""
    """Set where the choice rests on sizes alone."""


def recommend(machine: Machine) -> Iterator[Event]:
    """The most capable entry that the GPU holds whole and runs at a pleasant rate. Ends with the `Recommendation`."""
    for listed in shortlist(machine):
        from redkiln.app.library.hub import (
            remote,  # slow, and no GPU needs no network
            remote_header,  # slow, and no GPU needs no network
            variants,  # slow, and no GPU needs no network
        )
        from redkiln.app.library.hub import search as hub  # slow, and no GPU needs no network

        yield Progress(f"Checking that {listed.title} fits")
        try:
            repo = hub.list_repo(listed.repo)
            if not (variant := next((one for one in variants.list_variants(repo) if one.quant == listed.quant), None)):
                continue
            fit = machine.fit(remote_header.remote_header(repo, variant), listed.spec)
        except remote.Passing as failure:
            yield Recommendation(listed, None, failure.cause)
            return
        except RedkilnError:  # withdrawn or gated since: the next one will do
            continue
        if fit.verdict == "gpu":
            yield Recommendation(listed, fit)
            return
    yield Recommendation(starter())


def shortlist(machine: Machine) -> list[Listed]:
    """By size alone, best first. It needs no network."""
    if machine.gpu is None:
        return []
    largest = min((machine.room.for_gpu or 0) - _BESIDE_THE_WEIGHTS, free_bytes())
    fitting = [listed for listed in catalogue() if listed.memory_gb and listed.bytes <= largest]
    gb_per_s = bandwidth(machine.gpu)
    pleasant = [one for one in fitting if not gb_per_s or gb_per_s * 1e9 / _bytes_a_token(one) >= _SLOWEST_TPS]
    return sorted(pleasant, key=lambda listed: -listed.memory_gb) or sorted(fitting, key=_bytes_a_token)[:1]


def _bytes_a_token(listed: Listed) -> float:
    return listed.bytes * (listed.active_billions or listed.billions) / listed.billions
