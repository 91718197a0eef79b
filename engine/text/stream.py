"""From a reply's bytes to its text: whole characters, reasoning apart from the answer, cut at a stop string."""

import codecs
from collections.abc import Collection, Sequence

_REASONING_TAGS = {
    "<think>": "</think>",
    "[THINK]": "[/THINK]",
    "<seed:think>": "</seed:think>",
    "<|channel>thought": "<channel|>",
    "<|START_THINKING|>": "<|END_THINKING|>",
}


def opened_reasoning(prompt: str) -> str | None:
    """The closing tag to expect, if `prompt` ends by opening the reasoning."""
    return next((end for start, end in _REASONING_TAGS.items() if prompt.rstrip().endswith(start)), None)


class Scanner:
    """Passes text through up to the first of some markers, holding back what may be the start of one."""

    def __init__(self, markers: Collection[str]) -> None:
        self._markers = markers
        self._held = ""
        self.rest: str | None = None
        """What followed the marker, once one was found."""

    def feed(self, text: str, final: bool = False) -> str:
        text = self._held + text
        hits = [(at, len(marker)) for marker in self._markers if (at := text.find(marker)) >= 0]
        if hits:
            # The marker that is complete first wins, however the text was split into tokens.
            at, length = min(hits, key=lambda hit: (sum(hit), hit[0]))
            self._held, self.rest = "", text[at + length :]
            return text[:at]
        starts = (size for marker in self._markers for size in range(len(marker)) if text.endswith(marker[:size]))
        safe = len(text) - (0 if final else max(starts, default=0))
        self._held = text[safe:]
        return text[:safe]


class ReplyStream:
    def __init__(self, stop: Sequence[str] = (), reasoning_end: str | None = None) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._stop = Scanner(stop)
        self._reasoning = Scanner([reasoning_end]) if reasoning_end else None
        # The reply's first characters, held until it is clear whether they open the reasoning.
        self._opening: str | None = None if reasoning_end else ""
        self._at_section_start = True

    @property
    def stopped(self) -> bool:
        return self._stop.rest is not None

    def feed(self, data: bytes, final: bool = False) -> tuple[str, str]:
        """Return the new (answer, reasoning). Stop strings apply to the answer alone."""
        if self.stopped:
            return "", ""
        text = self._pass_opening(self._decoder.decode(data, final), final)
        reasoning = ""
        if self._reasoning:
            reasoning = self._trim_section_start(self._reasoning.feed(text, final))
            if self._reasoning.rest is None:
                return "", reasoning
            text, self._reasoning, self._at_section_start = self._reasoning.rest, None, True
        return self._stop.feed(self._trim_section_start(text), final), reasoning

    def _pass_opening(self, text: str, final: bool) -> str:
        if self._opening is None:
            return text
        text, self._opening = self._opening + text, None
        visible = text.lstrip()
        for start, end in _REASONING_TAGS.items():
            if visible.startswith(start):
                self._reasoning = Scanner([end])
                return visible.removeprefix(start)
        if not final and any(start.startswith(visible) for start in _REASONING_TAGS):
            text, self._opening = "", text
        return text

    def _trim_section_start(self, text: str) -> str:
        if self._at_section_start:
            text = text.lstrip("\n")
            self._at_section_start = not text
        return text
