"""Textual's driver for Linux and macOS, reading its input through our parser."""

import os
import re
import select

from textual.drivers.linux_driver import LinuxDriver

from redkiln.app.tui.terminal.parser import InputParser

_KITTY_REQUEST = re.compile(r"\x1b\[>\d+u")
# Shortcuts are reported with their place on the keyboard, and text comes as text. Textual would have every key
# reported as a code, which leaves input methods and dead keys to the terminal's mercy.
_DISAMBIGUATE, _ALTERNATE_KEYS = 1, 4
_IDLE_POLL_S, _WAITING_POLL_S = 0.1, 0.005


class TerminalDriver(LinuxDriver):
    def write(self, data: str) -> None:
        super().write(f"\x1b[>{_DISAMBIGUATE | _ALTERNATE_KEYS}u" if _KITTY_REQUEST.fullmatch(data) else data)

    def run_input_thread(self) -> None:
        parser = InputParser()
        while not self.exit_event.is_set():
            if not select.select([self.fileno], [], [], _WAITING_POLL_S if parser.is_waiting else _IDLE_POLL_S)[0]:
                events = parser.tick()
            elif data := os.read(self.fileno, 1 << 16):
                events = parser.feed_bytes(data)
            else:  # the terminal has gone
                return
            for event in events:
                self.process_message(event)
