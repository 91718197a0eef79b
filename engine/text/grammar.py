"""Pieces of a grammar in llguidance's Lark syntax."""

import json
import re
from typing import Any

from redkiln.engine.text.encoder import Encoder

# With free white space, a small model writes nothing else.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_ANY = "/(?s:.*)/"


class Grammar:
    """Each method returns an expression, and keeps the rules that it needs."""

    SPACE = "SPACE?"

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._rules = [r"SPACE: /[ \n]{1,2}/"]
        self._names: dict[str, str] = {}

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])

    def rule(self, body: str, kind: str = "rule{}") -> str:
        if body not in self._names:
            head = kind.format(len(self._names))
            self._names[body] = head.partition("[")[0]
            self._rules.append(f"{head}: {body}")
        return self._names[body]

    def marker(self, text: str) -> str:
        """Text of the template's, in which special tokens are themselves."""
        return " ".join(
            f"<[{part.id}]>" if not isinstance(part, str) else self.literal(part)
            for part in self._encoder.split(text)
            if part
        )

    def markers(self, texts: str) -> str:
        """As `Reader.take_all` reads them."""
        return " ".join(f"{self.SPACE} {self.marker(text)}" for text in texts.split())

    def literal(self, text: str) -> str:
        return json.dumps(text, ensure_ascii=False)

    def text_until(self, marker: str) -> str:
        """Any text, and then the marker."""
        if len(self._encoder.split(marker)) == 1:
            return self.rule(f"{_ANY} {self.literal(marker)}", "text{}[lazy]")
        # Nor may the text spell the marker out, since a reply is parsed as text.
        spelled = re.sub(r"[^\w ]", lambda sign: f"\\x{{{ord(sign[0]):x}}}", marker)
        return f"{self.rule(f'{_ANY} & ~/(?s:.*){spelled}(?s:.*)/', 'TEXT{}')} {self.marker(marker)}"

    def json(self, schema: dict[str, Any]) -> str:
        return self.rule("%json " + json.dumps(schema | {"x-guidance": _JSON_STYLE}))

    def either(self, options: list[str]) -> str:
        return self.rule(" | ".join(options))
