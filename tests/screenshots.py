"""Takes the README's screenshots from the real app: `python tests/screenshots.py`, on a quiet PC, in about 5 minutes.

It pulls the starter model into a folder of its own. The tune starts from one thread, so that it has something to find.
"""

import asyncio
import os
import re
import tempfile
from pathlib import Path

from redkiln.app.config.edit import save_setting
from redkiln.app.library.hub.obtain import STARTER, obtain
from redkiln.app.tui.app import RedkilnApp
from support.pilot import screen_text, send, until

FOLDER = Path(__file__).parent.parent / "docs" / "screenshots"
SIZE = (80, 24)


def compact(svg):
    """Without the web font and the per-line clipping, which would be most of the file."""
    svg = re.sub(r"@font-face \{.*?\}|<!--.*?-->", "", svg, flags=re.DOTALL)
    svg = re.sub(
        r'<clipPath id="[^"]*-line-\d+">.*?</clipPath>| clip-path="url\(#[^"]*-line-\d+\)"', "", svg, flags=re.S
    )
    svg = re.sub(r"<text [^>]*>(&#160;|\s)*</text>", "", svg)
    svg = re.sub(r"terminal-\d+", "t", re.sub(r"\s*\n\s*", "", svg))
    svg = svg.replace("&#160;", "\N{NO-BREAK SPACE}")  # a browser would collapse plain spaces
    svg = svg.replace(' shape-rendering="crispEdges"', "").replace("Fira Code", "DejaVu Sans Mono, Menlo, Consolas")
    return svg.replace("<svg ", '<svg xml:space="preserve" shape-rendering="crispEdges" ', 1) + "\n"


async def take(pilot, name):
    await pilot.pause(1.5)
    assert os.environ["REDKILN_HOME"] not in screen_text(pilot.app)
    (FOLDER / f"{name}.svg").write_text(compact(pilot.app.export_screenshot(simplify=True)), "utf-8")


async def measured(pilot, ending):
    """Looks seldom: each look renders the screen, on a core that the engine is being timed on."""
    await until(pilot, ending, timeout=600, every=5)


async def main():
    *_, model = obtain(STARTER)
    async with RedkilnApp(model.name, {"temperature": 0}).run_test(size=SIZE) as pilot:
        await send(pilot, "What is the capital of France?")
        await pilot.press("ctrl+n")
        await send(pilot, "Write a Python function that adds two numbers. Be brief.")
        await take(pilot, "chat")
        await pilot.press("ctrl+o", "right")
        await take(pilot, "models")
        save_setting("threads", 1)
        await pilot.press("escape", "f4", "t", "t", "enter")
        await measured(pilot, "It took")
        await take(pilot, "tune")
        await pilot.press("a", "escape")
        await until(pilot, "F5 Rates")
        await pilot.press("f5", "t", "t", "b")
        await measured(pilot, "Done.")
        await take(pilot, "rates")


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as home:
        os.environ.update(REDKILN_HOME=home, REDKILN_OTHER_APPS="off")
        asyncio.run(main())
