"""The line that follows a download while the user does something else."""

from textual.widgets import Static

from redkiln.app.common.display import printable
from redkiln.app.library.hub.downloads import describe_download
from redkiln.app.tui.common.downloads import REFRESH_S, downloads_of


class DownloadLine(Static):
    DEFAULT_CSS = """
    DownloadLine {
        display: none; height: 1; padding: 0 1; color: $text-muted; text-wrap: nowrap; text-overflow: ellipsis;
    }
    """

    def __init__(self) -> None:
        super().__init__(markup=False)
        self.is_muted = False

    def on_mount(self) -> None:
        self.set_interval(2 * REFRESH_S, self.redraw)

    def redraw(self) -> None:
        active = sorted(
            (one for one in downloads_of(self.app).all if one.is_active), key=lambda one: one.state != "running"
        )
        self.display = bool(active) and not self.is_muted
        if self.display:
            queued = f" · {len(active) - 1} queued" if active[1:] else ""
            self.update(printable(f"↓ {describe_download(active[0])} · {active[0].title}{queued}"), layout=False)
