"""Where a sweep's record is kept while it grows."""

import time
from itertools import count
from pathlib import Path

from redkiln.app.common.destination import AlreadyThere, Destination
from redkiln.app.rates.export import exported
from redkiln.app.rates.record import Record
from redkiln.engine.common.errors import RedkilnError, from_os_error
from redkiln.engine.common.paths import rates_dir


class RecordFile:
    """The record being extended, or a new one in the data folder. A failed save does not end the sweep."""

    def __init__(self, extended: Path | None) -> None:
        self._file = Destination(extended, force=True) if extended else None
        self.path: Path | None = None
        """None until a save has worked."""
        self.problem = ""
        """Why the latest did not."""

    def save(self, record: Record) -> None:
        try:
            if self._file:
                self._file.write(exported([record], "json"))
            else:
                self._file = _new_file(exported([record], "json"))
            self.path, self.problem = self._file.path, ""
        except (OSError, RedkilnError) as error:
            self.problem = (from_os_error(error) if isinstance(error, OSError) else error).cause


def _new_file(text: str) -> Destination:
    """Two sweeps can have one time, as when the clock is put back."""
    rates_dir().mkdir(parents=True, exist_ok=True)
    stem, numbers = time.strftime("%Y-%m-%d-%H%M%S"), count(2)
    name = stem
    while True:
        try:
            (file := Destination(rates_dir() / f"{name}.json")).write(text)
            return file
        except AlreadyThere:
            name = f"{stem}_{next(numbers)}"
