"""Where a message is typed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from rich.text import Text
from textual.binding import Binding, BindingType
from textual.events import Key, Paste
from textual.message import Message
from textual.widgets import TextArea

from redkiln.app.chat.reading.targets import dropped_mentions
from redkiln.app.common.display import printable
from redkiln.app.tui.widgets.suggestions import Suggestion, Suggestions


class PlainTextArea(TextArea):
    def get_line(self, line_index: int) -> Text:
        """A pasted escape stays in the text, and never reaches the terminal. One sign each keeps the columns."""
        line = super().get_line(line_index)
        if printable(line.plain) != line.plain:
            line.plain = "".join(shown if len(shown := printable(sign)) == 1 else "\ufffd" for sign in line.plain)
        return line


class Prompt(PlainTextArea):
    DEFAULT_CSS = """
    Prompt {
        height: auto; max-height: 10; border: round $panel-lighten-2; background: $background;
        border-title-color: $text-muted; border-subtitle-color: $text-muted;
    }
    Prompt:focus { border: round $primary; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [
        # Many terminals cannot send Shift+Enter.
        Binding("ctrl+j,shift+enter", "new_line", "New line", show=False, id="new_line", tooltip="Start a new line"),
    ]

    @dataclass
    class Submitted(Message):
        text: str

    @dataclass
    class Stepped(Message):
        """Left (-1) or Right (1), with no text to move through."""

        step: int

    def __init__(self, suggest: Callable[[str], Sequence[Suggestion]]) -> None:
        super().__init__(placeholder="Type a message, @ for a file or / for a command", highlight_cursor_line=False)
        self.suggestions = Suggestions(suggest)
        self._is_typing = False
        """A recalled or pasted text gets no suggestions, which would take the arrow keys."""
        self.sent: list[str] = []
        """For Up and Down to recall, the oldest first."""
        self.may_be_empty = False
        self._steps_back = 0
        self._left: dict[int, str] = {}
        """By steps back: the draft, and each recalled prompt as it was left."""

    @property
    def unsent(self) -> list[str]:
        """The draft, then the recalled prompts that were changed."""
        texts = sorted((self._left | {self._steps_back: self.text}).items())
        return [text for steps, text in texts if text.strip() and (not steps or text != self.sent[-steps])]

    async def on_key(self, event: Key) -> None:
        # Not a priority binding: that would overtake characters which are still queued for this widget.
        key, suggestions = event.key, self.suggestions
        self._is_typing = event.is_printable or key in ("backspace", "tab")
        if key == "tab" or (key == "enter" and suggestions.was_moved):
            await self._complete()
        elif key in ("up", "down") and suggestions.chosen:
            suggestions.move(1 if key == "down" else -1)
        elif key == "enter":
            suggestions.close()
            if self.text.strip() or self.may_be_empty:
                self.post_message(self.Submitted(self.text))
                self._note_sent()
        elif key in ("ctrl+j", "shift+enter"):
            self.action_new_line()
        elif key in ("left", "right") and not self.text:
            self.post_message(self.Stepped(1 if key == "right" else -1))
        else:
            if not self._is_typing:
                suggestions.close()
            return
        event.prevent_default()
        event.stop()

    def on_paste(self, event: Paste) -> None:
        """A model that got only a dropped file's name would make its content up."""
        self._is_typing = False
        if mentions := dropped_mentions(event.text, self._before_cursor):
            event.prevent_default()
            event.stop()
            self.replace(mentions, *self.selection, maintain_selection_offset=False)

    def on_text_area_changed(self) -> None:
        self.run_worker(self._suggest, group="suggest", exclusive=True)  # type: ignore[arg-type]

    async def _suggest(self) -> None:
        if self._is_typing:
            await self.suggestions.offer(self._before_cursor)
        if not self._is_typing:
            self.suggestions.close()

    async def _complete(self) -> None:
        await self.suggestions.offer(typed := self._before_cursor)
        if chosen := self.suggestions.chosen:
            row, column = self.cursor_location
            self._is_typing = True
            self.suggestions.close()
            self.replace(chosen.text, (row, column - len(typed) + chosen.start), (row, column))

    @property
    def _before_cursor(self) -> str:
        return self.get_text_range((0, 0), self.cursor_location)

    def action_new_line(self) -> None:
        self.replace("\n", *self.selection, maintain_selection_offset=False)

    def action_cursor_up(self, select: bool = False) -> None:
        if select or not self.navigator.is_first_wrapped_line(self.cursor_location) or not self._recall(1):
            super().action_cursor_up(select)

    def action_cursor_down(self, select: bool = False) -> None:
        if select or not self.navigator.is_last_wrapped_line(self.cursor_location) or not self._recall(-1):
            super().action_cursor_down(select)

    def restore(self, text: str) -> None:
        """Put an unsent message back, ahead of whatever was typed since."""
        self.insert(text + "\n" if self.text and text else text, (0, 0))
        self.move_cursor(self.document.end)

    def show(self, text: str) -> None:
        self._is_typing = False
        self.load_text(text)
        self.move_cursor(self.document.end)

    def start_over(self, text: str = "") -> None:
        """Without all that is `unsent`."""
        self._steps_back, self._left = 0, {}
        self.show(text)

    def _note_sent(self) -> None:
        """After a recalled prompt the draft comes back. Others that were changed can be recalled in turn."""
        text, draft = self.text, self._left.get(0, "") if self._steps_back else ""
        added = [*(one for one in self.unsent if one not in (text, draft)), *filter(str.strip, [text])]
        self.sent = [*(earlier for earlier in self.sent if earlier not in added), *added]
        self._steps_back, self._left = 0, {}
        self.clear()
        self.insert(draft)

    def forget_sent(self, kept: list[str]) -> None:
        if self._left:
            self.start_over("\n\n".join(self.unsent))
        self.sent = kept

    def _recall(self, step: int) -> bool:
        if not 0 <= (steps := self._steps_back + step) <= len(self.sent):
            return False
        self._left[self._steps_back], self._steps_back = self.text, steps
        self.show(self._left[steps] if steps in self._left else self.sent[-steps])
        return True
