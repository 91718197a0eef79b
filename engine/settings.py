"""The one typed record of everything a user can set."""

import difflib
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, get_args, get_origin

import msgspec
from msgspec import Meta

from redkiln.engine.errors import RedkilnError

EngineName = Literal["llamacpp", "triton"]
Overrides = dict[str, Any]
Share = Annotated[float, Meta(ge=0, le=1)]
Count = Annotated[int, Meta(ge=1, le=2**24)]
ByteCount = Annotated[int, Meta(ge=2**20)]

TRITON_ONLY = ("graph", "prefill_gemm", "prefill_attention", "wide_loads", "stagger")

PENALTY_WINDOW = 64
"""How many of the latest tokens the penalties look at, on both engines."""


class Sampling(msgspec.Struct, frozen=True, kw_only=True):
    """How a reply is drawn. Applied in this order: penalties, top-k, top-p, min-p, temperature."""

    temperature: Annotated[float, Meta(ge=0, le=100)] = 0.7
    top_k: Annotated[int, Meta(ge=0, le=2**24)] = 40
    top_p: Share = 0.95
    min_p: Share = 0.05
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] = 1.0
    presence_penalty: Annotated[float, Meta(ge=-100, le=100)] = 0.0
    seed: Annotated[int, Meta(ge=0, lt=2**32 - 1)] | None = None
    max_tokens: Count | None = None
    stop: tuple[Annotated[str, Meta(min_length=1)], ...] = ()


class Settings(Sampling, frozen=True, kw_only=True):
    """None, written `auto`, leaves a value to the card's preset, the model and the machine."""

    engine: EngineName | None = None
    runtime: str | None = None
    gpu: str | None = None
    preset: str | None = None
    context: Annotated[int, Meta(ge=16, le=2**24)] | None = None
    prefill_chunk: Count | None = None
    kv_type: Literal["f16", "bf16", "f32", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0"] = "f16"
    flash_attention: bool | None = None
    vram_budget: ByteCount | None = None
    ram_budget: ByteCount | None = None
    memory_check: bool = True
    threads: Annotated[int, Meta(ge=1, le=512)] | None = None
    gpu_layers: Annotated[int, Meta(ge=0, le=2**16)] | None = None
    graph: bool | None = None
    prefill_gemm: Literal["triton", "vendor"] | None = None
    prefill_attention: Literal["triton", "vendor"] | None = None
    wide_loads: bool | None = None
    stagger: bool | None = None

    def sampling(self) -> Sampling:
        return Sampling(**{key: getattr(self, key) for key in Sampling.__struct_fields__})


_FIELDS = {field.name: field for field in msgspec.structs.fields(Settings)}
_SWITCH_WORDS = {"on": True, "true": True, "yes": True, "off": False, "false": False, "no": False}


def parse_settings(*layers: Mapping[str, Any]) -> Settings:
    """Merge `layers`, later over earlier. Values may be typed, or text as on a command line."""
    merged = {key: _parse_value(key, value) for layer in layers for key, value in layer.items()}
    return Settings(**merged)


def nearest(name: str, known: list[str]) -> str:
    return difflib.get_close_matches(name.lower(), known, n=1, cutoff=0)[0]


def _parse_value(key: str, given: object) -> Any:
    if key not in _FIELDS:
        raise RedkilnError(f"Unknown setting {key!r}.", f"Did you mean {nearest(key, list(_FIELDS))!r}?")
    field = _FIELDS[key]
    kinds = (field.type, *get_args(field.type))
    value = given
    if key == "stop":
        value = [given] if isinstance(given, str) else given
    elif isinstance(given, str):
        word = given.strip().lower()
        if word == "auto":
            return field.default
        value = _SWITCH_WORDS.get(word, word) if bool in kinds else _bytes(word) if ByteCount in kinds else word
    elif key == "gpu" and isinstance(given, int):
        value = str(given)
    try:
        return msgspec.convert(value, field.type, strict=False)
    except msgspec.ValidationError as error:
        choices = [choice for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]
        choices += ["on", "off"] if bool in kinds else []
        choices += ["a size such as 12GiB"] if ByteCount in kinds else []
        fix = f"Use one of: {', '.join([*choices, 'auto'])}." if choices else f"{error}.".replace("`", "")
        raise RedkilnError(f"Setting {key!r} cannot be {given!r}.", fix) from error


def _bytes(word: str) -> int | str:
    """Cards are sold in binary units, so GB means GiB. Text that is no size is left for the type check."""
    size = re.fullmatch(r"(\d+(?:\.\d+)?) ?([mg])i?b?", word)
    return round(float(size[1]) * 2 ** (30 if size[2] == "g" else 20)) if size else word
