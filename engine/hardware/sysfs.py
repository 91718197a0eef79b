"""Reading /sys, or the capture that `REDKILN_SYSFS` names in its place."""

import os
from pathlib import Path


def sysfs_root() -> Path:
    return Path(os.environ.get("REDKILN_SYSFS") or "/sys")


def is_replay() -> bool:
    return bool(os.environ.get("REDKILN_SYSFS"))


def read_text(path: Path) -> str:
    """Empty where the file is missing or refuses: a sleeping card answers with EPERM or EBUSY."""
    try:
        return path.read_bytes().replace(b"\0", b"").decode(errors="replace").strip()
    except OSError:
        return ""


def read_number(path: Path, base: int = 10) -> int | None:
    try:
        return int(read_text(path), base)
    except ValueError:
        return None


def read_pairs(path: Path, separator: str) -> dict[str, str]:
    pairs = (line.partition(separator) for line in read_text(path).splitlines())
    return {key.strip(): value.strip() for key, _, value in pairs}


def numbered(folder: Path, prefix: str = "") -> list[Path]:
    """The entries named `prefix` and a number, in numeric order."""
    try:
        entries = [entry for entry in folder.glob(prefix + "*") if entry.name.removeprefix(prefix).isdigit()]
    except OSError:
        return []
    return sorted(entries, key=lambda entry: int(entry.name.removeprefix(prefix)))
