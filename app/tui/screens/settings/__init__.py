"""The settings screen and its editor."""
