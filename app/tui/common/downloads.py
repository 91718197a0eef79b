"""The app's downloads, which outlive every screen, and the notices of how each ended."""

from typing import Any
from weakref import WeakKeyDictionary

from textual.app import App

from redkiln.app.common.display import printable
from redkiln.app.library.hub.downloads import Download, Downloads
from redkiln.engine.common.errors import RedkilnError

REFRESH_S = 0.25
_by_app: WeakKeyDictionary[App[Any], Downloads] = WeakKeyDictionary()


def downloads_of(app: App[Any]) -> Downloads:
    return _by_app.setdefault(app, Downloads())


def watch_downloads(app: App[Any]) -> None:
    """Call once, as the app starts."""
    downloads, told = downloads_of(app), set[Download]()

    def announce() -> None:
        for download in (one for one in downloads.all if one.state in ("done", "failed") and one not in told):
            told.add(download)
            if getattr(app.screen, "shows_downloads", False):
                continue
            if download.problem:
                text = f"The download of {download.title} failed. {download.problem}"
                app.notify(printable(text), severity="error", markup=False, timeout=20)
            else:
                app.notify(
                    printable(f"{download.title} is downloaded, and ready under Models."), markup=False, timeout=10
                )

    app.set_interval(REFRESH_S, announce)
    try:
        for download in downloads.resume_interrupted():
            app.notify(printable(f"Going on with the download of {download.title}."), markup=False)
    except (RedkilnError, OSError) as error:
        app.notify(printable(str(error)), severity="warning", markup=False)
