"""Running uv: into a log, apart from the user's own uv settings, and stoppable from any thread."""

import os
import re
import subprocess
import threading
from contextlib import suppress
from pathlib import Path

import psutil
from uv import find_uv_bin

from redkiln.app.common.privacy import without_secrets
from redkiln.engine.common.errors import RedkilnError, Stopped

# The first three would outrank a recipe's index, and could bring another torch. The others clash with its flags.
_DROPPED_VARIABLES = (
    "UV_INDEX",
    "UV_EXTRA_INDEX_URL",
    "UV_TORCH_BACKEND",
    "UV_PYTHON_PREFERENCE",
    "UV_NO_MANAGED_PYTHON",
)
_NETWORK_WORDS = ("dns error", "error sending request", "timed out", "tcp connect error")
_POLL_S = 0.2


class NotPublished(RedkilnError):
    """The index answered, and has nothing that fits."""


class Uv:
    def __init__(self, log: Path, stop: threading.Event) -> None:
        self._log, self._stop = log, stop
        self._process: psutil.Popen | None = None

    def run(self, arguments: list[str], what: str, fix: str = "") -> None:
        variables = {name: value for name, value in os.environ.items() if name not in _DROPPED_VARIABLES}
        variables["UV_NO_WRAP"] = "1"  # a cause is read from one line
        with self._log.open("a+", encoding="utf-8", errors="replace") as log:
            start = log.tell()
            command = [find_uv_bin(), "--no-config", "--color", "never", *arguments]
            process = psutil.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=variables)
            if (code := self._wait(process)) == 0:
                return
            log.seek(start)
            cause = without_secrets(_cause_in(log.read())) or f"uv ended with code {code}"
        kind = NotPublished if "No solution found" in cause else RedkilnError
        raise kind(f"{what} failed: {cause}.", f"{fix} The log is {self._log}.".strip())

    def kill(self) -> None:
        """uv, and the compilers that it started."""
        with suppress(psutil.NoSuchProcess):
            for started in (*self._process.children(recursive=True), self._process) if self._process else ():
                with suppress(psutil.NoSuchProcess):
                    started.kill()

    def _wait(self, process: psutil.Popen) -> int | None:
        self._process = process
        try:
            while not self._stop.is_set():
                with suppress(psutil.TimeoutExpired):
                    code = process.wait(_POLL_S)
                    if not self._stop.is_set():
                        return code
            raise Stopped
        except BaseException:
            self.kill()
            raise


def _cause_in(output: str) -> str:
    if any(word in output.lower() for word in _NETWORK_WORDS):
        return "it is out of reach"
    # uv's error, then its chain of causes, of which the last says most. Older versions draw the chain as a tree.
    chain = re.findall(r"^\s*(?:error:|cause:|Caused by:|\u00d7|[├╰]─▶) (.+?)[.:]?$", output, re.MULTILINE)
    return ": ".join(dict.fromkeys(chain[:1] + chain[-1:]))
