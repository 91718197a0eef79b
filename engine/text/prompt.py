"""From a conversation to token ids. Only the template can write a control token: all else stays text."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from os.path import commonprefix

from redkiln.engine.api.messages import Image, Message, Tool, ToolCall
from redkiln.engine.api.tokenizer import Vocabulary
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.gguf.metadata import CHATML
from redkiln.engine.text.dialect import Dialect
from redkiln.engine.text.encoder import Encoder
from redkiln.engine.text.history import arguments_as_object
from redkiln.engine.text.stream import ReplyFormat
from redkiln.engine.text.template import ChatTemplate

_COUNTED_AT_ONCE = 1 << 16
"""Characters. So many that the token which a cut may add does not matter."""


@dataclass(frozen=True)
class Prompt:
    token_ids: list[int]
    form: ReplyFormat | None = None
    """None where no template made the prompt, so that the reply is plain text."""
    settled: int | None = None
    """How many tokens come before the opening of the reply, which the next turn may spell differently."""


class PromptBuilder:
    def __init__(self, tokenizer: Vocabulary) -> None:
        self.encoder = Encoder(tokenizer)
        bos, eos = tokenizer.spelling(tokenizer.bos), tokenizer.spelling(tokenizer.eos)
        self._dialect = Dialect(ChatTemplate(tokenizer.chat_template or CHATML, bos, eos))

    def build(self, turns: Sequence[Message], reasoning: bool | None = None, tools: Sequence[Tool] = ()) -> Prompt:
        """With `reasoning` None, the template decides."""
        dialect, (hidden, hidden_tools) = self._dialect, self._shielded(turns, tools)
        rendered = dialect.render(hidden, reasoning, tools=hidden_tools)
        token_ids = self.encoder.encode(rendered)
        try:
            conversation = commonprefix([rendered, dialect.render(hidden, reasoning, False, hidden_tools)])  # noqa: RUF071
        except RedkilnError:
            conversation = rendered
        opening = self.encoder.encode(rendered[len(conversation) :], is_start=False)
        framing, syntax = dialect.framing, dialect.syntax if tools else None
        form = ReplyFormat(framing, framing.opened_reasoning(rendered), syntax, tuple(tools))
        return Prompt(token_ids, form, max(len(token_ids) - max(len(opening), 1), 0))

    def infill(self, prefix: str, suffix: str) -> list[int]:
        """The prompt for the text between two others."""
        encoder = self.encoder
        if not (markers := encoder.tokenizer.infill_tokens):
            raise RedkilnError("This model has no tokens for filling in the middle.", "Use a model for code.")
        before, after = (encoder.as_text(text, continues=True) for text in (prefix, suffix))
        return encoder.started([markers[0], *before, markers[1], *after, markers[2]])

    def far_exceeds(
        self, turns: Sequence[Message], reasoning: bool | None, tokens: int, tools: Sequence[Tool] = ()
    ) -> bool:
        hidden, hidden_tools = self._shielded(turns, tools)
        return self.text_far_exceeds(self._dialect.render(hidden, reasoning, tools=hidden_tools), tokens)

    def text_far_exceeds(self, text: str, tokens: int) -> bool:
        """Whether it has over twice `tokens`. It tokenises only as much as it takes to tell."""
        pieces = (text[at : at + _COUNTED_AT_ONCE] for at in range(0, len(text), _COUNTED_AT_ONCE))
        counts = accumulate(len(self.encoder.encode(piece, is_start=False)) for piece in pieces)
        return any(count > 2 * tokens for count in counts)

    def _shielded(self, turns: Sequence[Message], tools: Sequence[Tool]) -> tuple[list[Message], list[Tool]]:
        if any(isinstance(part, Image) for turn in turns for part in turn.parts):
            raise RedkilnError("A message holds an image, and redkiln cannot read images yet.", "Send text alone.")
        shield = self.encoder.shielded

        def call(one: ToolCall) -> ToolCall:
            return ToolCall(one.id, shield(one.name), json.dumps(shield(arguments_as_object(one))))

        hidden = [
            Message(one.role, shield(one.text), shield(one.reasoning), (*map(call, one.tool_calls),), one.tool_call_id)
            for one in turns
        ]
        return hidden, [Tool(shield(one.name), shield(one.description), shield(one.parameters)) for one in tools]
