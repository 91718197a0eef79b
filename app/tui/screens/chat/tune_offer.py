"""The offer to tune after the first reply."""

from contextlib import suppress

from redkiln.engine.common.cached_results import CachedResult

TUNE_OFFER = "{tune} tunes this model for your PC, and keeps what is faster and as accurate."


def take_tune_offer() -> bool:
    """True once for each user."""
    was_made = CachedResult("notices", bool, "tune")
    if not was_made.get():
        with suppress(OSError):  # what cannot be noted is not offered after every reply
            was_made.put(True)
            return True
    return False
