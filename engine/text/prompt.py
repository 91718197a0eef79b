"""From a conversation to token ids. Only the template can write a control token: all else stays text."""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, count, groupby
from os.path import commonprefix

from redkiln.engine.api.backend import ImageTile, Vision
from redkiln.engine.api.errors import NoVision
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
    tiles: Mapping[int, ImageTile] = field(default_factory=dict)
    """Of its images, by their ids and in order."""

    @property
    def images_end(self) -> int:
        """The number of tokens up to the end of the last tile."""
        last = next(reversed(list(self.tiles.values())), None)
        return self.token_ids.index(last.id) + last.length if last else 0


class PromptBuilder:
    def __init__(self, tokenizer: Vocabulary) -> None:
        self.encoder = Encoder(tokenizer)
        self.vision: Vision | None = None
        # With four digits after it, this stands for an image while the template runs. No text can guess it.
        self._image_mark = str(10**24 + secrets.randbits(64))
        bos, eos = tokenizer.spelling(tokenizer.bos), tokenizer.spelling(tokenizer.eos)
        self._dialect = Dialect(ChatTemplate(tokenizer.chat_template or CHATML, bos, eos))

    def build(
        self,
        turns: Sequence[Message],
        reasoning: bool | None = None,
        tools: Sequence[Tool] = (),
        begun: Message | None = None,
    ) -> Prompt:
        """With `reasoning` None, the template decides. The prompt ends in `begun`, a reply to go on with."""
        dialect, (hidden, hidden_tools) = self._dialect, self._shielded(turns, tools)
        rendered = dialect.render(hidden, reasoning, tools=hidden_tools)
        form = ReplyFormat(dialect.framing, dialect.framing.opened_reasoning(rendered), tools=tuple(tools))
        if begun and (begun.text or begun.reasoning):
            so_far, form = self._resumed(begun, form)
            rendered += so_far
        token_ids, tiles = self._encoded(rendered, [image for turn in turns for image in turn.images])
        try:
            conversation = commonprefix([rendered, dialect.render(hidden, reasoning, False, hidden_tools)])  # noqa: RUF071
        except RedkilnError:
            conversation = rendered
        ending = rendered[len(conversation) :]
        opening = [] if self._image_mark in ending else self.encoder.encode(ending, is_start=False)
        form = replace(form, syntax=dialect.syntax if tools else None)
        return Prompt(token_ids, form, max(len(token_ids) - max(len(opening), 1), 0), tiles)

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

    def _resumed(self, begun: Message, form: ReplyFormat) -> tuple[str, ReplyFormat]:
        """The reply so far, as the model wrote it, and the form of the rest."""
        framing, end, shield, so_far = form.framing, form.reasoning_end, self.encoder.shielded, ""
        if begun.reasoning and not end:
            start, end = framing.reasoning[0]
            so_far = start + "\n" * (not framing.has_channels)
        so_far += shield(begun.reasoning)
        if not begun.text:
            return so_far, replace(form, reasoning_end=end, resumes="reasoning")
        so_far += (end + (framing.joint or "\n\n") if end else "") + framing.answer_start + shield(begun.text)
        return so_far, replace(form, reasoning_end=None, resumes="answer")

    def _encoded(self, rendered: str, images: Sequence[Image]) -> tuple[list[int], dict[int, ImageTile]]:
        if not images:
            return self.encoder.encode(rendered), {}
        if not self.vision:
            raise NoVision("This model was loaded without vision, so it cannot read an image.", "Send text alone.")
        first, *rest = re.split(self._image_mark + r"(\d{4})", rendered)
        numbers, texts = [int(number) for number in rest[::2]], rest[1::2]
        if set(numbers) != set(range(len(images))) or not texts[-1].strip():
            cause = "The model's chat template has no place for an image in one of these messages."
            raise RedkilnError(cause, "Put the image in a user's message.")
        token_ids, tiles = self.encoder.encode(first), {}
        for index, (number, text) in enumerate(zip(numbers, texts, strict=True)):
            for piece in self.vision.lay_out(images[number], index):
                if isinstance(piece, int):
                    token_ids.append(piece)
                else:
                    token_ids += [piece.id] * piece.length
                    tiles[piece.id] = piece
            token_ids += self.encoder.encode(text, is_start=False)
        return token_ids, tiles

    def _shielded(self, turns: Sequence[Message], tools: Sequence[Tool]) -> tuple[list[Message], list[Tool]]:
        shield, numbers = self.encoder.shielded, count()

        def content(one: Message) -> str:
            pieces: list[str] = []
            for is_image, run in groupby(one.parts, lambda part: isinstance(part, Image)):
                if is_image:
                    pieces += [f"{self._image_mark}{next(numbers):04}" for _ in run]
                else:
                    pieces.append(shield(Message(one.role, tuple(run)).text))
            return "".join(pieces)

        def call(one: ToolCall) -> ToolCall:
            return ToolCall(one.id, shield(one.name), json.dumps(shield(arguments_as_object(one))))

        hidden = [
            Message(one.role, content(one), shield(one.reasoning), (*map(call, one.tool_calls),), one.tool_call_id)
            for one in turns
        ]
        return hidden, [Tool(shield(one.name), shield(one.description), shield(one.parameters)) for one in tools]
