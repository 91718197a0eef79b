"""What the prompt's border says: above, what the next message goes with; below, how full the context is."""

from collections.abc import Sequence

from textual.content import Content

from redkiln.app.chat.attachments import Attachment, labels
from redkiln.app.chat.counting import FileTokens
from redkiln.app.chat.recorded import RecordedConversation
from redkiln.app.chat.records import ChatMessage, one_line
from redkiln.app.common.display import printable
from redkiln.engine.common.units import MISSING

_GAUGE_CELLS = 10
_EDITED = {"user": "your message", "assistant": "a reply", "summary": "the summary"}
NEARLY_FULL = 0.7


def frame_title(
    conversation: RecordedConversation, attachments: Sequence[Attachment], editing: ChatMessage | None
) -> Content:
    options = conversation.options
    parts = {
        "NOT SAVED" if conversation.save_failure else "": "bold $text-error",
        f"Editing {_EDITED[editing.role]}" if editing else "": "bold $text-accent",
        f"Attached: {', '.join(labels(attachments))}" if attachments else "": "$text-accent",
        "" if options.reasoning is None else f"reasoning {'on' if options.reasoning else 'off'}": "$text-accent",
        "system prompt" if options.system else "": "",
        "own sampling" if options.sampling else "": "",
        conversation.chat.title: "",
    }
    return Content(" · ").join(
        Content.styled(one_line(printable(text), 200), style) for text, style in parts.items() if text
    )


def files_gauge(count: FileTokens | None, context: int | None) -> Content:
    if not count:
        return Content()
    if context and count.tokens >= context:
        return Content.assemble((f"files {count}: too long", "bold $text-error"), " · ")
    return Content.assemble((f"files {count}" if count.tokens else str(count), "$text-accent"), " · " * bool(context))


def context_gauge(used: int | None, context: int | None, dropped: int) -> Content:
    if not context:
        return Content(f"context {used:,}" if used else "")
    if used is None:
        return Content(f"context {MISSING} of {context:,}")
    share = min(used / context, 1)
    filled = round(share * _GAUGE_CELLS)
    return Content.assemble(
        f"{dropped:,} dropped · " if dropped else "",
        f"context {used:,}/{context:,} ",
        ("█" * filled, "$text-warning" if share > NEARLY_FULL else "$text-success"),
        "░" * (_GAUGE_CELLS - filled),
    )
