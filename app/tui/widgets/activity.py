"""The line that names what the app is waiting for, or else gives a hint."""

from textual.app import ComposeResult
from textual.containers import Horizontal
from textual.widgets import Label, ProgressBar

from redkiln.app.common.display import describe_progress, printable
from redkiln.engine.api.events import Progress


class Activity(Horizontal):
    DEFAULT_CSS = """
    Activity { height: 1; padding: 0 1; }
    Activity Label { width: 1fr; color: $text-accent; text-wrap: nowrap; text-overflow: ellipsis; }
    Activity Label.hint { color: $text-muted; }
    Activity ProgressBar { display: none; }
    Activity Bar { width: 18; }
    """

    def __init__(self) -> None:
        super().__init__()
        self._label = Label(markup=False)
        self._bar = ProgressBar(total=1, show_eta=False, show_percentage=False)
        self.progress: Progress | None = None
        self._hint = ""

    def compose(self) -> ComposeResult:
        yield from (self._label, self._bar)

    def show(self, progress: Progress | None) -> None:
        if progress == self.progress:
            return
        self.progress = progress
        self._label_it()
        has_room = progress and len(describe_progress(progress)) + 20 <= self.app.size.width
        self._bar.display = bool(progress and progress.total and (has_room or progress.unit != "bytes"))
        if progress and progress.total:
            self._bar.update(total=progress.total, progress=progress.done)

    def show_hint(self, hint: str) -> None:
        if hint != self._hint:
            self._hint = hint
            self._label_it()

    def _label_it(self) -> None:
        self._label.update(printable(describe_progress(self.progress)) if self.progress else self._hint)
        self._label.set_class(not self.progress, "hint")
