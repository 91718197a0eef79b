"""Driving the TUI."""

import time


def screen_text(app):
    return "\n".join(strip.text for strip in app.screen._compositor.render_strips())


async def until(pilot, condition, timeout=60, every=0.03):
    """`condition` is a function, or text to wait for on the screen."""
    deadline = time.monotonic() + timeout
    while not (condition() if callable(condition) else condition in screen_text(pilot.app)):
        assert time.monotonic() < deadline, screen_text(pilot.app)
        await pilot.pause(every)


async def send(pilot, text, wait=True):
    pilot.app.screen.query_one("Prompt").insert(text)
    await pilot.press("enter")
    if wait:
        await until(pilot, lambda: not pilot.app.screen.replying)
        await pilot.pause()


async def command(pilot, words):
    """Runs the palette's best match."""
    await pilot.press("ctrl+p")
    await until(pilot, "Search commands")
    pilot.app.focused.value = words
    await pilot.press("enter")
    await until(pilot, lambda: not pilot.app.screen.has_class("--textual-command-palette"))
