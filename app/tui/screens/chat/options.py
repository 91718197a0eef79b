"""One chat's system prompt, reasoning and sampling."""

import csv
import io
from collections.abc import Mapping
from typing import Any, ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Grid, VerticalScroll
from textual.screen import ModalScreen
from textual.widgets import Input, Label, Static

from redkiln.app.chat.records import ChatOptions
from redkiln.app.common.display import printable
from redkiln.app.session.sampling import SAMPLING_KEYS, checked_sampling
from redkiln.app.tui.keys.bindings import with_keys
from redkiln.app.tui.widgets.prompt import PlainTextArea
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.settings import spelled

_UNSET = {"seed": "random", "max_tokens": "no limit", "stop": "none; commas between them"}
_SWITCH = {"": None, "auto": None, "on": True, "off": False}


def _spelled(key: str, value: Any) -> str:
    if key != "stop":
        return "" if value is None else spelled(value)
    csv.writer(line := io.StringIO(), lineterminator="").writerow(text.replace("\n", "\\n") for text in value)
    return printable(line.getvalue())


def typed_value(key: str, text: str) -> str | list[str]:
    if key != "stop":
        return text.strip()
    return [part.replace("\\n", "\n") for part in next(csv.reader([text], skipinitialspace=True), []) if part]


class ChatOptionsDialog(ModalScreen[ChatOptions | None]):
    AUTO_FOCUS = "TextArea"
    DEFAULT_CSS = """
    ChatOptionsDialog { align: center middle; }
    ChatOptionsDialog > VerticalScroll {
        width: 76; max-width: 100%; height: auto; max-height: 100%; padding: 0 2;
        border: round $primary; background: $surface;
    }
    ChatOptionsDialog TextArea { height: auto; min-height: 3; max-height: 25vh; margin-bottom: 1; background: $panel; }
    ChatOptionsDialog Grid { height: auto; grid-size: 2; grid-columns: 20 1fr; grid-rows: 1; margin-bottom: 1; }
    ChatOptionsDialog Input { background: $panel; }
    ChatOptionsDialog Input:focus, ChatOptionsDialog TextArea:focus { background: $primary 25%; }
    ChatOptionsDialog #problem { color: $text-error; display: none; }
    ChatOptionsDialog #keys { color: $text-accent; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "dismiss", "Cancel", id="back", tooltip="Go back"),
        Binding("ctrl+s", "save", "Save", id="save_chat_options", tooltip="Use these from the next reply on"),
        Binding("up", "app.focus_previous", "Up", show=False, id="previous_field", tooltip="Go to the field above"),
        Binding("down", "app.focus_next", "Down", show=False, id="next_field", tooltip="Go to the field below"),
    ]

    def __init__(self, options: ChatOptions, starting: Mapping[str, tuple[Any, str]]) -> None:
        """`starting` has, for each sampling key, what an empty field means and where that comes from."""
        super().__init__()
        self._system = PlainTextArea(options.system, compact=True, highlight_cursor_line=False, placeholder="none")
        switch = _spelled("reasoning", options.reasoning)
        self._fields = {"reasoning": Input(switch, "auto; or on, off", compact=True, id="reasoning")}
        for key in SAMPLING_KEYS:
            value, source = starting[key]
            meaning = f"{shown} ({source})" if (shown := _spelled(key, value)) else _UNSET.get(key, "auto")
            own = _spelled(key, options.sampling[key]) if key in options.sampling else ""
            self._fields[key] = Input(own, meaning, compact=True, id=key)

    def compose(self) -> ComposeResult:
        with VerticalScroll(can_focus=False) as frame:
            frame.border_title = "Options for this chat"
            yield Label("System prompt")
            yield self._system
            with Grid():
                for key, field in self._fields.items():
                    yield from (Label(key), field)
            yield Static(id="problem", markup=False)
            keys = with_keys(self, "{save_chat_options}: save   Tab: next field   {back}: cancel")
            yield Static(keys, id="keys", markup=False)

    def on_input_submitted(self) -> None:
        self.action_save()

    def action_save(self) -> None:
        sampling: dict[str, Any] = {}
        for key, field in self._fields.items():
            try:
                if key != "reasoning":
                    sampling |= checked_sampling({key: typed_value(key, field.value)})
                elif (switch := field.value.strip().lower()) not in _SWITCH:
                    raise RedkilnError(f"Reasoning cannot be {switch!r}.", "Use one of: on, off, auto.")
            except RedkilnError as error:
                problem = self.query_one("#problem", Static)
                problem.update(printable(f"{error.cause} {error.fix}"))
                problem.display = True
                field.focus()
                return
        self.dismiss(ChatOptions(self._system.text.strip(), sampling, _SWITCH[switch]))
