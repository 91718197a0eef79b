"""A frame of a streaming reply draws only the text near its end."""

import pytest
from textual.app import App
from textual.widgets import Markdown, Static

from redkiln.app.tui.widgets.reply import Reply, ReplyText
from redkiln.engine.api.events import Fragment

LINES = [f"step {number} " + "and so on " * 6 for number in range(200)]


async def streamed(app, text, is_reasoning):
    await app.mount(reply := Reply(is_folded=False))
    for at in range(0, len(text), 700):
        piece = text[at : at + 700]
        await reply.extend([Fragment(*(("", piece) if is_reasoning else (piece, "")), 1, None)])
    return reply


@pytest.mark.parametrize("between", ["\n", "\n\n", " "])
async def test_reasoning_is_drawn_in_parts_that_add_up(between):
    text = between.join(LINES)
    async with (app := App()).run_test() as pilot:
        reply = await streamed(app, text, is_reasoning=True)
        await app.mount(saved := Reply(ReplyText(reasoning=text), is_folded=False))
        await pilot.pause()
        for one in (reply, saved):
            parts = list(one.query_one("Contents").query(Static))
            assert max(len(part.content) for part in parts) <= 4000
            assert between[0].join(part.content for part in parts) == text
            assert between == " " or sum(part.size.height for part in parts) == len(text.split("\n"))


@pytest.mark.parametrize(
    ("opening", "row", "block"),
    [
        ("```\n", "{}\n", "MarkdownFence"),
        ("1. So:\n   ```\n", "   {}\n", "MarkdownFence"),
        ("|a|\n|-|\n", "|{}|\n", "MarkdownTable"),
        ("", "{} ", "MarkdownParagraph"),
    ],
)
async def test_a_long_block_goes_on_as_such_and_ends_in_one_piece(opening, row, block):
    text = opening + "".join(map(row.format, LINES[:90]))
    async with (app := App()).run_test():
        reply = await streamed(app, text, is_reasoning=False)
        parts = list(reply.query(Markdown))
        assert max(len(part.source) for part in parts) <= 4000 and all(part.query(block) for part in parts)
        assert all(sum(line in part.source for part in parts) == 1 for line in LINES[:90] if opening)
        await reply.finish("done")
        assert [part.source for part in reply.query(Markdown)] == [text] and len(reply.query(block)) == 1
