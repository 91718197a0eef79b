"""The variables that decide which GPUs a worker sees. Inherited ones stack and disagree, so they are dropped."""

import re
from collections.abc import Mapping, Sequence

from redkiln.engine.hardware.gpu import Gpu

OVERRIDE = "HSA_OVERRIDE_GFX_VERSION"
_MASKS = (
    "ROCR_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "CUDA_VISIBLE_DEVICES",
    "GPU_DEVICE_ORDINAL",
    "GGML_VK_VISIBLE_DEVICES",
)
# ROCm ships no code for these, and they run their bigger sibling's.
_NEEDED_OVERRIDES = dict.fromkeys(("gfx1031", "gfx1032", "gfx1034", "gfx1035", "gfx1036"), "10.3.0")


def vulkan_index(wanted: str | None) -> str | None:
    """The N of `gpu=vulkan:N`, which reaches a Vulkan device that detection does not list."""
    return match[1] if (match := re.fullmatch(r"vulkan:(\d+)", wanted or "")) else None


def override_is_stale(value: str, gpu: Gpu) -> bool:
    """Whether it makes ROCm take `gpu` for another chip, without need."""
    own = re.fullmatch(r"gfx(\d+)(\w)(\w)", gpu.gfx or "")
    if own is None:
        return False
    return value.strip() not in (f"{own[1]}.{int(own[2], 16)}.{int(own[3], 16)}", _NEEDED_OVERRIDES.get(own[0]))


def dropped_masks(
    inherited: Mapping[str, str], gpu: Gpu | None, wanted: str | None, radeons: int, others: Sequence[Gpu] = ()
) -> tuple[str, ...]:
    """The names of those that a worker does not get as they are."""
    kept = worker_environment(inherited, gpu, wanted, others)
    if gpu and gpu.source == "dxgi" and radeons > 1:
        kept.pop("HIP_VISIBLE_DEVICES", None)
    return tuple(name for name in _MASKS if inherited.get(name) != kept.get(name) and name in inherited)


def worker_environment(
    inherited: Mapping[str, str], gpu: Gpu | None, wanted: str | None, others: Sequence[Gpu] = ()
) -> dict[str, str]:
    """`wanted` is the `gpu` setting. Vulkan needs no mask: the worker picks its device by PCI address."""
    variables = {name: value for name, value in inherited.items() if name not in _MASKS}
    cards = (gpu, *others) if gpu else ()
    if any(override_is_stale(variables.get(OVERRIDE, ""), card) for card in cards):
        variables.pop(OVERRIDE, None)
    if (index := vulkan_index(wanted)) is not None:
        variables["GGML_VK_VISIBLE_DEVICES"] = index
    if gpu and gpu.source == "nvml":
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(card.handle for card in cards if card.source == "nvml")
    elif gpu and gpu.rocm_index is not None:
        # Hides the others altogether: an unsupported iGPU can crash rocBLAS just by being there.
        variables["ROCR_VISIBLE_DEVICES"] = ",".join(
            str(card.rocm_index) for card in cards if card.rocm_index is not None
        )
    elif gpu and gpu.source == "dxgi" and "HIP_VISIBLE_DEVICES" in inherited:
        # It stands unless the runtime tells HIP's order: see `with_hip_mask`.
        variables["HIP_VISIBLE_DEVICES"] = inherited["HIP_VISIBLE_DEVICES"]
    # Without this, torch's attention on RDNA can take its quadratic-memory path without a word.
    return {"TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL": "1", **variables}
