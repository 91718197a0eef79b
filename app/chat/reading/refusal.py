"""A file that cannot be attached."""

from redkiln.engine.common.errors import RedkilnError


class Unreadable(RedkilnError):
    """In a folder, such a file is left out, and `reason` says why in a word or two."""

    def __init__(self, reason: str, cause: str, fix: str = "") -> None:
        super().__init__(cause, fix)
        self.reason = reason


def damaged(title: str, kind: str) -> Unreadable:
    return Unreadable("damaged", f"{title} is damaged, or is not {kind}.", "Save or download it again.")


def locked(title: str) -> Unreadable:
    return Unreadable("locked", f"{title} is locked with a password.", "Save a copy with no password, and attach that.")
