"""Do a build of llama.cpp, its binding and our code agree on the structs that they pass?

Nothing else would tell. ctypes lays a struct out as the binding says, and takes a field that it does not have
without a word. A prebuilt wheel can also be made from a later commit than the release whose number it carries.
"""

from typing import Any

from redkiln.engine.backends.llamacpp.library import binding_version, llama
from redkiln.engine.common.errors import RedkilnError

# The fields that we set, and others to the end of each struct, with llama.cpp's defaults. None is NULL.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama_model_default_params": {
        "devices": None,
        "tensor_buft_overrides": None,
        "n_gpu_layers": -1,
        "split_mode": 1,
        "load_mode": -1,
        "lazy_mode": 1,
        "progress_callback": None,
        "kv_overrides": None,
        "vocab_only": False,
        "use_extra_bufts": True,
        "load_mtp": False,
    },
    "llama_context_default_params": {
        "n_ctx": 512,
        "n_batch": 2048,
        "n_ubatch": 512,
        "n_rs_seq": 0,
        "n_outputs_max": 0,
        "n_threads": 4,
        "n_threads_batch": 4,
        "ctx_type": 0,
        "flash_attn_type": -1,
        "yarn_beta_fast": -1.0,
        "yarn_beta_slow": -1.0,
        "type_k": 1,
        "type_v": 1,
        "moe_cache_size": 0,
        "moe_cache_cpu_share": 0.0,
        "embeddings": False,
        "op_offload": True,
        "swa_full": True,
        "kv_unified": False,
        "ctx_other": None,
    },
}


def check_layout() -> None:
    """Read llama.cpp's defaults back through the binding: in a shifted struct they land in other fields."""
    for function, fields in _DEFAULTS.items():
        parameters = getattr(llama, function)()
        for name, expected in fields.items():
            found = getattr(parameters, name, "missing")
            if bool(found) if expected is None else found != expected:
                cause = f"This llama-cpp-python {binding_version()} is not laid out as redkiln expects"
                raise RedkilnError(f"{cause}: {name} of {function} is {found}.", "Build it with --from-source.")
