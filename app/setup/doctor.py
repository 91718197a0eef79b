"""What is on this machine, what is wrong with it, and a report that others can replay."""

import os
from pathlib import Path

import msgspec

from redkiln.app.common.destination import Destination
from redkiln.app.setup.plan import plan_setup
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.common.units import MISSING, size
from redkiln.engine.hardware.capture import captured_files
from redkiln.engine.hardware.detection import detect_gpus, select_gpus
from redkiln.engine.hardware.facts import FACTS_FILE, Facts, gather_facts
from redkiln.engine.hardware.gpu import Gpu, GpuReading
from redkiln.engine.hardware.health import Finding, examine
from redkiln.engine.hardware.masks import dropped_masks
from redkiln.engine.hardware.sensors import Sensors
from redkiln.engine.runtimes.installed import damaged_runtime_records, installed_runtimes
from redkiln.engine.runtimes.routes import drives
from redkiln.engine.settings import Settings
from redkiln.presets.preset import match_preset


class Card(msgspec.Struct, frozen=True):
    name: str
    gfx: str | None
    pci: str | None
    integrated: bool
    compute_units: int | None
    vram_bytes: int | None
    gtt_bytes: int | None
    memory_budget_bytes: int | None
    vulkan_memory_budget_bytes: int | None
    preset: str
    selected: bool
    sensors: GpuReading

    def describe(self) -> str:
        kind = "integrated" if self.integrated else "discrete"
        memory = size(self.memory_budget_bytes) if self.memory_budget_bytes else "memory size unknown"
        if self.vulkan_memory_budget_bytes != self.memory_budget_bytes:
            memory = f"{size(self.vulkan_memory_budget_bytes)} through Vulkan, {memory} through ROCm"
        parts = self.gfx or MISSING, self.pci or MISSING, kind, memory, f"preset {self.preset}"
        return " · ".join(parts)


class Diagnosis(msgspec.Struct, frozen=True):
    gpus: list[Card]
    runtimes: list[str]
    findings: list[Finding]
    facts: Facts


def diagnose(settings: Settings, for_report: bool = False) -> Diagnosis:
    """For a report, other programs are not named."""
    gpus = detect_gpus()
    selected, runtimes = select_gpus(gpus, settings.gpu), installed_runtimes()
    chosen, others = next(iter(selected), None), selected[1:]
    torches = sorted((one for one in runtimes if one.engine == "triton"), key=lambda one: not drives(one, chosen))
    has_gpu_llamacpp = any(one.engine == "llamacpp" and drives(one, chosen) for one in runtimes)
    masks = dropped_masks(os.environ, chosen, settings.gpu, sum(gpu.is_radeon for gpu in gpus), others)
    facts = gather_facts(chosen, torches[0].build if torches else None, has_gpu_llamacpp, masks)
    findings = examine(chosen, facts, {} if for_report else Sensors(chosen).holders())
    for gpu in others:
        is_driven = any(one.engine == "llamacpp" and drives(one, gpu) for one in runtimes)
        its_facts = gather_facts(gpu, facts.torch_build, is_driven, masks)
        for finding in examine(gpu, its_facts, {} if for_report else Sensors(gpu).holders()):
            if finding not in findings:
                findings.append(Finding(finding.id, f"GPU {gpus.index(gpu)}: {finding.message}", finding.fix))
    for damage in damaged_runtime_records():
        message = "A runtime's record cannot be read." if for_report else damage.cause
        findings.append(Finding("damaged-runtime", message, damage.fix))
    for runtime in plan_setup(chosen, update=True).runtimes:
        if runtime.outdated:
            message = f"{runtime.title} was installed for another card, or by another version of redkiln."
            findings.append(Finding("outdated-runtime", message, "Run `redkiln setup --update`."))
    titles = [f"{one.title} ({one.build} build, runtime={one.id})" for one in runtimes]
    return Diagnosis([_card(gpu, gpu in selected) for gpu in gpus], titles, findings, facts)


def _card(gpu: Gpu, selected: bool) -> Card:
    memory = gpu.vram_bytes, gpu.gtt_bytes, gpu.memory_budget_bytes, gpu.seen_by("vulkan").memory_budget_bytes
    preset, reading = match_preset(gpu.name, gpu.gfx), Sensors(gpu).read()
    return Card(gpu.name, gpu.gfx, gpu.pci, gpu.integrated, gpu.compute_units, *memory, preset, selected, reading.card)


def write_report(folder: Path, settings: Settings) -> None:
    folder = Path(os.path.expanduser(folder))  # noqa: PTH111  (Path's own raises for an unknown user)
    if os.path.lexists(folder) and (not folder.is_dir() or any(folder.iterdir())):
        raise RedkilnError(
            f"{folder} is not {'empty' if folder.is_dir() else 'a folder'}.", "Name a new folder for the report."
        )
    diagnosis = diagnose(settings, for_report=True)
    records = {FACTS_FILE: diagnosis.facts, "doctor.json": diagnosis}
    texts = {name: msgspec.json.format(msgspec.json.encode(record).decode()) for name, record in records.items()}
    for name, text in (*texts.items(), *captured_files()):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Destination(folder / name).write(text + "\n")
