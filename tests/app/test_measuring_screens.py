"""The Tune and Rates screens, at 80x24, with scripted rates."""

import pytest
from msgspec.structs import replace

from redkiln.app.tui.app import RedkilnApp
from redkiln.app.tuner import tune
from redkiln.app.tuner.grade import Effort
from redkiln.presets.knob import Knob
from support.faulty_worker import faulty_starter
from support.pilot import screen_text, until
from support.records import XTX_RECORD, saved

KNOBS = [
    Knob(id="threads", settings={"threads": 2}, description="Use [b]both[/b] cores.", danger="Heat."),
    Knob(id="chunk", settings={"prefill_chunk": 64}),
]
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("undisturbed")]


async def test_a_guided_tune_is_adopted_measured_and_undone(tiny, short_texts, home, monkeypatch):
    home.mkdir()
    (home / "config.toml").write_text("threads = 1\n")
    monkeypatch.setattr("redkiln.app.tui.screens.tune.load_catalogue", lambda: KNOBS)
    monkeypatch.setattr(tune, "Effort", lambda **_: Effort(steps=24, seeds=0))
    app = RedkilnApp(tiny.path, start_worker=faulty_starter())
    async with app.run_test(size=(80, 24)) as pilot:
        await until(pilot, "Tune")
        await pilot.press("f4", "e", "enter")
        await until(pilot, "threads: Use [b]both[/b] cores.")
        await pilot.press("y")
        await until(pilot, "prefill_chunk=64")
        await pilot.press("n")
        await until(pilot, "Adopt ")
        text = screen_text(app)
        assert all(word in text for word in ("+100.0%", "equivalent", "won", "You chose", "before", "after"))
        await pilot.press("a", "x")
        await until(pilot, "Done. c copies")
        await pilot.press("c")
        assert "threads=2 (accuracy: equivalent)" in app.clipboard and "| decode | 200.0 | 200.0 |" in app.clipboard
        await pilot.press("escape", "escape")
        await until(pilot, "tuned: threads=2")
        await until(pilot, "Tune")
        await pilot.press("f4", "u", "escape")
        await until(pilot, lambda: app.session.loaded and app.session.loaded.settings.threads == 1)


async def test_rows_are_charted_saved_and_compared(tiny, home):
    saved(XTX_RECORD, home / "rates", "1.json")
    saved(replace(XTX_RECORD, model=replace(XTX_RECORD.model, name="[/INST]")), home / "rates", "2.json")
    (home / "rates" / "3.json").write_text("{")
    app = RedkilnApp(tiny.path, start_worker=faulty_starter())
    async with app.run_test(size=(80, 24)) as pilot:
        await until(pilot, "Rates")
        await pilot.press("f5")
        await until(pilot, "━ 1,641")
        assert "[/INST] Q4_K_M" in screen_text(app) and "damaged" in screen_text(app).replace("\n", "")
        await pilot.press("s", "m", "down")
        await until(pilot, "within spread")
    assert {path.suffix for path in (home / "rates" / "exports").iterdir()} == {".md", ".csv", ".json", ".svg"}
