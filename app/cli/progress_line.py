"""A job's progress, drawn in place on stderr."""

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from redkiln.app.common.display import describe_progress, printable
from redkiln.engine.api.events import Progress

_BAR_WIDTH = 20


class ProgressLine:
    def __init__(self) -> None:
        self._console = Console(stderr=True)
        self._live: Live | None = None

    def show(self, progress: Progress) -> None:
        bar = [ProgressBar(progress.total, progress.done, _BAR_WIDTH)] if progress.total else []
        line = Table.grid(padding=(0, 1))
        line.add_row(*bar, Text(printable(describe_progress(progress))))
        if not self._live:
            # With no thread of its own, it draws nothing over a question and takes no core from a timed run.
            self._live = Live(
                console=self._console, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False
            )
            self._live.start()
            self._console.show_cursor()  # a kill would leave it hidden
        self._live.update(line, refresh=True)

    def close(self) -> None:
        """Erase it, until the next `show`."""
        if self._live:
            self._live.stop()
            self._live = None
