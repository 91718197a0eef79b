"""What a checkup found. Text that is not our own, an error or a log, goes through `shareable` first."""

import re
import sys
import tempfile
from pathlib import Path

import msgspec

from redkiln.app.common.privacy import without_private
from redkiln.engine.api.events import Event
from redkiln.engine.common.paths import config_file, data_dir
from redkiln.engine.hardware.health import Finding

# The folders of an absolute path. Those of the kernel's devices say what went wrong, and are nobody's own.
_FOLDERS = re.compile(r"(?<![\w.:/\\…])(?!/(?:dev|sys)/)(?:[A-Za-z]:|…)?[/\\]+(?:[^\s/\\\"'`:]+[/\\]+)+")
_CREDENTIALS = re.compile(r"(?<=://)[^/\s]+@")


class Check(Event, frozen=True, tag=False):
    name: str
    ok: bool
    detail: str
    log: str = ""
    """Of a failure: the last lines that the engine wrote."""


class Timing(msgspec.Struct, frozen=True):
    runtime: str
    model: str
    prefill_tps: float
    decode_tps: float
    decode_gb_per_s: float
    share_of_bandwidth: float | None


class Checkup(msgspec.Struct):
    machine: dict[str, str] = {}
    findings: list[Finding] = []
    checks: list[Check] = []
    bandwidth_gb_per_s: dict[str, float] = {}
    """By `gpu` or `cpu`: the highest that any runtime measured."""
    timings: list[Timing] = []
    unfinished: str | None = None
    """Until the checkup has ended, the last check that it began."""
    seconds: float = 0.0

    @property
    def failed(self) -> list[Check]:
        return [check for check in self.checks if not check.ok]


def shareable(text: str) -> str:
    """Of a path only the file's name stays: any folder may be named after its owner, an employer or a project."""
    # These may hold spaces, at which the pattern would stop.
    known = data_dir(), config_file().parent, Path(__file__).parents[3], sys.prefix, sys.base_prefix, Path.home()
    for folder in sorted(map(str, (*known, tempfile.gettempdir())), key=len, reverse=True):
        if len(Path(folder).parts) > 1:
            for spelling in (folder, repr(folder)[1:-1]):
                text = re.sub(rf"(?<![\w.]){re.escape(spelling)}(?![\w-])", "…", text)
    return without_private(_FOLDERS.sub("…/", _CREDENTIALS.sub("", text)))
