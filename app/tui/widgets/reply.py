"""One reply, as it streams."""

from collections.abc import Sequence

from markdown_it import MarkdownIt
from textual.app import ComposeResult
from textual.containers import VerticalGroup
from textual.widgets import Collapsible, Markdown, Static

from redkiln.app.display import printable
from redkiln.engine.events import Fragment


def _parser() -> MarkdownIt:
    # With HTML on, text such as Vec<String> would vanish.
    return MarkdownIt("gfm-like", {"html": False})


class Reply(VerticalGroup):
    DEFAULT_CSS = """
    Reply { margin-bottom: 1; }
    Reply Markdown { padding: 0 2; }
    Reply Markdown > :last-child { margin-bottom: 0; }
    Reply Collapsible { display: none; border: none; padding: 0 1; background: transparent; color: $text-muted; }
    Reply .summary { padding: 0 2; color: $text-muted; }
    """

    def __init__(self) -> None:
        super().__init__()
        self.answer = ""
        self.reasoning = ""
        self.generated_tokens = 0
        self._reasoning_text = Static(markup=False)
        self._reasoning_fold = Collapsible(self._reasoning_text, title="Reasoning", collapsed=False)
        self._markdown = Markdown(parser_factory=_parser, open_links=False)

    def compose(self) -> ComposeResult:
        yield from (self._reasoning_fold, self._markdown)

    async def extend(self, fragments: Sequence[Fragment]) -> None:
        if reasoning := "".join(fragment.reasoning for fragment in fragments):
            self.reasoning += reasoning
            self._reasoning_fold.display = True
            self._reasoning_text.update(printable(self.reasoning))
        if answer := "".join(fragment.answer for fragment in fragments):
            if not self.answer:
                self._reasoning_fold.collapsed = True
            self.answer += answer
            await self._markdown.append(printable(answer))
        self.generated_tokens = fragments[-1].generated_tokens

    async def finish(self, summary: str) -> None:
        # Appending parses only the last block, which can leave a code fence or a table half drawn.
        await self._markdown.update(printable(self.answer))
        await self.mount(Static(summary, markup=False, classes="summary"))
