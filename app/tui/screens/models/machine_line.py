"""A screen's title, beside the card and the memory that its fits are for."""

from textual.content import Content
from textual.widgets import Static

from redkiln.app.common.display import printable
from redkiln.app.library.fit import wording
from redkiln.app.library.fit.assess import Machine
from redkiln.app.tui.keys.advice import with_app_keys


class MachineLine(Static):
    DEFAULT_CSS = "MachineLine { height: auto; padding: 0 1; }"

    def __init__(self, title: str) -> None:
        self._title = Content.styled(printable(title), "bold $text-primary")
        super().__init__(self._title)

    def show(self, machine: Machine) -> None:
        card = Content.styled(wording.describe_machine(machine), "dim")
        fits_beside = self._title.cell_length + card.cell_length + 4 <= self.app.size.width
        warning = with_app_keys(self, wording.runtime_warning(machine))
        parts = (self._title, "  " if fits_beside else "\n", card, (f"\n{warning}" if warning else "", "$text-warning"))
        self.update(Content.assemble(*parts))
