"""Every binding of every screen, and the check of the config file's `[keys]` against them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from textual.app import App
from textual.binding import Binding
from textual.dom import DOMNode
from textual.keys import KEY_ALIASES, REPLACED_KEYS, Keys, key_to_character
from textual.screen import Screen

from redkiln.app.tui.keys.bindings import declared, spelled_key
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.settings import nearest

_MODIFIERS = ("alt", "ctrl", "shift", "super")
_NAMED_KEYS = sorted({key.value for key in Keys if key.value.isalnum() and key is not Keys.Return} | {"space"})
_SENT_AS = {alias: key for key, aliases in KEY_ALIASES.items() for alias in aliases} | {"ctrl+h": "backspace"}


@dataclass(frozen=True)
class ScreenKeys:
    """A screen or the app, with the kinds of text field on it: those have keys of their own."""

    screen: type[DOMNode]
    text_fields: tuple[type[DOMNode], ...] = ()

    @property
    def title(self) -> str:
        if issubclass(self.screen, App):
            return "Everywhere"
        return re.sub(r"(?<=.)([A-Z])", r" \1", self.screen.__name__.removesuffix("Screen")).capitalize()

    @property
    def bindings(self) -> list[Binding]:
        return [binding for owner in (*self.text_fields, self.screen) for binding in declared(owner) if binding.id]


def bindings_by_id(screens: Sequence[ScreenKeys]) -> dict[str, Binding]:
    bindings: dict[str, Binding] = {}
    for binding in (binding for screen in screens for binding in screen.bindings):
        bindings.setdefault(binding.id or "", binding)
    return bindings


def checked_keymap(
    screens: Sequence[ScreenKeys], wanted: Mapping[str, str]
) -> tuple[dict[str, str], dict[str, RedkilnError]]:
    """The keymap to use, and by id what is wrong with each entry that was left out."""
    known = bindings_by_id(screens)
    keymap: dict[str, str] = {}
    problems: dict[str, RedkilnError] = {}
    for name, keys in wanted.items():
        try:
            if name not in known:
                raise RedkilnError(f"No key has the id {name!r}.", f"Did you mean {nearest(name, list(known))!r}?")
            keymap[name] = ",".join(dict.fromkeys(_parse_key(key.strip()) for key in keys.split(",")))
        except RedkilnError as problem:
            problems[name] = problem
    # One at a time, since an entry that is left out takes its default key back.
    while clash := next(_clashes(screens, keymap), None):
        problems[clash[0]] = RedkilnError(clash[1], "Choose another key.")
        del keymap[clash[0]]
    return _with_neighbours(screens, keymap), problems


def _parse_key(text: str) -> str:
    *modifiers, name = [text] if len(text) == 1 else text.lower().split("+")
    name = {"esc": "escape", "del": "delete", "return": "enter"}.get(name, name)
    if not (name in _NAMED_KEYS or _is_typed(name)) or not set(modifiers) <= set(_MODIFIERS):
        raise RedkilnError(f"{text!r} is not a key.", "Write it like ctrl+t, alt+enter, f9, pageup or x.")
    if len(name) == 1:
        name = next(iter(Binding.make_bindings([Binding(name, "")]))).key
    if modifiers == ["shift"] and len(name) == 1:
        return name.upper()
    key = "+".join([*sorted(set(modifiers)), name])
    if key in _SENT_AS:
        raise RedkilnError(f"A terminal sends {text} as {_SENT_AS[key]}.", "Choose another key.")
    return key


def _keys(binding: Binding, keymap: Mapping[str, str]) -> set[str]:
    given = Binding(keymap.get(binding.id or "", binding.key), binding.action)
    return {one.key for one in Binding.make_bindings([given])}


def _clashes(screens: Sequence[ScreenKeys], keymap: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    for screen in screens[1:]:
        bindings = [*screen.bindings, *screens[0].bindings]
        where = f"on the {screen.title.lower()} screen"
        editing = [one for field in screen.text_fields for base in field.__mro__ for one in _built_in(base)]
        for binding in (binding for binding in bindings if binding.id in keymap):
            assert binding.id
            defaults = _keys(binding, {})
            # Bindings that share a key by default take turns, as Cancel and Back do.
            rivals = [one for one in bindings if one.id != binding.id and not _keys(one, {}) & defaults]
            for key in sorted(_keys(binding, keymap) - defaults):
                for rival in (one for one in (*rivals, *_built_in(Screen)) if key in _keys(one, keymap)):
                    yield binding.id, f"{spelled_key(key)} is already {rival.id or rival.description!r} {where}."
                is_editing_key = key == "enter" or any(key in _keys(one, {}) for one in editing)
                if editing and not any(map(_is_typed, defaults)) and (_is_typed(key) or is_editing_key):
                    yield binding.id, f"{spelled_key(key)} is needed for typing {where}."


def _built_in(owner: type) -> list[Binding]:
    bindings = vars(owner).get("BINDINGS", ()) if owner.__module__.startswith("textual.") else ()
    return [binding for binding in bindings if isinstance(binding, Binding)]


def _is_typed(key: str) -> bool:
    return (key_to_character(REPLACED_KEYS.get(key, key)) or "\0").isprintable()


def _with_neighbours(screens: Sequence[ScreenKeys], keymap: dict[str, str]) -> dict[str, str]:
    """Textual drops every binding on a key that one of them leaves or joins, unless the keymap names them too."""
    neighbours = {
        other.id or "": ",".join(sorted(_keys(other, {}), key=lambda key: other.key.find(key)))
        for screen in screens
        for moved in screen.bindings
        for other in screen.bindings
        if moved.id in keymap and _keys(moved, {}) & _keys(other, {})
    }
    return neighbours | keymap
