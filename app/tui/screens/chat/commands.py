"""The commands that start with a slash, and what the prompt suggests for them and for @paths."""

import difflib
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from redkiln.app.chat.personas import Personas
from redkiln.app.chat.reading.targets import as_mention, completions, mention_so_far
from redkiln.app.chat.store import ChatStore
from redkiln.app.library.local.inventory import take_stock
from redkiln.app.session.sampling import SAMPLING_KEYS
from redkiln.app.tui.widgets.suggestions import Suggestion
from redkiln.engine.common.errors import RedkilnError

_COMMAND = re.compile(r"/([A-Za-z]+)(?:\s+(.*))?", re.DOTALL)


class Command(NamedTuple):
    action: str
    meaning: str
    takes: str = ""
    """With words after it, the action is called with them."""


COMMANDS = {
    "attach": Command("attach", "Attach files, a folder or a pattern", "PATH"),
    "detach": Command("detach", "Take one file off the message, or all", "NAME"),
    "retry": Command("regenerate", "Answer again, and keep this version too"),
    "continue": Command("continue", "Go on with a reply that was cut off"),
    "edit": Command("edit_reply", "Edit the last reply"),
    "copy": Command("messages", "Copy or edit any message or code block"),
    "summarise": Command("summarise", "Sum the chat up, to make room in the context"),
    "system": Command("options", "Set this chat's system prompt", "TEXT"),
    "set": Command("set", "Set this chat's sampling, as in /set temperature 0.2", "KEY VALUE"),
    "persona": Command("personas", "Use a saved system prompt with its sampling", "NAME"),
    "save": Command("save_persona", "Save the system prompt and sampling as a persona", "NAME"),
    "reasoning": Command("reasoning", "Turn the model's thinking off or on"),
    "new": Command("new_chat", "Start a new chat"),
    "chats": Command("chats", "Search and open the saved chats"),
    "rename": Command("rename", "Give this chat a title", "TITLE"),
    "export": Command("export", "Save this chat as Markdown or JSON"),
    "model": Command("models", "Switch this chat to another model", "NAME"),
    "unload": Command("unload", "Free the model's memory"),
    "tune": Command("tune", "Find faster settings"),
    "rates": Command("rates", "Measure prefill and decode rates"),
    "serve": Command("serve", "Let editors and agents use this model"),
    "settings": Command("app.settings", "Change settings, theme and keys"),
    "help": Command("app.help", "Show every key"),
    "quit": Command("app.quit", "Leave redkiln"),
}
_ALSO = {"summarize": "summarise", "regenerate": "retry", "clear": "new", "bye": "quit", "exit": "quit"}


def parse_command(text: str) -> tuple[str, str] | None:
    """Its name and its words. None for a message, such as one that starts with /usr/bin."""
    if not (match := _COMMAND.fullmatch(text.rstrip())):
        return None
    name, words = _ALSO.get(match[1].lower(), match[1].lower()), match[2] or ""
    # A name may be cut short only where it stands alone, or "/se what?" would do something.
    meant = [name] if name in COMMANDS else [one for one in COMMANDS if one.startswith(name) and not words]
    if len(meant) != 1:
        guesses = " or ".join(f"/{one}" for one in meant or difflib.get_close_matches(name[:40], COMMANDS, n=1))
        hint = f"Did you mean {guesses}?" if guesses else "Type / by itself to list them."
        raise RedkilnError(f"There is no command /{name[:40]}. {hint}")
    if words and not COMMANDS[meant[0]].takes:
        raise RedkilnError(f"/{meant[0]} takes nothing after it.")
    return meant[0], words


def suggest(typed: str) -> list[Suggestion]:
    """None once the only one has been typed whole."""
    found = list(_suggestions(typed))
    return [] if len(found) == 1 and typed[found[0].start :] == found[0].text.rstrip() else found


def _suggestions(typed: str) -> Iterable[Suggestion]:
    if re.fullmatch(r"/[A-Za-z]*", typed):
        return (
            Suggestion(0, f"/{name}{' ' * bool(one.takes)}", f"/{name} {one.takes}", one.meaning)
            for name, one in COMMANDS.items()
            if name.startswith(typed[1:].lower())
        )
    if match := re.fullmatch(r"/(attach|model|persona|set) +(.*)", typed):
        return (Suggestion(match.start(2), word, word) for word in _arguments(match[1], match[2]))
    if mention := mention_so_far(typed):
        return (Suggestion(mention[0], as_mention(path), path) for path in completions(mention[1]))
    return ()


def _arguments(command: str, typed: str) -> list[str]:
    if command == "attach":
        return completions(typed)
    if command == "model":
        named = (one for one in take_stock().entries if typed.casefold() in one.spec.casefold())
        return sorted({one.spec for one in named if one.can_chat_now})
    words = [f"{key} " for key in SAMPLING_KEYS] if command == "set" else []
    if command == "persona":
        with suppress(RedkilnError):  # the command reports it
            words = list(Personas(ChatStore().database).all())
    return [word for word in words if word.casefold().startswith(typed.casefold())]
