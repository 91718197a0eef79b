"""From our settings to llama.cpp's: the device, the model's parameters and a context's."""

import ctypes
from collections.abc import Sequence
from typing import Any

from gguf import GGMLQuantizationType

from redkiln.engine.api.events import Progress, Report
from redkiln.engine.backends.llamacpp.devices import Device, device_of, gpu_devices
from redkiln.engine.backends.llamacpp.library import ggml_function, llama, load_model
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.gguf.header import Header
from redkiln.engine.gguf.metadata import network_keys, renamed_from_ollama
from redkiln.engine.hardware.cpu import usable_cores
from redkiln.engine.hardware.detection import NO_GPU
from redkiln.engine.hardware.gpu import Gpu
from redkiln.engine.memory.needs import LLAMACPP_LOGIT_ROWS, table_on_disk
from redkiln.engine.memory.planner import Choice
from redkiln.engine.memory.split import DeviceRoom, card_rooms, reported_room
from redkiln.engine.settings import Settings


class _Override(ctypes.Structure):
    _fields_ = (("pattern", ctypes.c_char_p), ("buffer_type", ctypes.c_void_p))


def choose_devices(gpus: Sequence[Gpu], settings: Settings) -> tuple[list[Device], list[str]]:
    """This PC's, in the order of `gpus`; and notes."""
    if settings.gpu in NO_GPU:
        return [], []
    devices, chosen = gpu_devices(), list[Device]()
    if not gpus:
        if settings.gpu and not devices:
            raise RedkilnError(f"This build of llama.cpp has no device {settings.gpu}.", "Run `redkiln setup`.")
        return sorted(devices, key=lambda device: device.integrated)[:1], []
    for gpu in gpus:
        if device := device_of(gpu, [one for one in devices if one not in chosen]):
            chosen.append(device)
            continue
        cause = f"This build of llama.cpp cannot use the {gpu.name}"
        if settings.gpu is not None or settings.remote:
            raise RedkilnError(f"{cause}.", "Run `redkiln setup`, or use --set gpu=none.")
        return [], [f"{cause}, so the model runs on the CPU. See `redkiln doctor`."]
    return chosen, []


def split_rooms(gpus: Sequence[Gpu], devices: Sequence[Device], settings: Settings) -> tuple[DeviceRoom, ...]:
    """For each of `devices`, of which the first are `gpus`."""
    cards = card_rooms([gpu.seen_by(device.api) for gpu, device in zip(gpus, devices, strict=False)], settings)
    rest = (reported_room(one.description, one.free_bytes, settings, one.is_remote) for one in devices[len(cards) :])
    return (*cards, *rest)


def load_weights(header: Header, settings: Settings, choice: Choice, devices: Sequence[Device], report: Report) -> Any:
    def on_progress(share: float, _user_data: object) -> bool:
        report(Progress("Loading the model", round(share * 100), 100))
        return True

    counts = [part.layers for part in choice.plan.devices] or [1] * len(devices[:1])
    # llama.cpp gives its last device the last layers, which the plan gives to its first.
    used = [(device, count) for device, count in zip(devices, counts, strict=False) if count][::-1]
    handles = (ctypes.c_void_p * (len(used) + 1))(*(device.handle for device, _ in used))
    parameters = llama.llama_model_default_params()
    if len(used) > 1:
        # It compares fractions, so each boundary is put half a layer early.
        shares = [count - 0.5 * (at == 0) + 0.5 * (at == len(used) - 1) for at, (_, count) in enumerate(used)]
        parameters.tensor_split = (ctypes.c_float * llama.llama_max_devices())(*shares)
    parameters.devices = ctypes.addressof(handles)
    parameters.n_gpu_layers = choice.gpu_layers or 0
    parameters.load_mtp = settings.speculation == "mtp" and settings.draft_model in (None, str(header.path))
    mode: str = settings.load_mode or "auto"
    overrides = (_Override * 2)()
    # With any override, even one for no tensor, a split keeps no further copies of its scratch for pipelining.
    if (offload := choice.offload) or len(used) > 1:
        pattern = rf"^blk\.({'|'.join(map(str, range(offload.layers if offload else 0)))})\.ffn_\w+_exps\."
        overrides[0] = _Override(pattern.encode(), ggml_function("ggml_backend_cpu_buffer_type", ctypes.c_void_p)())
        parameters.tensor_buft_overrides = ctypes.addressof(overrides)
    if offload:
        # Only what is read gets pinned. Mapped memory crosses the link much more slowly.
        mode = "mmap" if offload.mapped_layers else "none"
    parameters.load_mode = getattr(llama, f"LLAMA_LOAD_MODE_{mode.upper()}")
    # Left to itself, llama.cpp reads such a table whole beside an APU.
    parameters.lazy_mode = llama.LLAMA_LAZY_MODE_ON if table_on_disk(header) else llama.LLAMA_LAZY_MODE_OFF
    renamed = renamed_from_ollama(header)
    parameters.kv_overrides = keys = (llama.llama_model_kv_override * (len(renamed) + 1))()
    for entry, (key, value) in zip(keys, renamed.items(), strict=False):
        entry.tag, entry.key, entry.value.val_f64 = llama.LLAMA_KV_OVERRIDE_TYPE_FLOAT, key.encode(), value
    parameters.progress_callback = llama.llama_progress_callback(on_progress)
    return load_model(header.path, parameters)


def context_parameters(header: Header, settings: Settings, choice: Choice, chunk: int, on_gpu: bool) -> Any:
    parameters = llama.llama_context_default_params()
    parameters.n_ctx = choice.context
    parameters.n_rs_seq = settings.step_tokens - 1
    parameters.moe_cache_size = choice.offload.cache_bytes if choice.offload else 0
    parameters.moe_cache_cpu_share = settings.expert_cpu_share or 0.0
    parameters.n_batch = parameters.n_ubatch = chunk
    parameters.n_outputs_max = min(chunk, LLAMACPP_LOGIT_ROWS)
    parameters.n_threads = parameters.n_threads_batch = settings.threads or usable_cores()
    parameters.type_k = parameters.type_v = GGMLQuantizationType[settings.kv_type.upper()]
    parameters.op_offload, parameters.swa_full = on_gpu, False
    keys = network_keys(header)
    for name in ("yarn_beta_fast", "yarn_beta_slow"):  # its converter writes them, and its loader seldom reads them
        if isinstance(value := keys.get(f"{header.architecture}.rope.scaling.{name}"), float):
            setattr(parameters, name, value)
    parameters.flash_attn_type = {
        None: llama.LLAMA_FLASH_ATTN_TYPE_AUTO,
        True: llama.LLAMA_FLASH_ATTN_TYPE_ENABLED,
        False: llama.LLAMA_FLASH_ATTN_TYPE_DISABLED,
    }[settings.flash_attention]
    return parameters
