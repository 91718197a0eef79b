"""What a process holds, and whether a series of such samples is flat."""

import sys
import time
from statistics import median_low

import psutil

from redkiln.app.common.display import aligned
from redkiln.engine.common.units import MIB
from redkiln.engine.hardware.detection import detect_gpus, select_gpu
from redkiln.engine.hardware.sensors import Sensors
from redkiln.engine.settings import parse_settings

# The growth that is still flat. A chat's own text grows, and asyncio starts its pool's threads as it needs them.
ALLOWED = {
    "RAM MiB": 8,
    "Python blocks": 30_000,
    "files": 0,
    "threads": 1,
    "children": 0,
    "VRAM MiB": 16,
    "card's VRAM MiB": 32,
}
_RELEASE_S = 3


class Gauge:
    def __init__(self, overrides):
        self._sensors = Sensors(select_gpu(detect_gpus(), parse_settings(overrides).gpu))

    def of_app(self):
        """With no collection first: garbage that the app leaves to pile up is growth too."""
        return _held_by(psutil.Process()) | {"Python blocks": sys.getallocatedblocks()}

    def of_worker(self, pid):
        assert pid, "the worker has ended"
        vram = _in_mib(self._sensors.read(pid).card.worker_vram)
        return _held_by(psutil.Process(pid)) | {"VRAM MiB": vram} | self.of_card()

    def of_card(self):
        """Also where the driver does not say which process holds what, as in a container."""
        return {"card's VRAM MiB": _in_mib(self._sensors.read().gpu_memory_used)}

    def once_released(self, before):
        """A driver takes a moment to free what an ended process held."""
        deadline = time.monotonic() + _RELEASE_S
        while any(_verdicts([before, self.of_card()]).values()) and time.monotonic() < deadline:
            time.sleep(0.1)
        return self.of_card() | {"children": _held_by(psutil.Process())["children"]}


def _in_mib(amount):
    return None if amount is None else amount / MIB


def _held_by(process):
    return {
        "RAM MiB": process.memory_info().rss / MIB,
        "files": process.num_fds() if psutil.POSIX else process.num_handles(),
        "threads": process.num_threads(),
        "children": len(process.children(recursive=True)),
    }


def _levels(samples):
    """By measure, its level in the second and in the last quarter. Caches fill in the first."""
    quarter = max(len(samples) // 4, 1)
    early, late = samples[len(samples) // 4 :][:quarter], samples[-quarter:]
    measured = [name for name in samples[0] if all(sample[name] is not None for sample in samples)]
    return {name: [_level(name, part) for part in (early, late)] for name in measured}


def _level(name, samples):
    # Python's blocks rise and fall with each collection, so it is their floor that counts.
    return (min if name == "Python blocks" else median_low)(sample[name] for sample in samples)


def _verdicts(samples):
    return {name: late - early > ALLOWED[name] for name, (early, late) in _levels(samples).items()}


def report(series):
    """Print a table, and return what grew."""
    rows, grown = [("", "samples", "", "early", "late", "allowed", "")], []
    for title, samples in series.items():
        if len(samples) < 2:
            rows.append((title, str(len(samples)), "too few to judge", "", "", "", ""))
            continue
        levels, verdicts = _levels(samples), _verdicts(samples)
        for name in samples[0]:
            figures = [f"{level:,.{'MiB' in name:d}f}" for level in levels.get(name, ())] or ["n/a", "n/a"]
            grows = verdicts.get(name, False)
            rows.append((title, str(len(samples)), name, *figures, f"+{ALLOWED[name]:,}", "GROWS" * grows))
            grown += [f"{title}: {name}"] * grows
    print("\n".join(aligned(rows)))
    return grown
