"""The doctor's findings, each with its fix."""

import asyncio
import time
from typing import ClassVar

from textual import work
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.screen import Screen
from textual.widgets import Static

from redkiln.app.common.display import printable
from redkiln.app.config.file import machine_settings
from redkiln.app.setup.doctor import Diagnosis, diagnose, write_report
from redkiln.app.tui.keys.advice import with_app_keys
from redkiln.app.tui.keys.bindings import key_for
from redkiln.app.tui.screens.setup import SetupScreen
from redkiln.app.tui.widgets.footer import FittedFooter
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.common.paths import data_dir
from redkiln.engine.settings import Overrides


class DoctorScreen(Screen[None]):
    DEFAULT_CSS = """
    DoctorScreen VerticalScroll { padding: 0 2; scrollbar-size-vertical: 1; }
    DoctorScreen .heading { color: $primary; text-style: bold; margin-top: 1; }
    DoctorScreen .detail { color: $text-muted; padding-left: 2; }
    DoctorScreen .finding { color: $text-warning; }
    DoctorScreen .fix { padding-left: 2; margin-bottom: 1; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape,f3", "dismiss", "Back", id="back", tooltip="Go back"),
        Binding("s", "setup", "Set up runtimes", id="setup", tooltip="Install the engines for this card"),
        Binding("r", "report", "Write a report", id="report", tooltip="Save what was found, for a bug report"),
    ]

    def __init__(self, overrides: Overrides) -> None:
        super().__init__()
        self._overrides = overrides
        self._page = VerticalScroll(Static("Looking at this machine…", classes="heading"))

    def compose(self) -> ComposeResult:
        yield from (self._page, FittedFooter())

    def on_screen_resume(self) -> None:
        self._examine()

    def action_setup(self) -> None:
        self.app.push_screen(SetupScreen(self._overrides))

    async def action_report(self) -> None:
        folder = data_dir() / "reports" / time.strftime("%Y-%m-%d-%H%M%S")
        try:
            await asyncio.to_thread(write_report, folder, machine_settings(self._overrides))
            self.notify(f"Wrote {folder}", markup=False, timeout=20)
        except (RedkilnError, OSError) as error:
            self.notify(str(error), severity="error", markup=False)

    @work(exclusive=True)
    async def _examine(self) -> None:
        try:
            diagnosis = await asyncio.to_thread(diagnose, machine_settings(self._overrides))
            lines = _lines(diagnosis, key_for(self, "setup"))
        except (RedkilnError, OSError) as error:
            lines = [(str(error), "finding")]
        lines = [(with_app_keys(self, text), kind) for text, kind in lines]
        await self._page.remove_children()
        await self._page.mount_all(Static(printable(text), markup=False, classes=kind) for text, kind in lines)


def _lines(diagnosis: Diagnosis, setup_key: str) -> list[tuple[str, str]]:
    lines = [("GPUs", "heading")] + ([] if diagnosis.gpus else [("none", "")])
    for index, card in enumerate(diagnosis.gpus):
        lines += [(f"{index}: {card.name}{' (selected)' if card.selected else ''}", ""), (card.describe(), "detail")]
    lines += [("Runtimes", "heading"), *((title, "") for title in diagnosis.runtimes), ("Findings", "heading")]
    for finding in diagnosis.findings:
        fix = finding.fix.replace("Run `redkiln setup`", f"Press {setup_key} to set up the runtimes")
        lines += [(finding.message, "finding"), (f"Fix: {fix}", "fix")]
    return lines + ([] if diagnosis.findings else [("Nothing is wrong.", "")])
