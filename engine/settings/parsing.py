"""From what a user typed, or a file holds, to checked `Settings`."""

import difflib
import re
from collections.abc import Mapping
from typing import Any

import msgspec

from redkiln.engine.common.errors import RedkilnError, quoted
from redkiln.engine.settings.keys import DECLARED, flattened, has_members
from redkiln.engine.settings.load import Settings
from redkiln.presets.tiles import TILE_SIZES, parse_tile
from redkiln.presets.variables import UNSET, allowed_variables

_MOST_REMOTES = 8
_SWITCH_WORDS = {"on": True, "true": True, "yes": True, "off": False, "false": False, "no": False}


def parse_settings(*layers: Mapping[str, Any]) -> Settings:
    """Merge `layers`, later over earlier. Values may be typed, or text as on a command line."""
    merged: dict[str, Any] = {group: {} for group in DECLARED if has_members(group)}
    for key, given in (entry for layer in layers for entry in flattened(layer).items()):
        group, dot, member = key.partition(".")
        if not (dot and has_members(group)):
            merged[key] = _parse_value(key, given)
        elif (value := _parse_member(group, member, given)) is None:
            merged[group].pop(member, None)
        else:
            merged[group][member] = value
    return Settings(**merged)


def nearest(name: str, known: list[str]) -> str:
    spellings = {one.lower(): one for one in known}
    return spellings[difflib.get_close_matches(name[:100].lower(), spellings, n=1, cutoff=0)[0]]


def _parse_value(key: str, given: object) -> Any:
    if key not in DECLARED:
        raise RedkilnError(f"Unknown setting {quoted(key)}.", f"Did you mean {nearest(key, list(DECLARED))!r}?")
    if has_members(key):
        raise RedkilnError(
            f"Setting {key!r} cannot be {quoted(given)}.", f"Set one member at a time: {key}.NAME=VALUE."
        )
    field = DECLARED[key]
    value = given
    if key == "remote":
        return _addresses(given)
    if field.is_list:
        value = [given] if isinstance(given, str) else given
    elif isinstance(given, str):
        word = given.strip().lower()
        if word == "auto":
            return field.default
        word = given.strip() if key in ("draft_model", "projector") else word  # a path keeps its case
        value = _SWITCH_WORDS.get(word, word) if field.is_switch else _bytes(word) if field.is_size else word
    elif key == "speculation" and given is False:
        value = "off"
    elif key == "gpu" and type(given) in (int, list):
        value = ",".join(map(str, given)).lower() if isinstance(given, list) else str(given)
    try:
        msgspec.json.encode(converted := msgspec.convert(value, field.type, strict=False))  # as it will be sent
        return converted
    except UnicodeError as error:
        raise RedkilnError(
            f"Setting {key!r} cannot be {quoted(given)}.", "It holds bytes that are not text."
        ) from error
    except msgspec.ValidationError as error:
        choices = ("a size such as 12GiB",) if field.is_size else field.choices
        fix = f"Use one of: {', '.join([*choices, 'auto'])}." if choices else _expectation(str(error))
        raise RedkilnError(f"Setting {key!r} cannot be {quoted(given)}.", fix) from error


def _addresses(given: object) -> tuple[str, ...]:
    listed = given if isinstance(given, list | tuple) else [given]
    addresses = [one.strip().lower() for text in listed for one in str(text).split(",") if one.strip()]
    if addresses in (["auto"], ["none"]):
        return ()
    for address in addresses:
        # llama.cpp speaks only IPv4.
        parts = re.fullmatch(r"[a-z0-9][a-z0-9_.-]{0,252}:([0-9]{1,5})", address)
        if not (parts and 0 < int(parts[1]) < 2**16):
            raise RedkilnError(
                f"Setting 'remote' cannot be {quoted(address)}.", "Give HOST:PORT, as in localhost:50052."
            )
    if len(set(addresses)) < len(addresses) or len(addresses) > _MOST_REMOTES:
        raise RedkilnError(f"Setting 'remote' takes up to {_MOST_REMOTES} addresses, each of them once.")
    return tuple(addresses)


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
