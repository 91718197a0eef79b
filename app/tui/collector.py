"""Python's garbage collector, set for a UI."""

import gc

_OBJECTS_BETWEEN_COLLECTIONS = 50_000


def collect_rarely() -> None:
    """A widget is hundreds of objects. At the default of 700, a third of a fast reply's time went to collecting."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
