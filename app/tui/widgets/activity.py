"""The line that names what the app is waiting for."""

from textual.app import ComposeResult
from textual.containers import Horizontal
from textual.widgets import Label, ProgressBar

from redkiln.app.display import describe_progress
from redkiln.engine.events import Progress


class Activity(Horizontal):
    DEFAULT_CSS = """
    Activity { height: 1; padding: 0 1; }
    Activity Label { width: 1fr; color: $text-accent; text-wrap: nowrap; text-overflow: ellipsis; }
    Activity ProgressBar { display: none; }
    Activity Bar { width: 18; }
    """

    def __init__(self) -> None:
        super().__init__()
        self._label = Label(markup=False)
        self._bar = ProgressBar(total=1, show_eta=False, show_percentage=False)
        self.progress: Progress | None = None

    def compose(self) -> ComposeResult:
        yield from (self._label, self._bar)

    def show(self, progress: Progress | None) -> None:
        if progress == self.progress:
            return
        self.progress = progress
        self._label.update(describe_progress(progress) if progress else "")
        self._bar.display = bool(progress and progress.total)
        if progress and progress.total:
            self._bar.update(total=progress.total, progress=progress.done)
