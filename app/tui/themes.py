"""The app's own colours. Screens use only theme variables, so any of Textual's themes works too."""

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
