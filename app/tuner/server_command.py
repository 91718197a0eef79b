"""A tuned llama.cpp profile as a `llama-server` command."""

import shlex
import subprocess
import sys

from redkiln.app.profiles.store import Profile
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.common.units import MIB
from redkiln.engine.settings import parse_settings, spelled
from redkiln.presets.variables import UNSET

_SPECULATION = {"lookup": "ngram-simple", "mtp": "draft-mtp", "model": "draft-simple"}


def server_command(profile: Profile, model_path: str, windows: bool = sys.platform == "win32") -> str:
    """It spells out all that took effect in the tune, because the server's defaults are not ours."""
    if profile.engine != "llamacpp":
        fix = "Tune llama.cpp with `redkiln tune MODEL --set engine=llamacpp`."
        raise RedkilnError("The profile is for the Triton engine, which llama-server cannot run.", fix)
    settings = profile.result.effective if profile.result else parse_settings(profile.settings)
    flags = {
        "--model": model_path,
        "--ctx-size": settings.context,
        "--gpu-layers": settings.gpu_layers,
        "--threads": settings.threads,
        "--batch-size": settings.prefill_chunk,
        "--ubatch-size": settings.prefill_chunk,
        "--flash-attn": settings.flash_attention,
        "--cache-type-k": settings.kv_type,
        "--cache-type-v": settings.kv_type,
        "--load-mode": settings.load_mode,
        "--n-cpu-moe": settings.cpu_expert_layers,
        "--moe-cache-mib": settings.expert_cache and settings.expert_cache // MIB,
        "--moe-cache-cpu-share": settings.expert_cpu_share,
        "--spec-type": _SPECULATION.get(settings.speculation or "off"),
        "--model-draft": settings.draft_model,
        "--spec-draft-n-max": settings.step_tokens - 1 or None,
    }
    words = [
        "llama-server",
        *(word for flag, value in flags.items() if value is not None for word in (flag, spelled(value))),
    ]
    removed = [name for name, value in parse_settings(profile.settings).env.items() if value == UNSET]
    if windows:
        variables = dict.fromkeys(removed, "") | settings.env
        return " && ".join(
            [*(f'set "{name}={value}"' for name, value in variables.items()), subprocess.list2cmdline(words)]
        )
    prefix = ["env", *(f"--unset={name}" for name in removed)] if removed else []
    return shlex.join([*prefix, *(f"{name}={value}" for name, value in settings.env.items()), *words])
