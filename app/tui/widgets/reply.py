"""One reply: a saved one, or one as it streams."""

from collections.abc import Sequence
from dataclasses import dataclass

from textual.app import ComposeResult
from textual.containers import VerticalGroup
from textual.content import Content
from textual.widgets import Collapsible, Markdown, Static
from textual.widgets.markdown import MarkdownBlock, MarkdownFence

from redkiln.app.chat.markdown import reply_parser
from redkiln.app.common.display import printable
from redkiln.app.tui.widgets.growing_text import GrowingMarkdown, GrowingText
from redkiln.engine.api.events import Fragment


@dataclass(eq=False)
class ReplyText:
    """Outlasts its widget, which the transcript keeps only while it is near the view."""

    answer: str = ""
    reasoning: str = ""
    summary: str = ""
    heading: str = ""


class _Fence(MarkdownFence):
    @classmethod
    def highlight(cls, code: str, language: str, ansi: bool = False, dark: bool = False) -> Content:
        # Guessing a language tries every lexer, again for each new line.
        return super().highlight(code, language or "text", ansi, dark)


class _Fold(Collapsible):
    def scroll_visible(self, *_arguments: object, **_options: object) -> None:
        """Folding never moves the view."""


_MarkdownTable = Markdown.BLOCKS.get("table_open")


class _Table(_MarkdownTable):  # type: ignore[misc, valid-type]
    def on_mount(self) -> None:
        """Textual would read a cell's tooltip as markup, and fail on [/INST]."""
        for cell in self.query(Static):
            if isinstance(cell.tooltip, str):
                cell.tooltip = Content(cell.tooltip)


class _Answer(Markdown):
    def __init__(self, text: str) -> None:
        super().__init__(text, parser_factory=reply_parser, open_links=False)

    def get_block_class(self, block_name: str) -> type[MarkdownBlock]:
        ours: dict[str, type[MarkdownBlock]] = {"fence": _Fence, "code_block": _Fence, "table_open": _Table}
        return ours.get(block_name) or super().get_block_class(block_name)


class Reply(VerticalGroup):
    # Margins are above each block: a :last-child rule would restyle all of them whenever one is added.
    DEFAULT_CSS = """
    Reply Markdown { padding: 0 2; }
    Reply Markdown > MarkdownBlock.level-0 { margin: 1 0 0 0; }
    Reply MarkdownFence > Label { width: 1fr; padding: 0 1; }
    Reply Collapsible { border: none; margin-top: 1; padding: 0 1; background: transparent; color: $text-muted; }
    Reply Collapsible > Contents { padding: 0 0 0 3; }
    Reply CollapsibleTitle { color: $text-muted; }
    Reply .heading { margin-top: 1; padding: 0 2; color: $text-accent; }
    Reply .summary { padding: 0 2; color: $text-muted; }
    """

    def __init__(self, text: ReplyText | None = None, is_folded: bool | None = None) -> None:
        """With `is_folded` None, the reasoning is open until the answer begins."""
        super().__init__()
        self.text = text or ReplyText()
        self.generated_tokens = 0
        self._is_folded = is_folded
        self._fold: Collapsible | None = None
        self._markdown = GrowingMarkdown(printable(self.answer), _Answer)

    @property
    def answer(self) -> str:
        return self.text.answer

    @property
    def reasoning(self) -> str:
        return self.text.reasoning

    def compose(self) -> ComposeResult:
        if self.text.heading:
            yield Static(self.text.heading, markup=False, classes="heading")
        if self.reasoning:
            yield self._make_fold()
        yield self._markdown
        if self.text.summary:
            yield self._summary()

    def fold(self, is_folded: bool) -> None:
        self._is_folded = is_folded
        if self._fold:
            self._fold.collapsed = is_folded

    async def extend(self, fragments: Sequence[Fragment]) -> None:
        if reasoning := "".join(fragment.reasoning for fragment in fragments):
            self.text.reasoning += reasoning
            if self._fold:
                await self._reasoning_text.append(printable(reasoning))
            else:
                await self.mount(self._make_fold(), before=self._markdown)
        if answer := "".join(fragment.answer for fragment in fragments):
            if self._is_folded is None:
                self.fold(True)
            self.text.answer += answer
            await self._markdown.append(printable(answer))
        self.generated_tokens = fragments[-1].generated_tokens

    async def finish(self, summary: str) -> None:
        self.text.summary = summary
        # Appending parses only the last block, which can leave a code fence or a table half drawn.
        await self._markdown.replace(printable(self.answer))
        await self.mount(self._summary())

    def _make_fold(self) -> Collapsible:
        is_folded = bool(self.answer) if self._is_folded is None else self._is_folded
        self._reasoning_text = GrowingText(printable(self.reasoning))
        self._fold = _Fold(self._reasoning_text, title="Reasoning", collapsed=is_folded)
        return self._fold

    def _summary(self) -> Static:
        return Static(printable(self.text.summary), markup=False, classes="summary")
