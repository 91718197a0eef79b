"""What the app shows before there is a chat, and the offer to tune after the first reply."""

from contextlib import suppress

from textual.screen import Screen

from redkiln.app.library.local.store import list_models
from redkiln.engine.common.cached_results import CachedResult
from redkiln.engine.settings import Overrides

TUNE_OFFER = "{tune} tunes this model for your PC, and keeps what is faster and as accurate."


def first_screen(overrides: Overrides) -> Screen[str | None]:
    """The welcome while the library is empty, and else the list of models. Dismissed with a MODEL."""
    # Imported here, as a run that names its model shows neither.
    from redkiln.app.tui.screens.models import ModelsScreen
    from redkiln.app.tui.screens.start import StartScreen

    return ModelsScreen(overrides, may_leave=False) if any(list_models()) else StartScreen(overrides)


def take_tune_offer() -> bool:
    """True once for each user."""
    was_made = CachedResult("notices", bool, "tune")
    if not was_made.get():
        with suppress(OSError):  # what cannot be noted is not offered after every reply
            was_made.put(True)
            return True
    return False
