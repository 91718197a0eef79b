"""How a reply's Markdown is read."""

from functools import cache
from typing import NamedTuple

from markdown_it import MarkdownIt
from markdown_it.rules_core import StateCore


class CodeBlock(NamedTuple):
    language: str
    code: str


@cache
def reply_parser() -> MarkdownIt:
    """Without the rules that make text vanish or change: Vec<String> is no tag, and a link shows its address."""
    parser = MarkdownIt("gfm-like", {"html": False}).disable(["reference", "link", "image", "entity", "escape"])
    parser.core.ruler.push("keep_line_breaks", _keep_line_breaks)
    return parser


def code_blocks(text: str) -> list[CodeBlock]:
    if "```" not in text and "~~~" not in text:
        return []
    tokens = MarkdownIt("commonmark", {"html": False}).disable("inline").parse(text)
    return [
        CodeBlock(token.info.strip(), token.content.removesuffix("\n")) for token in tokens if token.type == "fence"
    ]


def _keep_line_breaks(state: StateCore) -> None:
    for token in (child for block in state.tokens for child in block.children or ()):
        if token.type == "softbreak":
            token.type = "hardbreak"
