"""The values that Tab offers, by the name of the parameter. None of these writes, or uses the network."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from redkiln.engine.common.errors import RedkilnError

Suggestion = tuple[str | None, str]
"""A word and what it means. A word of None stands for the names of files."""
Suggest = Callable[[str], Iterable[Suggestion]]
"""From what is typed so far. The caller drops the words that do not start with that."""

_FILES: Suggestion = (None, "")


def _models(typed: str) -> Iterator[Suggestion]:
    from redkiln.app.library.local.elsewhere import OLLAMA
    from redkiln.app.library.local.known import known_models
    from redkiln.app.library.local.store import model_folders, read_model_record
    from redkiln.engine.convert.shapes import SHAPES

    names = []
    for folder in model_folders():
        with suppress(RedkilnError):
            names.append(read_model_record(folder).name)
    with suppress(RedkilnError):
        names += [model.name for model in known_models() if model.origin == OLLAMA]
    shorts = [name.rpartition("/")[2] for name in names]
    # Each model once: by its short name, unless another has that too, or its owner is being typed.
    words = [
        short if shorts.count(short) == 1 and short.lower().startswith(typed.lower()) else name
        for name, short in zip(names, shorts, strict=True)
    ]
    words += [f"synthetic:{shape}" for shape in SHAPES] if ":" in typed else ["synthetic:"]
    matches = [word for word in dict.fromkeys(words) if word.lower().startswith(typed.lower())]
    yield from ((word, "") for word in matches)
    if not matches:
        yield _FILES


def _repos(_typed: str) -> Iterator[Suggestion]:
    from redkiln.app.library.fit.catalogue import catalogue

    return ((listed.spec, f"for {listed.meant_for}") for listed in catalogue())


def _assignments(typed: str) -> Iterator[Suggestion]:
    from redkiln.engine.settings import DECLARED
    from redkiln.presets.tiles import TILE_SIZES
    from redkiln.presets.variables import allowed_variables

    groups: dict[str, Iterable[str]] = {"env": allowed_variables(), "tiles": TILE_SIZES}
    key, equals, _ = typed.partition("=")
    group, dot, _ = key.partition(".")
    if equals:
        yield from ((f"{key}={value}", "") for value in (*_values(key), "auto") if key != "stop")
    elif dot:
        yield from ((f"{group}.{member}=", "") for member in groups.get(group, ()))
    else:
        yield from ((name + ("." if name in groups else "="), "") for name in DECLARED)


def _values(key: str) -> Iterable[str]:
    from redkiln.engine.runtimes.installed import installed_runtimes
    from redkiln.engine.settings import DECLARED
    from redkiln.presets.preset import preset_files
    from redkiln.presets.variables import UNSET, allowed_variables

    if key.startswith("env.") and (variable := allowed_variables().get(key.removeprefix("env."))):
        return *variable.values, UNSET
    if key == "runtime":
        return dict.fromkeys(runtime.id for runtime in installed_runtimes())
    if key == "preset":
        return preset_files()
    if key == "gpu":
        return ["none"]
    return DECLARED[key].choices if key in DECLARED else ()


def _runtimes(_typed: str) -> Iterator[Suggestion]:
    from redkiln.presets.runtimes import recipes

    return ((recipe.id, recipe.title) for recipe in recipes().runtimes)


def _knobs(_typed: str) -> Iterator[Suggestion]:
    from redkiln.app.config.knobs import load_catalogue

    return ((knob.id, knob.description) for knob in load_catalogue())


def _personas(_typed: str) -> Iterator[Suggestion]:
    from redkiln.app.chat.personas import Personas
    from redkiln.app.chat.store import ChatStore

    return ((name, options.system[:60]) for name, options in Personas(ChatStore().database).all().items())


SUGGESTIONS: dict[str | None, Suggest] = {
    "model": _models,
    "repo": _repos,
    "persona": _personas,
    "assignments": _assignments,
    "only": _runtimes,
    "knob_ids": _knobs,
    "accepted": _knobs,
    "path": lambda _typed: [_FILES],
}
