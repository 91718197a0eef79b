"""From the bytes that a terminal sends to key presses, pastes and mouse events."""
