"""Which torch device runs the model, and with what: the kernels, or their references."""

from dataclasses import dataclass
from typing import Any

import torch

from redkiln.engine.hardware.gpu import Gpu
from redkiln.engine.hardware.placement import interpreting
from redkiln.engine.models.refusals import Unsupported
from redkiln.kernels.core.launch import Runner, run_kernel, run_reference


@dataclass(frozen=True)
class Target:
    device: torch.device
    label: str
    run: Runner


def card_addresses() -> tuple[str, ...]:
    if not torch.cuda.is_available():
        return ()
    torch.cuda.init()  # before it, ROCm's count comes from amdsmi, which also lists cards that HIP cannot use
    cards: list[Any] = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    return tuple(f"{card.pci_domain_id:04x}:{card.pci_bus_id:02x}:{card.pci_device_id:02x}.0" for card in cards)


def choose_target(gpu: Gpu | None) -> Target:
    if interpreting():
        return Target(torch.device("cpu"), "CPU (Triton's interpreter)", run_kernel)
    if gpu is None:
        return Target(torch.device("cpu"), "CPU (torch reference, slow)", run_reference)
    api = "ROCm" if gpu.is_radeon else "CUDA"
    if not (torch.version.hip if gpu.is_radeon else torch.version.cuda):
        raise Unsupported(f"needs a {api} build of torch for the {gpu.name}, and {torch.__version__} is not one")
    for index, address in enumerate(card_addresses()):
        if gpu.pci is None or gpu.pci[:-1] == address[:-1]:  # torch does not tell the PCI function
            torch.cuda.set_device(index)
            return Target(torch.device("cuda", index), f"{gpu.name} ({api})", run_kernel)
    raise Unsupported(f"cannot see the {gpu.name} through {api}")
