"""The engine words its advice for the command line. In the app, the same advice names a key."""

import re

from textual.dom import DOMNode

from redkiln.app.tui.keys.bindings import declared, key_for, keys_of

_SETTING = re.compile(r"--set ([a-z_]+)=([\w:/-]+(?:[.,][\w:/-]+)*)")
_PULL = re.compile(r"with `redkiln pull [^`]+`")
_OTHER_COMMAND = re.compile(r"\b(?:[Rr]un|with) `redkiln [^`]+`(?! in a terminal)")
_COMMANDS = (
    ("doctor", "Run `redkiln setup`", "Set up the runtimes from the doctor ({})"),
    ("doctor", "run `redkiln setup`", "set up the runtimes from the doctor ({})"),
    ("doctor", "`redkiln doctor`", "the doctor ({})"),
    ("models", "with `redkiln models`", "on the Models screen ({})"),
    ("models", "`redkiln models`", "the Models screen ({})"),
    ("models", "`redkiln search`", "the Models screen ({})"),
    ("models", "with `redkiln pull`", "on the Models screen ({})"),
    ("chats", "`redkiln chats`", "The list of chats ({})"),
    ("tune", "`redkiln tune MODEL --recheck` tries", "Recheck, on the Tune screen ({}), tries"),
)


def with_app_keys(node: DOMNode, text: str) -> str:
    """For redkiln's own messages. A command that the app has no key for is marked as one for a terminal."""
    if not node.is_attached:
        return text

    def setting(found: re.Match[str]) -> str:
        value = "" if found[2] in ("N", "FILE") else f"={found[2]}"
        return f"the setting {found[1]}{value} ({key_for(node, 'settings')})"

    text = _PULL.sub("with `redkiln pull`", _SETTING.sub(setting, text))
    for binding_id, command, words in _COMMANDS:
        if command in text and (key := _key_in_chat(node, binding_id)):
            text = text.replace(command, words.format(key))
    return _OTHER_COMMAND.sub(r"\g<0> in a terminal", text)


def _key_in_chat(node: DOMNode, binding_id: str) -> str:
    for screen in node.app.screen_stack:
        for binding in declared(type(screen)):
            if binding.id == binding_id:
                return keys_of(node, binding)[0] + " in the chat" * (screen is not node.app.screen)
    return ""
