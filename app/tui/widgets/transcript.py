"""The scrolling record of a chat. It follows the newest text until the user scrolls away.

Only what is near the view has widgets, since their number sets the cost of every frame.
"""

import asyncio
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from textual.containers import VerticalScroll
from textual.content import Content
from textual.widget import Widget
from textual.widgets import Static

from redkiln.app.chat.attachments import labels
from redkiln.app.chat.records import ChatMessage
from redkiln.app.common.display import describe_reply, printable
from redkiln.app.tui.keys.advice import with_app_keys
from redkiln.app.tui.widgets.reply import Reply, ReplyText

SUMMARY_HEADING = "Summary. The model reads this in place of the messages above."
NoticeKind = Literal["info", "warning", "error"]


@dataclass(eq=False)
class Passage:
    text: str
    kind: NoticeKind | Literal["user"]
    remark: str = ""


Entry = Passage | ReplyText


def entry_for(message: ChatMessage, usual_model: str = "", versions: Sequence[ChatMessage] = ()) -> Entry:
    if message.role == "user":
        files = (f"Attached: {label}" for label in labels(message.attachments))
        return Passage("\n".join(filter(None, (*files, message.text))), "user", describe_place(message, versions))
    heading = SUMMARY_HEADING if message.role == "summary" else ""
    return ReplyText(message.text, message.reasoning, caption(message, usual_model, versions), heading)


def caption(reply: ChatMessage, usual_model: str, versions: Sequence[ChatMessage]) -> str:
    parts = [
        describe_place(reply, versions),
        reply.model.rpartition("/")[2] if reply.model != usual_model else "",
        reply.origin,
        describe_reply(reply.finished) if reply.finished else "interrupted" * (reply.origin != "edited"),
        "not used, since it is not whole" if reply.role == "summary" and not reply.sums_up else "",
    ]
    return " · ".join(filter(None, parts))


def describe_place(message: ChatMessage, versions: Sequence[ChatMessage]) -> str:
    return f"version {versions.index(message) + 1} of {len(versions)}" if versions else ""


class Transcript(VerticalScroll, can_focus=False, can_focus_children=False):
    DEFAULT_CSS = """
    Transcript { height: 1fr; scrollbar-size-vertical: 1; scrollbar-gutter: stable; margin-bottom: 1; }
    Transcript > Static { padding: 0 2; margin-top: 1; }
    Transcript > .user { padding: 0 1; border-left: outer $primary; background: $surface; }
    Transcript > .info { color: $text-muted; }
    Transcript > .warning { color: $text-warning; }
    Transcript > .error { padding: 0 1; border-left: outer $error; color: $text-error; }
    """

    def __init__(self) -> None:
        super().__init__()
        self.is_folded: bool | None = None
        self.awaits_reply = False
        """The end then keeps its widgets, however far the user scrolls."""
        self._entries: list[Entry] = []
        self._first = 0
        """The entry that the first child shows."""
        self._changing = asyncio.Lock()
        self._will_slide = False

    def on_mount(self) -> None:
        self.anchor()

    async def show(self, entries: Iterable[Entry], at: int | None = None) -> None:
        """In place of all there was, with entry `at` on top or else the last at the bottom."""
        async with self._changing:
            self._entries = list(entries)
            await self._jump(at)

    async def go_to_end(self) -> None:
        async with self._changing:
            if not self._is_at_end:
                await self._jump(None)
            self.anchor()

    async def add(self, entry: Entry, jump: bool = False) -> None:
        if jump:
            await self.go_to_end()
        async with self._changing:
            was_at_end = self._is_at_end
            self._entries.append(entry)
            if was_at_end:
                await self.mount(self._widget(entry))
        self._slide_soon()

    async def add_notice(self, text: str, kind: NoticeKind = "info") -> None:
        await self.add(Passage(with_app_keys(self, text), kind))

    async def add_reply(self, so_far: ReplyText | None = None) -> Reply:
        await self.add(so_far or ReplyText(), jump=not self._is_at_end)
        return self.query_children(Reply).last()

    async def withdraw(self, entry: Entry) -> None:
        async with self._changing:
            at = self._entries.index(entry)
            del self._entries[at]
            if at < self._first:
                self._first -= 1
            elif at < self._first + len(self.children):
                await self.children[at - self._first].remove()
        self._slide_soon()

    def toggle_folds(self) -> None:
        self.is_folded = bool(self.query("Collapsible")) and len(self.query("Collapsible.-collapsed")) == 0
        for reply in self.query_children(Reply):
            reply.fold(self.is_folded)

    def turn_page(self, direction: int) -> None:
        if self._will_slide or self._changing.locked():  # the next page may have no widgets yet
            self.call_after_refresh(self.call_after_refresh, self._turn_page, direction)
        else:
            self._turn_page(direction)

    def _turn_page(self, direction: int) -> None:
        self.release_anchor()
        self.scroll_relative(y=direction * (self.size.height - 1), animate=False, immediate=True)
        if self.scroll_y >= self.max_scroll_y and self._is_at_end:
            self.anchor()
        self._slide_soon()

    def watch_scroll_y(self, old_value: float, new_value: float) -> None:
        super().watch_scroll_y(old_value, new_value)
        self._slide_soon()

    def on_resize(self) -> None:
        self._slide_soon()

    @property
    def follows(self) -> bool:
        """By the anchor: the scroll position is that of the last frame."""
        return self.is_anchored and not self._anchor_released

    @property
    def _is_at_end(self) -> bool:
        return self._first + len(self.children) == len(self._entries)

    def _widget(self, entry: Entry) -> Widget:
        if isinstance(entry, ReplyText):
            return Reply(entry, self.is_folded)
        remark = Content.styled(f"\n{entry.remark}", "dim") if entry.remark else ""
        return Static(Content.assemble(printable(entry.text), remark), classes=entry.kind)

    def _screenful(self, entries: Iterable[Entry]) -> list[Entry]:
        """The first of `entries`, until they fill the view."""
        taken, rows = [], 0
        for entry in entries:
            if rows > self.app.size.height:
                break
            text = entry.answer if isinstance(entry, ReplyText) else entry.text
            rows += 2 + max(text.count("\n"), len(text) // max(self.app.size.width, 1))
            taken.append(entry)
        return taken

    async def _jump(self, at: int | None) -> None:
        last = len(self._entries) - len(self._screenful(reversed(self._entries)))
        follows = at is None or at > last
        self._first = last if at is None or follows else at
        shown = self._entries[last:] if follows else self._screenful(self._entries[self._first :])
        with self.app.batch_update():
            await self.remove_children()
            await self.mount_all(map(self._widget, shown))
            self.anchor()
            if not follows:
                self._hold(0)
        self._slide_soon()

    def _slide_soon(self) -> None:
        if not self._will_slide and self.is_mounted:
            self._will_slide = self.call_after_refresh(self._slide)

    async def _slide(self) -> None:
        """Make widgets for what the view is nearing, and let go of those far from it. Nothing seems to move."""
        async with self._changing:
            self._will_slide = False
            height, children = self.size.height, list(self.children)
            if not (height and self._entries and self.is_attached):
                return
            follows = self.follows
            if len(spans := self._spans()) != len(children):  # the app is closing
                return
            view = self.scroll_y if not follows else max((bottom for _, bottom in spans), default=0) - height
            above = [child for child, (_, bottom) in zip(children, spans, strict=True) if bottom < view - 2 * height]
            below = [child for child, (top, _) in zip(children, spans, strict=True) if top > view + 3 * height]
            below = [] if self.awaits_reply else below
            nears_top = view < (0 if follows else height)
            nears_bottom = self.max_scroll_y - view < height
            earlier = self._screenful(reversed(self._entries[: self._first]))[::-1] if nears_top else []
            later = self._screenful(self._entries[self._first + len(children) :]) if nears_bottom else []
            if above or below or earlier or later:
                await self._replace(above, below, earlier, later, follows)

    async def _replace(
        self, above: list[Widget], below: list[Widget], earlier: Sequence[Entry], later: Sequence[Entry], follows: bool
    ) -> None:
        kept = self._spans()[len(above) :]
        offset = self.scroll_y - (kept[0][0] if kept else 0)
        with self.app.batch_update():
            if not follows:
                self.anchor(False)
            await self.remove_children(above + below)
            self._first += len(above) - len(earlier)
            await self.mount_all(map(self._widget, earlier), before=0 if self.children else None)
            await self.mount_all(map(self._widget, later))
            if follows:
                self.anchor()
            elif spans := self._spans()[len(earlier) :]:  # none while the app is closing
                self._hold(spans[0][0] + offset)
        self._slide_soon()

    def _hold(self, y: float) -> None:
        """Scrolling to the bottom takes up following again, but only if that is the end of the chat."""
        self.anchor(self._is_at_end)
        self.release_anchor()
        self.set_scroll(None, y)
        self.set_reactive(Widget.scroll_target_y, y)
        self.vertical_scrollbar.position = y

    def _spans(self) -> list[tuple[int, int]]:
        """Each child's top and bottom, also before the next frame has placed it."""
        placements = self.arrange(self.scrollable_content_region.size).placements
        return [(placement.region.y, placement.region.bottom) for placement in placements]
