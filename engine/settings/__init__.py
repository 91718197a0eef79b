"""The one typed record of everything a user can set."""

import difflib
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, get_args, get_origin

import msgspec
from msgspec import Meta

from redkiln.engine.common.errors import RedkilnError, quoted
from redkiln.presets.tiles import TILE_SIZES, parse_tile
from redkiln.presets.variables import UNSET, allowed_variables

EngineName = Literal["llamacpp", "triton"]
Overrides = dict[str, Any]
"""Flat: a member of the settings `env` and `tiles` has a key of its own, such as `tiles.gemm`."""
Share = Annotated[float, Meta(ge=0, le=1)]
Count = Annotated[int, Meta(ge=1, le=2**24)]
ByteCount = Annotated[int, Meta(ge=2**20)]

TRITON_ONLY = ("graph", "prefill_gemm", "prefill_attention", "wide_loads", "stagger", "persistent_kernel", "tail_skip")
LLAMACPP_ONLY = ("load_mode", "gpu_layers", "cpu_expert_layers", "expert_offload", "expert_cpu_share")
SPECULATION_KEYS = ("speculation", "draft_tokens")

LIVE_KEYS = (*TRITON_ONLY, "tiles", "threads", "prefill_chunk", "kv_type", "flash_attention")
"""These can change while the weights stay loaded."""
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
    profile: bool = True
    context: Annotated[int, Meta(ge=16, le=2**24)] | None = None
    prefill_chunk: Count | None = None
    kv_type: Literal["f16", "bf16", "f32", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0"] = "f16"
    flash_attention: bool | None = None
    vram_budget: ByteCount | None = None
    ram_budget: ByteCount | None = None
    checkpoint_budget: ByteCount = 2**30
    cache_ram: ByteCount | None = None
    memory_check: bool = True
    threads: Annotated[int, Meta(ge=1, le=512)] | None = None
    gpu_layers: Annotated[int, Meta(ge=0, le=2**16)] | None = None
    load_mode: Literal["none", "mmap"] | None = None
    cpu_expert_layers: Annotated[int, Meta(ge=0, le=2**16)] | None = None
    expert_offload: Literal["layers", "cache"] | None = None
    expert_cache: ByteCount | None = None
    expert_cpu_share: Share | None = None
    tail_skip: Share | None = None
    speculation: Literal["off", "lookup", "mtp"] = "off"
    draft_tokens: Annotated[int, Meta(ge=1, le=7)] = 3
    graph: bool | None = None
    prefill_gemm: Literal["triton", "vendor"] | None = None
    prefill_attention: Literal["triton", "vendor"] | None = None
    wide_loads: bool | None = None
    stagger: bool | None = None
    persistent_kernel: bool | None = None
    tiles: dict[str, str] = {}
    env: dict[str, str] = {}

    @property
    def step_tokens(self) -> int:
        """The most that one decode step runs."""
        return 1 if self.speculation == "off" else 1 + self.draft_tokens

    @property
    def offloads_experts(self) -> bool:
        """Of the settings that took effect: whether some experts are outside VRAM."""
        return bool(self.cpu_expert_layers or self.expert_cache)

    def sampling(self) -> Sampling:
        return Sampling(**{key: getattr(self, key) for key in Sampling.__struct_fields__})


_FIELDS = {field.name: field for field in msgspec.structs.fields(Settings)}
_GROUPS = ("env", "tiles")
_SWITCH_WORDS = {"on": True, "true": True, "yes": True, "off": False, "false": False, "no": False}


def parse_settings(*layers: Mapping[str, Any]) -> Settings:
    """Merge `layers`, later over earlier. Values may be typed, or text as on a command line."""
    merged: dict[str, Any] = {group: {} for group in _GROUPS}
    for key, given in (entry for layer in layers for entry in flattened(layer).items()):
        group, dot, member = key.partition(".")
        if not (dot and group in _GROUPS):
            merged[key] = _parse_value(key, given)
        elif (value := _parse_member(group, member, given)) is None:
            merged[group].pop(member, None)
        else:
            merged[group][member] = value
    return Settings(**merged)


def flattened(layer: Mapping[str, Any]) -> Overrides:
    flat: Overrides = {}
    for key, value in layer.items():
        is_group = key in _GROUPS and isinstance(value, Mapping)
        flat |= {f"{key}.{member}": given for member, given in value.items()} if is_group else {key: value}
    return flat


def with_speculation_of(loaded: Settings, settings: Settings) -> Settings:
    """Speculation cannot change while the weights stay loaded."""
    return msgspec.structs.replace(settings, **{key: getattr(loaded, key) for key in SPECULATION_KEYS})


def without_sampling(overrides: Overrides) -> Overrides:
    """Those that a load depends on."""
    return {key: value for key, value in overrides.items() if key not in Sampling.__struct_fields__}


def is_triton_only(key: str) -> bool:
    return key.partition(".")[0] in (*TRITON_ONLY, "tiles")


def value_of(settings: Settings, key: str) -> Any:
    """By its flat key. A variable that is absent is `unset`."""
    group, dot, member = key.partition(".")
    return getattr(settings, group).get(member, UNSET if group == "env" else None) if dot else getattr(settings, key)


def spelled(value: object) -> str:
    """As on a command line."""
    return "auto" if value is None else ("on" if value else "off") if isinstance(value, bool) else str(value)


def nearest(name: str, known: list[str]) -> str:
    spellings = {one.lower(): one for one in known}
    return spellings[difflib.get_close_matches(name[:100].lower(), spellings, n=1, cutoff=0)[0]]


def _parse_value(key: str, given: object) -> Any:
    if key not in _FIELDS:
        raise RedkilnError(f"Unknown setting {quoted(key)}.", f"Did you mean {nearest(key, list(_FIELDS))!r}?")
    if key in _GROUPS:
        raise RedkilnError(
            f"Setting {key!r} cannot be {quoted(given)}.", f"Set one member at a time: {key}.NAME=VALUE."
        )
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
    elif key == "speculation" and given is False:
        value = "off"
    elif key == "gpu" and type(given) is int:
        value = str(given)
    try:
        msgspec.json.encode(converted := msgspec.convert(value, field.type, strict=False))  # as it will be sent
        return converted
    except UnicodeError as error:
        raise RedkilnError(
            f"Setting {key!r} cannot be {quoted(given)}.", "It holds bytes that are not text."
        ) from error
    except msgspec.ValidationError as error:
        choices = [choice for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]
        choices += ["on", "off"] if bool in kinds else []
        choices += ["a size such as 12GiB"] if ByteCount in kinds else []
        fix = f"Use one of: {', '.join([*choices, 'auto'])}." if choices else _expectation(str(error))
        raise RedkilnError(f"Setting {key!r} cannot be {quoted(given)}.", fix) from error


def _expectation(complaint: str) -> str:
    wanted = re.match(r"Expected `(int|float)[^`]*`, got", complaint)
    return f"Give a {'whole ' * (wanted[1] == 'int')}number, or auto." if wanted else f"{complaint}.".replace("`", "")


def _parse_member(group: str, member: str, given: object) -> str | None:
    text = str(given).strip().lower()
    if group == "tiles" and member not in TILE_SIZES:
        raise RedkilnError(f"There is no tile {quoted(member)}.", f"Use one of: {', '.join(TILE_SIZES)}.")
    if group == "env" and member not in allowed_variables():
        hint = f"Did you mean {nearest(member, list(allowed_variables()))}?"
        raise RedkilnError(f"The variable {quoted(member)} is not on redkiln's allow-list.", hint)
    if text == "auto":
        return None
    try:
        if group == "tiles":
            return "x".join(map(str, parse_tile(member, text).values()))
        if text not in (choices := (*allowed_variables()[member].values, UNSET)):
            raise ValueError(f"Use one of: {', '.join(choices)}.")
    except ValueError as error:
        raise RedkilnError(f"Setting '{group}.{member}' cannot be {quoted(given)}.", str(error)) from error
    return text


def _bytes(word: str) -> int | str:
    """Cards are sold in binary units, so GB means GiB. Text that is no size is left for the type check."""
    size = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([mg])i?b?", word)
    return round(float(size[1]) * 2 ** (30 if size[2] == "g" else 20)) if size else word
