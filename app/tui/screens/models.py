"""Choosing a model."""

from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.content import Content
from textual.screen import Screen
from textual.widgets import Footer, OptionList
from textual.widgets.option_list import Option

from redkiln.app.library.store import list_models
from redkiln.engine.settings import Overrides
from redkiln.engine.units import size


class ModelsScreen(Screen[str | None]):
    """Dismissed with the MODEL to use, or with None."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "dismiss(None)", "Back", id="back", tooltip="Leave without choosing a model")
    ]

    def __init__(self, overrides: Overrides) -> None:
        super().__init__()
        self._overrides = overrides

    def compose(self) -> ComposeResult:
        yield OptionList(*(Option(Content(f"{one.name}  {size(one.bytes)}"), one.name) for one in list_models()[0]))
        yield Footer()

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        self.dismiss(event.option_id)
