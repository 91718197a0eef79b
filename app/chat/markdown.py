"""How a reply's Markdown is read."""

import re
from functools import cache
from typing import NamedTuple

from markdown_it import MarkdownIt
from markdown_it.rules_core import StateCore
from markdown_it.token import Token

_OPERAND_END = re.compile(r"[A-Za-z0-9)\]]")


class CodeBlock(NamedTuple):
    language: str
    code: str


@cache
def reply_parser() -> MarkdownIt:
    """Without the rules that make text vanish or change: Vec<String> is no tag, and a link shows its address."""
    parser = MarkdownIt("gfm-like", {"html": False}).disable(["reference", "link", "image", "entity", "escape"])
    parser.core.ruler.push("keep_line_breaks", _keep_line_breaks)
    parser.core.ruler.push("keep_operators", _keep_operators)
    return parser


def code_blocks(text: str) -> list[CodeBlock]:
    if "```" not in text and "~~~" not in text:
        return []
    tokens = MarkdownIt("commonmark", {"html": False}).disable("inline").parse(text)
    return [
        CodeBlock(token.info.strip(), token.content.removesuffix("\n")) for token in tokens if token.type == "fence"
    ]


def continuation(text: str, length: int) -> str | None:
    """What more text must start with, to go on with the last block of `text`. None if that is under `length`."""
    lines, tokens = text.split("\n"), MarkdownIt("gfm-like", {"html": False}).disable("inline").parse(text)
    if not (last := next((token for token in reversed(tokens) if token.level == 0 and token.map), None)):
        return None
    assert last.map
    block = lines[last.map[0] :]
    if sum(map(len, block)) + len(block) < length:
        return None
    if last.type == "table_open":
        return f"{block[0]}\n{block[1]}\n"
    if (leaf := next(token for token in reversed(tokens) if token.nesting >= 0)).type != "fence":
        return ""
    assert leaf.map
    is_closed = leaf.map[1] - leaf.map[0] - 2 == len(leaf.content.removesuffix("\n").split("\n"))
    indent = lines[leaf.map[0]].index(leaf.markup)
    # Within a list the fence is indented, perhaps too far to be one outside it.
    item = f"{'-':<{min(indent, 5)}}" if indent > 1 else ""
    return "" if is_closed else f"{item}{leaf.markup}{leaf.info}\n"


def _keep_line_breaks(state: StateCore) -> None:
    for token in (child for block in state.tokens for child in block.children or ()):
        if token.type == "softbreak":
            token.type = "hardbreak"


def _keep_operators(state: StateCore) -> None:
    """2*3*4, x**2 + y**2 and __init__ are not emphasis."""
    for block in state.tokens:
        opened: list[bool] = []
        before = Token("text", "", 0)
        for token in block.children or ():
            if token.tag in ("em", "strong"):
                if token.nesting > 0:
                    opened.append(token.markup == "__" or bool(_OPERAND_END.match(before.content[-1:])))
                if opened[-1] if token.nesting > 0 else opened.pop():
                    token.type, token.tag, token.nesting, token.content = "text", "", 0, token.markup
            before = token if token.content or token.type != "text" else before
