"""Text that streams in. It is drawn in parts, so that a frame costs only as much as the last of them."""

from collections.abc import Callable

from textual.app import ComposeResult
from textual.containers import VerticalGroup
from textual.widgets import Markdown, Static

from redkiln.app.chat.markdown import continuation

_PART = 2000
"""Characters."""


def _parts(text: str) -> list[str]:
    """Cut at line ends, where it does not show. Only a line of twice a part's length is cut within."""
    parts, start = [], 0
    while len(text) - start > _PART:
        if (end := text.rfind("\n", start, start + 2 * _PART)) < 0:
            if len(text) - start <= 2 * _PART:
                break
            end = text.rfind(" ", start, start + 2 * _PART)
        parts.append(text[start : end if end >= 0 else start + 2 * _PART])
        start += len(parts[-1]) + (end >= 0)
    return [*parts, text[start:]]


class GrowingText(VerticalGroup):
    def __init__(self, text: str) -> None:
        super().__init__()
        self._tail = text

    def compose(self) -> ComposeResult:
        *whole, self._tail = _parts(self._tail)
        self._last = Static(self._tail, markup=False)
        yield from (*(Static(part, markup=False) for part in whole), self._last)

    async def append(self, text: str) -> None:
        *whole, self._tail = _parts(self._tail + text)
        self._last.update(self._tail)
        if whole:
            await self.mount_all((Static(part, markup=False) for part in whole), before=self._last)


class GrowingMarkdown(VerticalGroup):
    """Textual parses and draws the last block anew for each addition, so a long one goes on in another widget."""

    def __init__(self, text: str, make: Callable[[str], Markdown]) -> None:
        self._make, self._last = make, make(text)
        self._source, self._checked = text, 0
        """Of the last widget, and its length when it was last found not to need a cut."""
        super().__init__(self._last)

    async def append(self, text: str) -> None:
        is_due = len(self._source) - self._checked > _PART
        if is_due and ("\n" in text or "\n" not in self._source[-_PART:]):
            line, end, text = text.rpartition("\n")
            await self._add(line + end)
            if (opening := continuation(self._source, _PART)) is not None:
                self._last, self._source, text = self._make(""), "", opening + text
                await self.mount(self._last)
            self._checked = len(self._source)
        await self._add(text)

    async def replace(self, text: str) -> None:
        """All in one widget again."""
        first, *others = self.query_children(Markdown)
        with self.app.batch_update():
            await first.update(text)
            await self.remove_children(others)
        self._last, self._source = first, text

    async def _add(self, text: str) -> None:
        if text:
            self._source += text
            await self._last.append(text)
