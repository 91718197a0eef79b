"""The TOML that people write: the config file and knob files. A mistake is shown with its line."""

import re
import tomllib
from pathlib import Path
from typing import Any

from redkiln.engine.common.errors import RedkilnError, quoted
from redkiln.engine.common.storage import check_version
from redkiln.engine.common.units import MIB

LARGEST_TOML = MIB
# tomllib takes memory as the square of a key's parts, and Python will not print a number of thousands of digits.
_ENDLESS = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){32}|\b0[xob]\w{999}""")
_USUAL_SLIPS = {
    "[\u2018\u2019\u201c\u201d]": "Use straight quotes, not typographic ones.",
    "[\u00a0\u200b\u3000\ufeff]": "It holds a special or invisible space. Type the line again.",
    r'"[^"]*\\': r"Put text with backslashes in single quotes, such as 'D:\models'.",
    r"=\s*(True|TRUE|False|FALSE)\b": "Write true and false in lower case.",
    r"=\s*\d+,\d": "Write a number with a decimal point, and no commas.",
    r"=\s*(?!true|false)\d*[^\W\d]": "Put text in quotes.",
}


def parse_toml(name: str, text: str, newest_version: int) -> dict[str, Any]:
    """Without its `format_version`, which may be left out."""
    if endless := _ENDLESS.search(text):
        line = text.count("\n", 0, endless.start()) + 1
        raise RedkilnError(f"{name}, line {line}: A key or a number is far too long.")
    try:
        table = tomllib.loads(text)
    except RecursionError as error:
        raise RedkilnError(f"{name} is not valid TOML: it is nested too deeply.") from error
    except ValueError as error:
        raise _explained(name, text.rstrip("\n").split("\n"), str(error)) from error
    if type(version := table.pop("format_version", newest_version)) is not int:
        raise RedkilnError(f"In {name}, format_version must be a whole number.")
    check_version(Path(name), version, newest_version)
    return table


def _explained(name: str, lines: list[str], complaint: str) -> RedkilnError:
    complaint = complaint.replace("end of document", f"line {len(lines)}")
    place = re.search(r"at line (\d+)[^(]*\)$", complaint)
    line = lines[min(int(place[1]), len(lines)) - 1].strip()[:200] if place else ""
    hint = next((hint for slip, hint in _USUAL_SLIPS.items() if re.search(slip, line)), "")
    fix = f"The line reads: {line if line.isprintable() else quoted(line)}  {hint}".strip() if line else ""
    return RedkilnError(f"{name} is not valid TOML: {complaint[-300:]}.", fix)
