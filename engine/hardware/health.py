"""What is wrong with a machine, and how to fix it. Each check is a function of a card and the facts."""

import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import msgspec

from redkiln.engine.common.units import GIB, size
from redkiln.engine.hardware.facts import Facts
from redkiln.engine.hardware.gpu import Gpu
from redkiln.engine.hardware.masks import OVERRIDE, override_is_stale
from redkiln.engine.hardware.sysfs import read_number
from redkiln.presets.preset import load_preset, match_preset
from redkiln.presets.runtimes import recipes

_PAGES_PER_GIB = GIB // 4096
_FIRST_SOUND_KERNEL = (6, 18, 4)
_BAD_MES_FIRMWARE = 0x83
_RUN_SETUP = "Run `redkiln setup`."


class Finding(msgspec.Struct, frozen=True):
    id: str
    message: str
    fix: str


def raise_gtt_advice(gpu: Gpu, wanted_bytes: int) -> str:
    """`wanted_bytes` is what `gpu.memory_budget_bytes` should become."""
    reserved = gpu.vram_bytes or 0
    if gpu.source == "dxgi":
        # Windows lends the GPU half of the RAM that is not reserved, so each GiB that is reserved gains it half a GiB.
        gib = math.ceil((reserved + 2 * (wanted_bytes - (gpu.memory_budget_bytes or 0))) / GIB)
        return f"Give the GPU at least {gib} GiB under Variable Graphics Memory in AMD Software, and restart."
    gib = math.ceil((wanted_bytes - reserved * gpu.pools_add_up) / GIB)
    option = f"ttm.pages_limit={gib * _PAGES_PER_GIB}"
    return f"Raise the GTT limit to {gib} GiB: add {option} to the kernel's command line, and reboot."


def examine(gpu: Gpu | None, facts: Facts, holders: Mapping[str, int]) -> list[Finding]:
    """`holders` are the programs that hold GPU memory, where the system tells."""
    if gpu is None:
        return [_no_gpu(facts), *_masks(facts)]
    findings = [*_access(gpu, facts), *_masks(facts), *_runtimes(gpu, facts), *_driver(gpu, facts)]
    return [*findings, *_memory(gpu, facts), *_held_memory(gpu, facts, holders)]


def _no_gpu(facts: Facts) -> Finding:
    if facts.is_wsl:
        message = "This is WSL, whose Linux has no amdgpu driver. redkiln cannot see a Radeon here, and uses the CPU."
        return Finding("wsl", message, "Install and run redkiln on Windows itself, in Windows Terminal.")
    fix = "If this PC has a Radeon, check that its driver is loaded, and that a container or VM passes it through."
    return Finding("no-gpu", "No GPU was found or chosen, so models run on the CPU.", fix)


def _masks(facts: Facts) -> Iterator[Finding]:
    for name in facts.dropped_masks:
        message = f"{name} is set, but redkiln drops it: HIP, Vulkan and CUDA each number the cards their own way."
        yield Finding("dropped-mask", message, "To choose a card, use --set gpu=N.")


def _access(gpu: Gpu, facts: Facts) -> Iterator[Finding]:
    if gpu.is_radeon and facts.denied_devices:
        fix = "Run `sudo usermod -aG render,video $USER`, then log out and in."
        yield Finding("render-group", f"You may not open {', '.join(facts.denied_devices)}.", fix)
    if facts.gfx_override is not None and override_is_stale(facts.gfx_override, gpu):
        message = f"{OVERRIDE}={facts.gfx_override} makes ROCm take this {gpu.gfx} for another chip. redkiln drops it."
        yield Finding(
            "stale-override", message, "Remove it from your shell's profile: it can hang the GPU in other programs."
        )


def _runtimes(gpu: Gpu, facts: Facts) -> Iterator[Finding]:
    if not facts.has_gpu_llamacpp:
        other_card = "Run `redkiln setup --only vulkan`, or install a CUDA build of llama-cpp-python."
        fix = _RUN_SETUP if gpu.is_radeon else other_card
        yield Finding("no-gpu-llamacpp", f"No installed llama.cpp can use the {gpu.name}.", fix)
    if objection := load_preset(match_preset(gpu.name, gpu.gfx)).triton_objection:
        yield Finding(
            "triton-unsupported", f"The Triton engine {objection}.", "None is needed: llama.cpp runs your models."
        )
        return
    wanted, fix = ("rocm", _RUN_SETUP) if gpu.is_radeon else ("cuda", "Install redkiln's `triton` extra.")
    if facts.torch_build is None:
        yield Finding("no-torch", "torch and Triton are not installed, so the Triton engine cannot run.", fix)
    elif facts.torch_build != wanted:
        message = f"torch is a {facts.torch_build.upper()} build, which cannot use the {gpu.name}."
        yield Finding("wrong-torch", message, fix)
    if not facts.has_c_compiler and (facts.system == "linux" or gpu.is_radeon):  # for CUDA, Windows' Triton brings one
        needed = recipes().prerequisites["c-compiler" if facts.system == "linux" else "build-tools"]
        yield Finding("no-c-compiler", f"Triton needs {needed.title} to launch kernels.", needed.fix)


def _driver(gpu: Gpu, facts: Facts) -> Iterator[Finding]:
    if gpu.source != "sysfs":
        return
    device = Path(gpu.handle)
    if gpu.gfx == "gfx1151" and tuple(map(int, re.findall(r"\d+", facts.kernel)[:3])) < _FIRST_SOUND_KERNEL:
        yield Finding(
            "old-kernel", f"Linux {facts.kernel} is known to hang this GPU.", "Update to Linux 6.18.4 or later."
        )
    if gpu.gfx in ("gfx1150", "gfx1151") and read_number(device / "fw_version/mes_fw_version", 16) == _BAD_MES_FIRMWARE:
        message = "The GPU's MES firmware is 0x83, from linux-firmware 20251125, which causes hangs and page faults."
        yield Finding("bad-firmware", message, "Update linux-firmware, rebuild the initramfs, and reboot.")


def _memory(gpu: Gpu, facts: Facts) -> Iterator[Finding]:
    # The system keeps a quarter of its RAM, and at least 8 GiB.
    could_have = (facts.ram_bytes - max(facts.ram_bytes // 4, 8 * GIB)) // GIB * GIB
    if gpu.integrated and (budget := gpu.memory_budget_bytes) and could_have > 1.2 * budget:
        with_vulkan = gpu.seen_by("vulkan").memory_budget_bytes or 0
        limit = size(budget) + f" through ROCm, and {size(with_vulkan)} through Vulkan" * (with_vulkan > budget + GIB)
        message = f"The GPU may use only {limit}, although this PC has {size(facts.ram_bytes)} of RAM."
        yield Finding("small-gtt", message, raise_gtt_advice(gpu, could_have))


def _held_memory(gpu: Gpu, facts: Facts, holders: Mapping[str, int]) -> Iterator[Finding]:
    held, budget = facts.other_vram_bytes or 0, gpu.memory_budget_bytes or 0
    if held > max(2 * GIB, budget // 8):
        largest = sorted(holders.items(), key=lambda holder: -holder[1])[:3]
        named = f": {', '.join(f'{name} {size(amount)}' for name, amount in largest)}" if largest else ""
        message = f"Other programs hold {size(held)} of the GPU's {size(budget) if budget else 'memory'}{named}."
        yield Finding("vram-held", message, "Close them, or unload their models.")
