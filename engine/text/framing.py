"""The markers around a reply's reasoning and answer, read off turns of known text that the template has rendered."""

import re
from dataclasses import dataclass, replace

QUESTION, THOUGHT, ANSWER = "Which kiln?", "Weigh the kilns.", "That kiln."
CHANNEL, CHANNEL_BODY = "<|channel|>", "<|message|>"

_TAG = re.compile(r"<[^<>\n]+>|\[[^\[\]\n]+\]")
_OPEN_THINKING = re.compile(r"<\w[^<>\s]*think[^<>\s]*>$|<think[^<>\s]*>$")
# A template that drops past reasoning cannot show its markers, and many tuned models keep their base's template.
_CUSTOMARY = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))


@dataclass(frozen=True)
class Framing:
    reasoning: tuple[tuple[str, str], ...] = _CUSTOMARY
    """Pairs of a start and an end. The template's own is first."""
    reasons: bool = False
    """Whether the template knows of reasoning."""
    joint: str = ""
    """Between the end of one section and the start of the next."""
    answer_start: str = ""
    answer_end: str = ""

    @property
    def has_channels(self) -> bool:
        """gpt-oss's Harmony, in which each message's header says what it is."""
        return self.answer_start.startswith(CHANNEL) and self.answer_start.endswith(CHANNEL_BODY)

    def with_reasoning_in(self, prompt: str) -> "Framing":
        """A prompt may end in a tag for reasoning that no past turn shows, such as that of a lesser effort."""
        tag = _OPEN_THINKING.search(prompt.rstrip())
        if not tag or self.opened_reasoning(prompt):
            return self
        return replace(self, reasoning=(*self.reasoning, (tag[0], f"</{tag[0][1:]}")))

    def opened_reasoning(self, prompt: str) -> str | None:
        """The end to expect, if `prompt` ends by starting the reasoning."""
        return next((end for start, end in self.reasoning if prompt.rstrip().endswith(start)), None)


def read_framing(source: str, prompt: str, answered: str, reasoned: str) -> Framing:
    """Each is a rendering of QUESTION: with the reply opened, with ANSWER, and with THOUGHT and perhaps ANSWER."""
    prompt, answered, reasoned = (text.rpartition(QUESTION)[2] for text in (prompt, answered, reasoned))
    before_answer, has_answer, after_answer = answered.partition(ANSWER)
    before_thought, _, after_thought = reasoned.partition(THOUGHT)
    answer_start = before_answer.removeprefix(prompt) if has_answer and before_answer.startswith(prompt) else ""
    own, joint = [pair for pair in _CUSTOMARY if any(tag in source for tag in pair)][:1], ""
    if end := _through_first_tag(after_thought.partition(ANSWER)[0]):
        between = after_thought.partition(ANSWER)[0].rstrip() if ANSWER in after_thought else end
        written = before_thought.removeprefix(prompt).strip() if before_thought.startswith(prompt) else ""
        if start := written or _telling_end(prompt, between):
            own, joint = [(start, end)], between.partition(end)[2].strip()
    answer_start = answer_start.rpartition(own[0][1])[2] if own else answer_start
    answer_start = answer_start.strip() or joint
    return Framing(
        tuple(dict.fromkeys([*own, *_CUSTOMARY])),
        reasons=bool(own),
        joint=joint.removesuffix(answer_start),
        # A bare word, as Functionary's "all", is a marker only on a line of its own.
        answer_start=answer_start + "\n" * answer_start[-1:].isalnum(),
        answer_end=_through_first_tag(after_answer) if answer_start else "",
    )


def _through_first_tag(text: str) -> str:
    return text[: tag.end()].strip() if (tag := _TAG.search(text)) else ""


def _telling_end(prompt: str, before_answer: str) -> str:
    """The shortest end of a prompt that starts the reasoning itself, which no prompt for an answer ends with."""
    cuts = sorted({0, *(at for tag in _TAG.finditer(prompt) for at in tag.span())}, reverse=True)
    return next((end for at in cuts if (end := prompt[at:].strip()) and not before_answer.endswith(end)), "")
