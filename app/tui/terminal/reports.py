"""Key and mouse reports that Textual's parser drops or misreads, put into forms that it knows."""

import re
import sys

_KITTY_KEY = re.compile(r"\x1b\[(\d{1,7})(?::(\d{0,7}))?(?::(\d{0,7}))?(?:;(\d{0,3})(?::(\d))?)?(?:;([\d:]*))?u")
_SHIFT, _LOCKS, _RELEASE = 1, 64 | 128, "3"
_KEYPAD = {57399 + place: sign for place, sign in enumerate("0123456789./*-+\r=,") if sign != "\r"}
_BACKSPACE, _FUNCTION_KEYS = 127, range(57344, 63744)
# The Russian layout, and the letters that the Ukrainian and Belarusian ones have in place of some.
_LATIN = str.maketrans("йцукенгшщзфывапролдячсмитьіў", "qwertyuiopasdfghjklzxcvbnmso")
_RELEASED, _MOTION_OR_WHEEL = 3, 32 | 64


def on_latin_layout(letter: str) -> str:
    """The letter on the same key, for a terminal that does not say which key it was."""
    return letter.translate(_LATIN)


def kitty_key(sequence: str) -> str | None:
    """The text that the key types, or a plain report of a shortcut. None for any other sequence."""
    if not (match := _KITTY_KEY.fullmatch(sequence)):
        return None
    code, shifted, base, modifiers = (int(number or 0) for number in match.groups()[:4])
    held = (max(modifiers, 1) - 1) & ~_LOCKS
    if match[5] == _RELEASE:
        return ""
    if match[6]:  # an input method sends a whole phrase as one key
        return "".join(_character(int(number[:8] or 0)) for number in match[6].split(":"))
    if (code, held) == (_BACKSPACE, _SHIFT):  # in the midst of typing capitals
        held = 0
    is_letter = code >= ord(" ") and code != _BACKSPACE and code not in _FUNCTION_KEYS
    if not held & ~_SHIFT and (is_letter or code in _KEYPAD):
        return _KEYPAD.get(code) or (_character(shifted) or _character(code).upper() if held else _character(code))
    if is_letter and code > 127:
        code = base or ord(on_latin_layout(_character(code)) or "\0")
    return f"\x1b[{code}{f';{held + 1}' if held else ''}u" if _character(code) else ""


def _character(code: int) -> str:
    return chr(code) if 0 < code <= sys.maxunicode and not 0xD800 <= code <= 0xDFFF else ""


class OldMouse:
    """A terminal without the SGR mode sends three raw bytes, and does not say which button was let go."""

    def __init__(self) -> None:
        self._button = 0

    def as_sgr(self, report: bytes) -> str:
        code, column, row = (byte - 32 for byte in report[-3:])
        if min(code + 1, column, row) <= 0:  # beyond column 223
            return ""
        if code & _MOTION_OR_WHEEL:
            return f"\x1b[<{code};{column};{row}M"
        if code & 3 == _RELEASED:
            return f"\x1b[<{code - _RELEASED + self._button};{column};{row}m"
        self._button = code & 3
        return f"\x1b[<{code};{column};{row}M"
