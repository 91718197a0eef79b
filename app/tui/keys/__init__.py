"""Key bindings: their names, and the user's keymap."""
