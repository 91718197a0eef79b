"""The models on this PC. The list follows the disks: a drive that comes back brings its models back."""

import asyncio
import threading
import time
from functools import partial

from textual import work

from redkiln.app.library.fit.assess import Fit, Machine
from redkiln.app.library.fit.browsing import Assessed, assess
from redkiln.app.library.fit.quant_families import as_model, quants_beside
from redkiln.app.library.local.inventory import Entry, Stock, take_stock
from redkiln.app.tui.common.background import in_batches, on_thread
from redkiln.app.tui.screens.models.rows import LOCAL_COLUMNS, local_row
from redkiln.app.tui.widgets.table import TableWithDetails
from redkiln.engine.common.errors import RedkilnError

_LOOK_EVERY_S = 1.0
_EMPTY = "No model is on this PC yet. The catalogue, on the next tab, has some to start with."


class LocalModels(TableWithDetails):
    def __init__(self) -> None:
        super().__init__(LOCAL_COLUMNS)
        self.stock: Stock | None = None
        self._fits: dict[Entry, Fit] = {}
        self._stop = threading.Event()

    @property
    def entries(self) -> list[Entry]:
        return self.stock.entries if self.stock else []

    @property
    def chosen(self) -> tuple[Entry, Fit | None] | None:
        entry = self.entries[self.table.cursor_row] if self.current and self.entries else None
        return (entry, self._fits.get(entry)) if entry else None

    async def quants_of_chosen(self) -> list[Entry]:
        """Those that would run here, the largest first. An error if there are not two."""
        assert self.chosen
        entry = self.chosen[0]
        found = await on_thread(partial(quants_beside, as_model(entry)))
        if len(running := [one for one in found if one not in self._fits or self._fits[one].runs]) < 2:
            cause = f"It takes two quants of {entry.title} that run on this PC to compare them."
            raise RedkilnError(cause, "Download another from the catalogue or the Hub.")
        return running

    def on_unmount(self) -> None:
        self._stop.set()

    @work(exclusive=True)
    async def follow(self, machine: Machine | None) -> None:
        """With no `machine`, models are listed with no fit."""
        assessed: set[Entry] = set()
        while True:
            started = time.monotonic()
            try:
                self.stock = await on_thread(take_stock)
            except RedkilnError as error:
                self.stock = Stock([], [error])
            # A large folder on a slow drive is looked at less often.
            pause_s = max(_LOOK_EVERY_S, 10 * (time.monotonic() - started))
            problems = "\n".join(" ".join(str(problem).splitlines()) for problem in self.stock.problems)
            self.say(problems or ("" if self.entries else _EMPTY), bool(problems))
            self._redraw()
            if machine and (new := [entry for entry in self.entries if entry not in assessed]):
                waiting = iter(new)
                async for batch in in_batches(assess(new, machine, self._stop)):
                    self._fits |= {next(waiting): one.fit for one in batch if isinstance(one, Assessed)}
                    self._redraw()
            assessed = set(self.entries)
            await asyncio.sleep(pause_s)
            while not self.screen.is_current:
                await asyncio.sleep(_LOOK_EVERY_S)

    def _redraw(self) -> None:
        self.show([local_row(entry, self._fits.get(entry)) for entry in self.entries])
