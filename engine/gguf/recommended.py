"""The sampling values that a model's makers put in its file."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.settings import parse_settings

_GGUF_NAMES = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


def sampling_metadata(generation_config: Mapping[str, Any]) -> dict[str, int | float]:
    """A checkpoint's `generation_config.json`, whose names are ours, as GGUF keys."""
    given = {f"general.sampling.{name}": generation_config.get(key) for key, name in _GGUF_NAMES.items()}
    return {f"general.sampling.{_GGUF_NAMES[key]}": value for key, value in recommended_sampling(given).items()}


def recommended_sampling(metadata: Mapping[str, Any]) -> dict[str, int | float]:
    """By our names. A value that is out of range recommends nothing."""
    values = {}
    for key, name in _GGUF_NAMES.items():
        if isinstance(value := metadata.get(f"general.sampling.{name}"), int | float):
            # Float32 spells 0.6 as 0.60000002, and a top-k of -1 means no limit.
            value = max(value, 0) if key == "top_k" else round(value, 6)
            with suppress(RedkilnError):
                values[key] = getattr(parse_settings({key: value}), key)
    return values
