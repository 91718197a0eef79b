"""How many cores this process may really use."""

import math
import platform
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

import psutil

# Threads that spin can lose nearly all their speed beside one busy process, and threads that soon sleep lose up to
# half to waking each other. So they spin for some tens of microseconds.
OPENMP_WAITING = {"OMP_WAIT_POLICY": "passive", "GOMP_SPINCOUNT": "1000"}


def openmp_defaults(environment: Mapping[str, str]) -> dict[str, str]:
    """What `environment` lacks of ours, unless it asks for another policy."""
    if environment.get("OMP_WAIT_POLICY", "passive") != "passive":
        return {}
    return {name: value for name, value in OPENMP_WAITING.items() if name not in environment}


def usable_cores() -> int:
    """Physical cores (a second thread on a core slows decode), within the affinity mask and any cgroup quota."""
    limits = [psutil.cpu_count(logical=False) or psutil.cpu_count() or 1]
    if sys.platform != "darwin":
        limits.append(len(psutil.Process().cpu_affinity()))
    return max(1, min(*limits, *cgroup_core_limits()))


def cpu_name() -> str | None:
    named = re.search(r"^model name\s*: (.+)", _read(Path("/proc/cpuinfo")), re.MULTILINE)
    return named[1].strip() if named else platform.processor() or None


def cgroup_core_limits(root: Path = Path("/sys/fs/cgroup"), own: Path = Path("/proc/self/cgroup")) -> Iterator[int]:
    """The quota of our own group and of each one above it, in whole cores."""
    lines = _read(own).splitlines()
    group = Path(next((line[3:] for line in lines if line.startswith("0::")), "/").lstrip("/"))
    quotas = [_read(root / level / "cpu.max").split() for level in (group, *group.parents)]
    quotas.append([_read(root / "cpu" / f"cpu.cfs_{part}_us").strip() for part in ("quota", "period")])
    for quota in quotas:
        if len(quota) == 2 and all(number.isdigit() for number in quota):
            yield math.floor(int(quota[0]) / int(quota[1]))


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
