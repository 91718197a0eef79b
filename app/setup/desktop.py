"""redkiln in the desktop's application menu, as the freedesktop.org Desktop Entry Specification has it."""

import os
import re
import sys
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

import platformdirs

from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.common.paths import data_dir
from redkiln.engine.common.storage import replacing

_ESCAPES = str.maketrans({"\\": "\\\\", "\n": "\\n", "\r": "\\r", "\t": "\\t"})


def entry_text(command: Sequence[str], program: str, icon: str) -> str:
    """The menu hides the entry once `program` is gone."""
    keys = {
        "Type": "Application",
        "Name": "redkiln",
        "GenericName": "Language model chat",
        "Comment": "Chat with language models on your own GPU",
        "Exec": " ".join(map(_quoted, command)),
        "TryExec": program,
        "Icon": icon,
        "Terminal": "true",
        "Categories": "Utility;ConsoleOnly;",
        "Keywords": "LLM;AI;chat;Radeon;GGUF;",
    }
    return "[Desktop Entry]\n" + "".join(f"{key}={value.translate(_ESCAPES)}\n" for key, value in keys.items())


def install_entry() -> Path:
    """For this very installation and data folder: a menu has neither the shell's PATH nor its variables."""
    entry, icon = _paths()
    home = ["env", f"REDKILN_HOME={data_dir()}"] if os.environ.get("REDKILN_HOME") else []
    text = entry_text([*home, sys.executable, "-P", "-m", "redkiln.app.cli"], sys.executable, str(icon))
    try:
        written = {icon: files("redkiln.app.setup").joinpath("redkiln.svg").read_bytes(), entry: text.encode()}
    except UnicodeEncodeError as error:
        raise RedkilnError("A desktop entry cannot name a folder whose name is not UTF-8.", "Rename it.") from error
    for path, data in written.items():
        with replacing(path) as aside:
            aside.write_bytes(data)
    return entry


def remove_entry() -> Path | None:
    """None if there was none."""
    entry, icon = _paths()
    was_there = entry.exists()
    for path in (entry, icon):
        path.unlink(missing_ok=True)
    return entry if was_there else None


def _paths() -> tuple[Path, Path]:
    if sys.platform != "linux":
        fix = "On Windows, find redkiln.exe with `where.exe redkiln`, and choose Pin to Start in its menu."
        raise RedkilnError("Desktop entries are for Linux.", fix)
    shared = platformdirs.user_data_path()
    return shared / "applications/redkiln.desktop", shared / "icons/hicolor/scalable/apps/redkiln.svg"


def _quoted(argument: str) -> str:
    if re.fullmatch(r"[\w@+=:,./-]+", argument):
        return argument
    return '"' + re.sub(r'["`$\\]', r"\\\g<0>", argument).replace("%", "%%") + '"'
