"""Every model on this machine, ours and others', with those whose drive is away."""

import os
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from redkiln.app.library.local.elsewhere import OLLAMA, OLLAMA_PREFIX, places, scan
from redkiln.app.library.local.known import OURS, Known, Unavailable, known_models, remember
from redkiln.app.library.local.naming import SPLIT_SUFFIX, helper_kind
from redkiln.app.library.local.store import as_known, list_models, pick, spellings
from redkiln.app.library.local.suitability import kind_of_file
from redkiln.engine.common.errors import RedkilnError


@dataclass(frozen=True)
class Entry:
    model: Known
    is_available: bool = True
    revision: str | None = None

    @property
    def is_ours(self) -> bool:
        return self.model.origin == OURS

    @property
    def is_helper(self) -> bool:
        return bool(helper_kind(Path(self.model.path).name))

    @property
    def is_for_chat(self) -> bool:
        """Reads its header."""
        return not kind_of_file(Path(self.model.path))

    @property
    def can_chat_now(self) -> bool:
        return self.is_available and not self.is_helper and self.is_for_chat

    @property
    def spec(self) -> str:
        """As MODEL. A file's path stays its own when another of the same name turns up."""
        return self.model.name if self.model.origin in (OURS, OLLAMA) else self.model.path

    @property
    def title(self) -> str:
        if self.model.origin in (OURS, OLLAMA):
            return self.model.name.removeprefix(OLLAMA_PREFIX).rpartition("/")[2]
        return SPLIT_SUFFIX.sub("", Path(self.model.path).name)


@dataclass(frozen=True)
class Stock:
    entries: list[Entry]
    problems: list[RedkilnError]

    def find(self, wanted: str, path: Path | None = None) -> Entry | None:
        """By name, by the Hub's name for it, or by `path`. One that is here goes before one that is away."""
        absolute = path and os.path.abspath(path)  # noqa: PTH100  (a link keeps its own name)
        for is_available in (True, False):
            entries = [entry for entry in self.entries if entry.is_available == is_available]
            by_path = (entry for entry in entries if entry.model.path == absolute)
            found = (
                next(by_path, None)
                or pick(wanted, ((entry, entry.model.name) for entry in entries if entry.is_ours))
                or pick(wanted, ((entry, entry.model.name) for entry in entries if entry.model.origin == OLLAMA))
                or _by_source(wanted, entries)
                or _by_file_name(wanted, entries)
            )
            if found:
                return found
        return None

    def count_by_origin(self) -> Counter[str]:
        return Counter(entry.model.origin for entry in self.entries if not entry.is_helper and entry.is_for_chat)


def take_stock() -> Stock:
    """Ours come first, and helpers last. Reads folders only: no model's file, and no network."""
    models, problems = list_models()
    found = scan()
    remember(others := [model for model in found if model.has_text_path])
    problems += [
        RedkilnError(f"The name {one.path!a} is not UTF-8.", "Rename it.") for one in found if not one.has_text_path
    ]
    entries = [Entry(as_known(model), revision=model.revision) for model in models]
    entries += [Entry(model) for model in others]
    with suppress(RedkilnError):  # among the problems already
        roots, names = places(), {entry.model.name for entry in entries if entry.is_ours}
        # One of ours that is here under its name was moved, with its folder.
        wanted = (
            one for one in known_models() if (one.name not in names if one.origin == OURS else Path(one.root) in roots)
        )
        entries += [Entry(model, is_available=False) for model in wanted if model.is_away]
    entries.sort(key=lambda entry: (entry.is_helper, not entry.is_ours, entry.model.origin, entry.title.lower()))
    return Stock(entries, [problem for problem in problems if not isinstance(problem, Unavailable)])


def _by_source(wanted: str, entries: list[Entry]) -> Entry | None:
    """A repo's adapter or draft head may carry the same quant in its name as the model."""
    named = ((entry, entry.model.source) for entry in entries if entry.model.source)
    matches = (pair for pair in named if wanted.lower() in spellings(pair[1].lower()))
    return pick(wanted, (pair for pair in matches if pair[0].is_for_chat))


def _by_file_name(wanted: str, entries: list[Entry]) -> Entry | None:
    matches = [
        entry
        for entry in entries
        if not entry.is_ours and wanted.lower() in (entry.model.name.lower(), entry.title.lower())
    ]
    if len({entry.model.bytes for entry in matches}) > 1:
        paths = ", ".join(entry.model.path for entry in matches)
        raise RedkilnError(f"{wanted!r} matches several files.", f"Give one of these paths: {paths}.")
    return matches[0] if matches else None
