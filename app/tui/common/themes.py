"""The app's own colours. Screens use only theme variables, so any of Textual's themes works too."""

from typing import Any

from textual.app import App
from textual.theme import Theme

REDKILN = Theme(
    name="redkiln",
    primary="#e5533d",
    secondary="#b8412f",
    accent="#f2a541",
    warning="#f2a541",
    error="#ff6b6b",
    success="#7fb069",
    foreground="#e8e2dc",
    background="#161312",
    surface="#211c1a",
    panel="#2e2724",
)
REDKILN_LIGHT = Theme(
    name="redkiln-light",
    primary="#b8341f",
    secondary="#8f2f20",
    accent="#9a5a00",
    warning="#9a5a00",
    error="#c02626",
    success="#3b7326",
    foreground="#2a2320",
    background="#faf6f1",
    surface="#f1eae2",
    panel="#e2d8cd",
    dark=False,
)
_WITHOUT_COLOUR = "ansi-dark"
"""Under NO_COLOR. It paints no backgrounds, so the terminal's own shows."""


def show_theme(app: App[Any], name: str) -> None:
    """Without saving it."""
    app.theme = _WITHOUT_COLOUR if app.no_color else name
