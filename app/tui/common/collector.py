"""Python's garbage collector, set for a UI."""

import gc
from functools import lru_cache, partial

_OBJECTS_BETWEEN_COLLECTIONS = 50_000


def collect_rarely() -> None:
    """A widget is hundreds of objects. At the default of 700, a third of a fast reply's time went to collecting."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    _free_removed_widgets_lines()


def collect_if_due() -> None:
    """For a pause between replies. Rare collections would leave old widgets to pile up for hundreds of turns."""
    if gc.get_threshold()[0] == _OBJECTS_BETWEEN_COLLECTIONS and any(gc.get_count()[1:]):
        gc.collect()


def _free_removed_widgets_lines() -> None:
    """Textual caches this method by a `self` that it never uses, and so keeps all that 1,024 widgets last drew."""
    from textual._styles_cache import StylesCache

    if not isinstance(method := vars(StylesCache)["get_inner_outer"], staticmethod):
        by_colours = lru_cache(1024)(partial(method.__wrapped__, None))
        StylesCache.get_inner_outer = staticmethod(by_colours)  # type: ignore[assignment]
