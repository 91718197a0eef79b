"""Where user data lives. Nothing here creates a folder."""

import os
from pathlib import Path

import platformdirs

from redkiln.engine.common.errors import RedkilnError


def _moved_home() -> Path | None:
    moved = os.environ.get("REDKILN_HOME")
    try:
        return Path(moved).expanduser().absolute() if moved else None
    except RuntimeError as error:
        raise RedkilnError(
            f"REDKILN_HOME is {moved}, but that user has no home folder.", "Give a full path."
        ) from error


def data_dir() -> Path:
    return _moved_home() or platformdirs.user_data_path("redkiln", appauthor=False)


def config_file() -> Path:
    return (_moved_home() or platformdirs.user_config_path("redkiln", appauthor=False)) / "config.toml"


def models_dir() -> Path:
    return data_dir() / "models"


def runtimes_dir() -> Path:
    return data_dir() / "runtimes"


def profiles_dir() -> Path:
    return data_dir() / "profiles"


def rates_dir() -> Path:
    return data_dir() / "rates"


def knobs_dir() -> Path:
    return config_file().with_name("knobs")


def worker_log() -> Path:
    return data_dir() / "logs" / "worker.log"


def worker_lock() -> Path:
    return data_dir() / "worker.lock"
