"""The engine words its messages for the command line. In the app they name the keys instead."""

import re

from textual.dom import DOMNode

from redkiln.app.common.display import printable
from redkiln.app.tui.keys.bindings import declared, key_for

# A whole command in backticks is left as it is.
_ADVICE = re.compile(r"`redkiln (setup|doctor|models|chats)`|`[^`]*`|--set ([\w.]+)=(\w+(?:[.,/-]\w+)*)")
_SCREENS = {
    "setup": ("doctor", "the setup ({key}, then s)"),
    "doctor": ("doctor", "the doctor ({key})"),
    "models": ("models", "the models screen ({key})"),
    "chats": ("chats", "the list of chats ({key})"),
}


def in_app_words(node: DOMNode, text: str) -> str:
    keys = {binding.id for owner in node.ancestors_with_self for binding in declared(type(owner))}

    def reworded(match: re.Match[str]) -> str:
        command, setting, value = match.groups()
        if setting and "settings" in keys:
            return f"the setting {setting}{f'={value}' * (value != 'N')} ({key_for(node, 'settings')})"
        if command and (screen := _SCREENS[command])[0] in keys:
            return screen[1].format(key=key_for(node, screen[0]))
        return match[0]

    return printable(_ADVICE.sub(reworded, text))
