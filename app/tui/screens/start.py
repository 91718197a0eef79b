"""Choosing a model, when the command named none."""

from textual.app import ComposeResult
from textual.containers import Vertical
from textual.content import Content
from textual.screen import Screen
from textual.widgets import Footer, Input, OptionList, Static
from textual.widgets.option_list import Option

from redkiln.app.library.obtain import STARTER, find_local
from redkiln.app.library.store import LocalModel
from redkiln.engine.errors import RedkilnError
from redkiln.engine.units import size

_STARTER_OFFER = (
    "Download the starter model: SmolLM2 135M (260 MiB)\n"
    "Tiny, so it runs anywhere. Good for a first look, and often wrong."
)


class StartScreen(Screen[str]):
    DEFAULT_CSS = """
    StartScreen { align: center middle; }
    StartScreen > Vertical { width: 76; max-width: 100%; height: auto; }
    StartScreen #title { color: $primary; text-style: bold; }
    StartScreen OptionList { height: auto; max-height: 12; margin: 1 0; }
    StartScreen #problem { color: $text-error; }
    """

    def __init__(self, models: list[LocalModel]) -> None:
        super().__init__()
        self._models = models

    def compose(self) -> ComposeResult:
        options = [Option(Content(f"{model.name}  {size(model.bytes)}"), model.name) for model in self._models]
        with Vertical():
            yield Static("redkiln", id="title")
            yield Static("Choose a model." if options else "There is no model here yet. Press Enter to get one.")
            yield OptionList(*options or [Option(_STARTER_OFFER, STARTER)])
            yield Input(placeholder="or Tab here and type a GGUF path or a Hub repo (OWNER/NAME:QUANT)")
            yield Static(id="problem", markup=False)
        yield Footer()

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        self.dismiss(event.option_id)

    def on_input_submitted(self, event: Input.Submitted) -> None:
        if not (spec := event.value.strip()):
            return
        try:
            find_local(spec)
        except (RedkilnError, OSError) as error:
            self.query_one("#problem", Static).update(str(error))
        else:
            self.dismiss(spec)
