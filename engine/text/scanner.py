"""Finding a marker in text that arrives in pieces."""

from collections.abc import Collection


class Scanner:
    """Passes text through up to the first of some markers, holding back what may be the start of one."""

    def __init__(self, markers: Collection[str]) -> None:
        self._markers = markers
        self._held = ""
        self.found: str | None = None
        self.rest: str | None = None
        """What followed the marker, once one was found."""

    def feed(self, text: str, final: bool = False) -> str:
        text = self._held + text
        hits = [(at, len(marker)) for marker in self._markers if (at := text.find(marker)) >= 0]
        if hits:
            # The marker that is complete first wins, however the text was split into tokens.
            at, length = min(hits, key=lambda hit: (sum(hit), hit[0]))
            self._held, self.found, self.rest = "", text[at : at + length], text[at + length :]
            return text[:at]
        safe = len(text) if final else min((_opening(marker, text) for marker in self._markers), default=len(text))
        self._held = text[safe:]
        return text[:safe]


def _opening(marker: str, text: str) -> int:
    """Where the longest end of `text` starts that `marker` could go on from; with none, the length of `text`."""
    at = text.find(marker[0], max(len(text) - len(marker) + 1, 0))
    while at >= 0 and not marker.startswith(text[at:]):
        at = text.find(marker[0], at + 1)
    return at if at >= 0 else len(text)
