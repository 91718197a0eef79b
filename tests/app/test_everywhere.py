"""The palette, help, settings, the log, themes and keys, with a scripted engine."""

import pkgutil
import re
from importlib import import_module
from pathlib import Path

import psutil
import pytest
from textual.screen import Screen

import redkiln.app.tui
from redkiln.app.config.file import preferences
from redkiln.app.tui import screens
from redkiln.app.tui.app import RedkilnApp
from redkiln.app.tui.keys.bindings import declared
from redkiln.app.tui.keys.keymap import checked_keymap
from redkiln.app.tui.shell import shell
from redkiln.app.tui.shell.screen_keys import screen_keys
from redkiln.engine.common.paths import worker_log
from support.pilot import command, screen_text, send, until
from support.scripted_worker import script, start_scripted_worker

pytestmark = pytest.mark.slow

SIZE = (80, 24)


@pytest.fixture
def config(home, monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    home.mkdir(exist_ok=True)
    return home / "config.toml"


@pytest.fixture
def jobs():
    """All that the app's workers were asked to do."""
    return []


@pytest.fixture
def app(tiny_model, jobs):
    def start(*arguments):
        worker = start_scripted_worker(*arguments)
        run = worker.run
        worker.run = lambda job, *stops: jobs.append(job) or run(job, *stops)
        return worker

    return lambda: RedkilnApp(str(tiny_model), start_worker=start)


async def open_setting(pilot, words):
    pilot.app.focused.value = words
    await pilot.press("enter")
    await until(pilot, "Enter saves")


async def type_value(pilot, text):
    pilot.app.focused.text = text
    await pilot.press("enter")


async def test_a_setting_is_checked_saved_and_reaches_the_next_load(app, config, jobs):
    config.write_text("# mine\ncontext = 64  # short\n")
    async with app().run_test(size=SIZE) as pilot:
        await send(pilot, "first")
        await pilot.press("f6")
        await open_setting(pilot, "context")
        await type_value(pilot, "[/b]")
        await until(pilot, "cannot be '[/b]'")
        await type_value(pilot, "128")
        await until(pilot, "Saved. The next message")
        assert config.read_text() == "# mine\ncontext = 128  # short\n"
        await pilot.press("tab", "enter")
        await type_value(pilot, "256")
        await until(pilot, "256")
        await pilot.press("tab", "ctrl+r")
        await until(pilot, "This model has its own, 256")
        await pilot.press("f6")
        await send(pilot, "second")
        assert "Turn 3: second" in screen_text(pilot.app)
    assert [job.settings["context"] for job in jobs if hasattr(job, "settings")] == [64, 256]
    assert config.read_text().split("\n\n") == ["# mine", "[models.tiny]\ncontext = 256\n"]


async def test_a_broken_file_is_explained_and_left_alone(app, config):
    async with app().run_test(size=SIZE) as pilot:
        await until(pilot, "Scripted card")
        config.write_text("context = ")
        await pilot.press("f6")
        await until(pilot, "to mend the file")
        await pilot.press("x", "enter", "ctrl+r", "tab", "escape", "escape")
        assert pilot.app.screen is pilot.app.chat and config.read_text() == "context = "


async def test_a_theme_is_previewed_taken_back_saved_and_used_at_the_next_start(app, config):
    async with app().run_test(size=SIZE) as pilot:
        await command(pilot, "theme")
        await until(pilot, "Enter saves")
        await pilot.press("down")
        await until(pilot, lambda: pilot.app.theme == "redkiln-light")
        await pilot.press("escape")
        await until(pilot, lambda: pilot.app.theme == "redkiln")
        assert not config.exists()
        await pilot.press("enter", "down", "enter")
        await until(pilot, lambda: preferences().theme == "redkiln-light")
    async with app().run_test(size=SIZE) as pilot:
        assert pilot.app.theme == "redkiln-light"


async def test_no_color_draws_no_colour_and_still_shows_the_chosen_row(app, config, monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    config.write_text('theme = "nord"')
    async with app().run_test(size=SIZE) as pilot:
        await pilot.press("f6")
        await until(pilot, "NO_COLOR is set")
        segments = [segment for strip in pilot.app.screen._compositor.render_strips() for segment in strip]
    styled = [segment for segment in segments if segment.style]
    assert all(colour.is_default for one in styled for colour in (one.style.color, one.style.bgcolor) if colour)
    assert "".join(one.text for one in styled if one.style.underline).split() == ["•", "theme", "nord"]


def test_only_themes_name_a_colour():
    colour = re.compile(r"(color|background|border[\w-]*): [^;\n]*(#[0-9a-f]{3}|rgb\(|\b(black|white|red|green)\b)")
    sources = Path(redkiln.app.tui.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if colour.search(path.read_text("utf-8"))] == []


async def test_keys_are_remapped_and_each_bad_entry_is_named(app, config):
    config.write_text('theme = "nrod"\n[keys]\nhelp = "F10"\nback = "ctrl+backslash"\nlgo = "f9"\nlog = "crtl+l"')
    async with app().run_test(size=SIZE) as pilot:
        await until(pilot, "F10 Help")
        await pilot.press("f1", "f10")
        await until(pilot, "This screen: Chat")
        assert "^\\ Back" in screen_text(pilot.app)
        await pilot.press("escape", "f7", "n", "n")
        await until(pilot, "Did you mean 'log'?")
        assert all(text in screen_text(pilot.app) for text in ("Did you mean 'nord'?", "'crtl+l' is not a key"))
        await pilot.press("f7", "ctrl+backslash", "f6")
        await open_setting(pilot, "keys.settings")
        await type_value(pilot, "f2")
        await until(pilot, "F2 is already 'monitor'")


@pytest.mark.parametrize(
    ("wanted", "problem"),
    [
        ({"quit": ""}, "not a key"),
        ({"quit": "f99"}, "not a key"),
        ({"quit": "ctrl+"}, "not a key"),
        ({"quit": "ctrl+i"}, "sends ctrl+i as tab"),
        ({"quit": "f1"}, "already 'help'"),
        ({"quit": "tab"}, "already 'Focus Next'"),
        ({"tune": "x"}, "needed for typing"),
        ({"tune": "/"}, "needed for typing"),
        ({"tune": "ctrl+w"}, "needed for typing"),
        ({"tune": "f5", "rates": "f4"}, None),
        ({"rates_copy": "Y, ?"}, None),
    ],
)
def test_what_a_keymap_may_hold(wanted, problem):
    keymap, problems = checked_keymap(screen_keys(RedkilnApp), wanted)
    assert [problem in str(one) for one in problems.values()] == [True] * bool(problem)
    assert keymap.keys() == wanted.keys() - problems.keys()


def test_moving_back_leaves_cancel_on_escape():
    assert checked_keymap(screen_keys(RedkilnApp), {"back": "f10"})[0]["tune_cancel"] == "escape"


def test_every_binding_can_be_remapped_and_says_what_it_does():
    owners = {owner for keys in screen_keys(RedkilnApp) for owner in (keys.screen, *keys.text_fields)}
    assert len(owners) > 20
    assert [(one.__name__, key.key) for one in owners for key in declared(one) if not (key.id and key.tooltip)] == []


def test_every_screen_is_listed_with_its_keys():
    modules = pkgutil.walk_packages(screens.__path__, f"{screens.__name__}.")
    classes = {one for module in modules for one in vars(import_module(module.name)).values() if isinstance(one, type)}
    with_keys = {one for one in classes if issubclass(one, Screen) and declared(one)}
    assert with_keys == {keys.screen for keys in screen_keys(RedkilnApp)[1:]}


async def test_the_footer_shows_whole_keys_and_help_at_any_width_and_takes_clicks(app):
    async with app().run_test(size=(160, 24)) as pilot:
        await until(pilot, "F3 Doctor")
        await pilot.resize_terminal(50, 24)
        wanted = " ^N New  ^F Chats            ^P Commands  F1 Help "
        await until(pilot, lambda: screen_text(pilot.app).splitlines()[-1] == wanted)
        await pilot.click(offset=(12, 23))
        await until(pilot, "No chat is saved yet")


async def test_the_log_follows_the_engine_and_is_filtered_and_copied(app):
    async with app().run_test(size=SIZE) as pilot:
        await until(pilot, "Scripted card")
        await pilot.press("f7")
        with worker_log().open("a") as log:
            log.write("filler\n" * 100 + "[/INST] \x1b[2J failed\n")
        await until(pilot, "[/INST] ␛[2J failed")
        await pilot.press("slash", "I", "N", "S", "enter", "c")
        assert pilot.app.clipboard == "[/INST] ␛[2J failed" and "filler" not in screen_text(pilot.app)


async def test_the_palette_offers_what_applies_and_finds_chats_from_another_screen(app):
    async with app().run_test(size=SIZE) as pilot:
        await send(pilot, "about [/b] kilns")
        await pilot.press("ctrl+p")
        await until(pilot, "Ctrl+N")
        assert "Stop" not in screen_text(pilot.app)
        await pilot.press("escape")
        await command(pilot, "new chat")
        await until(pilot, lambda: "kilns" not in screen_text(pilot.app))
        await command(pilot, "monitor")
        await until(pilot, "Prefill")
        await command(pilot, "kilns")
        await until(pilot, "Turn 1: about [/b] kilns")


async def test_an_idle_model_is_unloaded_but_not_during_a_reply(app, config, monkeypatch):
    monkeypatch.setattr(shell, "_IDLE_CHECK_S", 0.02)
    async with app().run_test(size=SIZE) as pilot:
        await send(pilot, script(pieces=["word "], repeat=99999, rate=50), wait=False)
        await until(pilot, "word")
        worker = psutil.Process(pilot.app.session.worker_pid)
        config.write_text("idle_unload_minutes = 0.001")
        pilot.app.apply_preferences()
        await until(pilot, lambda: screen_text(pilot.app).count("word") > 30)
        await pilot.press("f9")
        await until(pilot, lambda: any("F9 (Unload) does nothing now" in notice for notice in pilot.app.notices))
        assert worker.is_running()
        await pilot.press("escape")
        await until(pilot, "not loaded")
        assert not worker.is_running()
        await send(pilot, "again")
        assert "Turn 3: again" in screen_text(pilot.app)
