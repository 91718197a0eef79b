"""The keys in force: what they are called, and which apply now."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from textual import actions
from textual.app import App
from textual.binding import Binding
from textual.dom import DOMNode
from textual.keys import format_key
from textual.screen import Screen

_NAMES = {"escape": "Esc", "enter": "Enter", "pageup": "PageUp", "pagedown": "PageDown", "delete": "Del"}
_keymaps: WeakKeyDictionary[App[Any], dict[str, str]] = WeakKeyDictionary()


class Command(NamedTuple):
    node: DOMNode
    binding: Binding

    @property
    def applies(self) -> bool:
        namespace, name, parameters = actions.parse(self.binding.action)
        target = self.node.app if namespace == "app" else self.node.screen if namespace == "screen" else self.node
        return bool(target.check_action(name, parameters))


def declared(owner: type[DOMNode]) -> list[Binding]:
    """Ours, as against those that it inherits from Textual."""
    ours = (base for base in owner.__mro__ if base.__module__.startswith("redkiln."))
    return [binding for base in ours for binding in vars(base).get("BINDINGS", ()) if isinstance(binding, Binding)]


def spelled_key(key: str) -> str:
    *modifiers, name = key.strip().split("+")
    name = _NAMES.get(name) or (name if len(name) == 1 else format_key(name).capitalize())
    return "+".join([*map(str.capitalize, modifiers), name.upper() if modifiers and len(name) == 1 else name])


def use_keymap(app: App[Any], keymap: dict[str, str]) -> None:
    """Textual takes a keymap, but has no way to read it back."""
    _keymaps[app] = keymap
    app.set_keymap(keymap)


def keys_of(node: DOMNode, binding: Binding) -> list[str]:
    """As the user has mapped them."""
    keymap = _keymaps.get(node.app, {})
    return [spelled_key(key) for key in keymap.get(binding.id or "", binding.key).split(",")]


def key_for(node: DOMNode, binding_id: str) -> str:
    """For a sentence that tells the user what to press."""
    if not node.is_attached:  # a job that ends while the app closes
        return ""
    bindings = (binding for owner in node.ancestors_with_self for binding in declared(type(owner)))
    return keys_of(node, next(binding for binding in bindings if binding.id == binding_id))[0]


def with_keys(node: DOMNode, text: str) -> str:
    """Each {ID} in `text` becomes that binding's key."""
    return re.sub(r"\{(\w+)\}", lambda match: key_for(node, match[1]), text)


def commands_on(screen: Screen[Any]) -> Iterator[Command]:
    """The focused widget's, the screen's, then the app's."""
    for node in (screen.focused or screen).ancestors_with_self:
        yield from (Command(node, binding) for binding in declared(type(node)))


def commands_now(screen: Screen[Any]) -> Iterator[Command]:
    return (command for command in commands_on(screen) if command.applies)
