"""A preset's tiles as text, such as `2x32x1x2`, so that a setting can change one."""

from typing import Any

from msgspec.structs import fields, replace

from redkiln.presets.preset import AttentionTile, MatrixTile, MatvecTile, Preset, ScanTile, SplitTile

_POWERS = tuple(2**power for power in range(9))
_MOST_LOADS = 32
_WARPS, _STAGES = _POWERS[:6], (1, 2, 3, 4)
# Bounded, because a shared file may hold a tile, and a huge one keeps the compiler busy for hours.
_SIZES: dict[object, dict[str, tuple[int, ...] | range]] = {
    MatvecTile: {"rows": _POWERS[:7], "groups": _POWERS[2:], "warps": _WARPS, "unroll": range(1, 9)},
    SplitTile: {"programs": range(2, 1025), "keys": _POWERS[4:8], "warps": _WARPS[:4], "stages": _STAGES},
    AttentionTile: {"queries": _POWERS[4:], "keys": _POWERS[4:8], "warps": _WARPS[:4], "stages": _STAGES},
    ScanTile: {"values": _POWERS[4:8], "warps": _WARPS[:5], "stages": _STAGES},
    MatrixTile: {
        "tokens": _POWERS[4:],
        "rows": _POWERS[4:],
        "depth": _POWERS[5:],
        "warps": _WARPS[:5],
        "stages": _STAGES,
    },
}
TILE_SIZES = {field.name: _SIZES[field.type] for field in fields(Preset) if field.type in _SIZES}
"""For each tile that can be set, its sizes in order, and what each may be."""


def parse_tile(name: str, text: str) -> dict[str, int]:
    """Raises ValueError with the form that `name` takes."""
    allowed, parts = TILE_SIZES[name], text.split("x")
    if len(parts) != len(allowed) or not all(part.isdecimal() for part in parts):
        raise ValueError(f"Write it as {'x'.join(key.upper() for key in allowed)}.")
    sizes = dict(zip(allowed, map(int, parts), strict=True))
    for key, choices in allowed.items():
        if sizes[key] not in choices:
            listed = f"{choices[0]} to {choices[-1]}" if isinstance(choices, range) else ", ".join(map(str, choices))
            raise ValueError(f"Its {key} may be {listed}.")
    if "groups" in sizes and sizes["groups"] > 64 * sizes["warps"]:
        raise ValueError("It needs a thread for each of its groups: add warps.")
    if "groups" in sizes and sizes["rows"] * sizes["groups"] * sizes["unroll"] > _MOST_LOADS * 32 * sizes["warps"]:
        raise ValueError(f"It gives a thread over {_MOST_LOADS} groups at once: add warps.")
    return sizes


def with_tiles(preset: Preset, texts: dict[str, str]) -> Preset:
    tiles: dict[str, Any] = {
        name: replace(getattr(preset, name), **parse_tile(name, text)) for name, text in texts.items()
    }
    return replace(preset, **tiles)


def tile_texts(preset: Preset) -> dict[str, str]:
    return {
        name: "x".join(str(getattr(getattr(preset, name), key)) for key in keys) for name, keys in TILE_SIZES.items()
    }
