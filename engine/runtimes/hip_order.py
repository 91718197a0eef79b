"""Hides the other Radeons from HIP on Windows, where only HIP itself knows in which order it lists them.

Choosing a card is not enough there: beside a Ryzen's iGPU, for which a runtime has no code, every launch fails.
"""

from collections.abc import Callable, Sequence

from redkiln.engine.common.cached_results import CachedResult
from redkiln.engine.common.errors import EngineFailure
from redkiln.engine.hardware import dxgi
from redkiln.engine.hardware.gpu import Gpu
from redkiln.engine.runtimes.installed import Runtime
from redkiln.engine.worker.client import Worker
from redkiln.engine.worker.messages import Cards, ListCards

_MASK = "HIP_VISIBLE_DEVICES"
_PATIENCE_S = 120


def with_hip_mask(
    variables: dict[str, str],
    runtime: Runtime,
    gpu: Gpu | None,
    start: Callable[[dict[str, str]], Worker],
    others: Sequence[Gpu] = (),
) -> dict[str, str]:
    """`start` gives a worker of `runtime`. Where that cannot tell the order, any mask of the user's own stays."""
    if gpu is None or gpu.source != "dxgi" or runtime.build not in ("hip", "rocm"):
        return variables
    if len(radeons := [(radeon.pci, radeon.driver) for radeon in dxgi.detect()]) < 2:
        return variables
    kept = CachedResult("hip-orders", tuple[str, ...], runtime, radeons)
    if not (order := kept.get()):
        order = _ask(start({name: value for name, value in variables.items() if name != _MASK}), runtime)
        if gpu.pci in order:
            kept.put(order)
    places = [str(order.index(card.pci)) for card in (gpu, *others) if card.pci in order]
    return variables | {_MASK: ",".join(places)} if len(places) > len(others) else variables


def _ask(worker: Worker, runtime: Runtime) -> tuple[str, ...]:
    worker.patience_s = _PATIENCE_S
    try:
        with worker:
            return next(event.addresses for event in worker.run(ListCards(runtime.engine)) if isinstance(event, Cards))
    except EngineFailure:  # the job that follows fails in the same way, and reports it
        return ()
