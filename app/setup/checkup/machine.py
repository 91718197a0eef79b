"""The head of a checkup's report: the PC, in the facts that a maintainer asks for first."""

import platform
from contextlib import suppress
from importlib.metadata import version

from redkiln.app.setup.checkup.results import shareable
from redkiln.app.setup.doctor import Diagnosis
from redkiln.engine.common.units import size
from redkiln.engine.hardware.cpu import cpu_name, usable_cores
from redkiln.engine.hardware.gpu import Gpu
from redkiln.engine.settings import Overrides, spelled


def describe_machine(diagnosis: Diagnosis, gpu: Gpu | None, overrides: Overrides) -> dict[str, str]:
    system = f"{platform.system()} {diagnosis.facts.kernel}"
    with suppress(OSError, KeyError):
        system += f", {platform.freedesktop_os_release()['PRETTY_NAME']}"
    facts = {
        "redkiln": f"{version('redkiln')} on Python {platform.python_version()}",
        "System": system,
        "CPU": f"{cpu_name() or 'unknown'}, {usable_cores()} cores",
        "RAM": size(diagnosis.facts.ram_bytes),
    }
    for index, card in enumerate(diagnosis.gpus):
        facts[f"GPU {index}"] = f"{card.name}{' (selected)' * card.selected} · {card.describe()}"
    if gpu and gpu.source != "sysfs":  # amdgpu's version is the kernel's
        facts["Driver"] = gpu.driver or "unknown"
    if gpu and gpu.gb_per_s:
        facts["Rated bandwidth"] = f"{gpu.gb_per_s:,} GB/s"
    facts["Runtimes"] = "; ".join(diagnosis.runtimes)
    settings = " ".join(f"{key}={spelled(value)}" for key, value in overrides.items())
    facts["Settings"] = shareable(settings) or "the defaults"
    return facts
