"""Have a worker convert a checkpoint, for `pull` and `import` alike."""

import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from redkiln.engine.api.events import Event, Progress
from redkiln.engine.convert.convertible import awq_group_size
from redkiln.engine.worker.client import Worker
from redkiln.engine.worker.messages import Convert

# Sizes as multiples of the checkpoint's, rounded up. Q4_1 spends 5 bits on a weight, and AWQ just over 4.
_AWQ_SIZE = 1.25
_FLOAT_SIZES = {"F32": 2.0, "F16": 1.0, "BF16": 1.0}
_QUANTISED_SIZE = 0.55


def room_to_convert(config: dict[str, Any], quant: str, checkpoint_bytes: int) -> int:
    """The most that a conversion has on disk at once, the checkpoint aside."""
    if awq_group_size(config):
        return int(checkpoint_bytes * _AWQ_SIZE)
    # The unquantised GGUF and the result are there together for a moment.
    return int(checkpoint_bytes * (1 + _FLOAT_SIZES.get(quant, _QUANTISED_SIZE)))


def convert(
    checkpoint: Path, config: dict[str, Any], target: Path, name: str, quant: str, stop: threading.Event | None
) -> Iterator[Event]:
    yield Progress("Converting to GGUF")
    job = Convert(str(checkpoint), str(target), name, None if awq_group_size(config) else quant)
    try:
        with Worker() as worker:
            yield from worker.run(job, stop)
    except BaseException:
        # A killed worker leaves gigabytes that cannot be resumed.
        for leftover in target.parent.glob(f"{target.name}.*"):
            leftover.unlink(missing_ok=True)
        raise
