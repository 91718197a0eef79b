"""What every screen has: help, settings, the log, the palette, and the user's theme and keys."""

import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, TypeVar

from textual import events, work
from textual.app import App
from textual.binding import Binding, BindingType
from textual.driver import Driver
from textual.notifications import Notify
from textual.screen import Screen, SystemModalScreen

from redkiln.app.common.display import duration, printable
from redkiln.app.config.file import preferences
from redkiln.app.config.preferences import Preferences
from redkiln.app.session.session import Session
from redkiln.app.tui.common.errors import notify_error
from redkiln.app.tui.common.themes import REDKILN, REDKILN_LIGHT, show_theme
from redkiln.app.tui.keys.advice import with_app_keys
from redkiln.app.tui.keys.bindings import commands_on, key_for, keys_of, spelled_key, use_keymap, with_keys
from redkiln.app.tui.keys.keymap import ScreenKeys, checked_keymap
from redkiln.app.tui.screens.chat.screen import ChatScreen
from redkiln.app.tui.shell.messages import SettingChosen
from redkiln.app.tui.terminal.parser import InputParser
from redkiln.app.tui.terminal.reports import on_latin_layout
from redkiln.app.tui.widgets.prompt import PlainTextArea
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.common.paths import config_file
from redkiln.engine.settings import Overrides, nearest

_IDLE_CHECK_S = 1.0
_NOT_UTF8 = "Part of the paste was not UTF-8 text, and shows as \ufffd. Check it before you go on."
_Screen = TypeVar("_Screen", bound=Screen[Any])


class Shell(App[None]):
    CSS = """
    * { scrollbar-size-vertical: 1; scrollbar-background: $surface; }
    ToastRack { dock: top; align: right top; }  /* clear of the prompt and the status */
    Toast { max-width: 76%; padding: 0 1; }
    Input.-textual-compact { padding: 0 1; }
    OptionList:nocolor > .option-list--option-highlighted { text-style: bold underline; }  /* it ignores reverse */
    DataTable:nocolor > .datatable--cursor, Input:nocolor > .input--cursor, Input:nocolor > .input--selection,
    TextArea:nocolor .text-area--cursor, TextArea:nocolor .text-area--selection { text-style: reverse; }
    """
    # With priority, because a text field has its own uses for F6 and F7.
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("ctrl+p", "command_palette", "Commands", priority=True, id="palette",
                tooltip="Search the commands, the models and the chats"),
        Binding("f1", "help", "Help", priority=True, id="help", tooltip="Show what redkiln does, and every key"),
        Binding("f6", "settings", "Settings", priority=True, id="settings", tooltip="Change settings, theme and keys"),
        Binding("f7", "log", "Log", priority=True, id="log", tooltip="Read what the engine and the app reported"),
        Binding("ctrl+q", "quit", "Quit", priority=True, id="quit", tooltip="Leave redkiln"),
    ]  # fmt: skip

    def __init__(self, overrides: Overrides) -> None:
        super().__init__(ansi_color=True if "NO_COLOR" in os.environ else None)
        self._overrides = overrides
        self.notices: list[str] = []
        """Every toast so far, for the log view."""
        self._preferences = Preferences()
        self._active_at = time.monotonic()
        self._asks_to_quit = False
        for theme in (REDKILN, REDKILN_LIGHT):
            self.register_theme(theme)
        show_theme(self, REDKILN.name)

    def get_driver_class(self) -> type[Driver]:
        usual = super().get_driver_class()
        if sys.platform == "win32":
            from textual.drivers import win32

            vars(win32)["XTermParser"] = InputParser  # that driver has no method to override
            return usual
        from redkiln.app.tui.terminal.driver import TerminalDriver

        return TerminalDriver if issubclass(TerminalDriver, usual) else usual

    @contextmanager
    def suspend(self) -> Iterator[None]:
        """Ctrl+C and Ctrl+\\ reach every program on the terminal, but are meant for the one that runs meanwhile."""
        numbers = [number for number in signal.Signals if number.name in ("SIGINT", "SIGQUIT", "SIGBREAK")]
        # A handler, since that program would inherit SIG_IGN.
        before = {number: signal.signal(number, lambda *_: None) for number in numbers}
        failure = None
        try:
            with super().suspend():
                try:
                    yield
                except Exception as error:  # Textual would not resume
                    failure = error
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
        if failure:
            raise failure

    def on_load(self) -> None:
        self.apply_preferences()

    def on_mount(self) -> None:
        self.set_interval(_IDLE_CHECK_S, self._unload_if_idle)

    @property
    def chat(self) -> ChatScreen | None:
        return self._opened(ChatScreen)

    @property
    def session(self) -> Session | None:
        return chat.session if (chat := self.chat) else None

    def apply_preferences(self) -> None:
        keys_before = self._preferences.keys
        try:
            self._preferences = preferences()
        except (RedkilnError, OSError) as error:
            notify_error(self, error)
            return
        if (theme := self._preferences.theme) in self.available_themes:
            show_theme(self, theme)
        else:
            hint = f"Did you mean {nearest(theme, list(self.available_themes))!r}?"
            notify_error(self, RedkilnError(f"In {config_file()}: there is no theme {theme!r}.", hint))
        if self._preferences.keys or keys_before:
            self.call_after_refresh(self._apply_keys)

    def get_key_display(self, binding: Binding) -> str:
        return spelled_key(binding.key).replace("Ctrl+", "^")

    def action_command_palette(self) -> None:
        from redkiln.app.tui.shell.palette import Palette  # like those below, kept out of the first paint's imports

        if not self.screen.is_modal:
            self.push_screen(Palette())

    async def action_help(self) -> None:
        from redkiln.app.tui.screens.help import HelpScreen

        await self._toggle(HelpScreen, lambda: HelpScreen(self._screen_keys(), type(self.screen)))

    async def action_settings(self) -> None:
        from redkiln.app.tui.screens.settings.screen import SettingsScreen

        await self._toggle(
            SettingsScreen,
            lambda: SettingsScreen(self._screen_keys(), self.session, self._overrides, self.apply_preferences),
        )

    async def action_log(self) -> None:
        from redkiln.app.tui.screens.log import LogScreen

        await self._toggle(LogScreen, lambda: LogScreen(self.notices))

    async def on_setting_chosen(self, message: SettingChosen) -> None:
        from redkiln.app.tui.screens.settings.screen import SettingsScreen

        if not isinstance(self.screen, SettingsScreen):
            await self.action_settings()
        if isinstance(self.screen, SettingsScreen):
            self.screen.edit(message.key)

    async def action_quit(self) -> None:
        """Asks before it loses a chat or a draft that cannot be saved. A second press does not wait for the answer."""
        if (chat := self.chat) and (chat.conversation.save_failure or chat.draft) and not self._asks_to_quit:
            self._asks_to_quit = True
            self._quit_if_agreed(chat)
        else:
            self.exit()

    @work
    async def _quit_if_agreed(self, chat: ChatScreen) -> None:
        if await chat.may_quit():
            self.exit()
        self._asks_to_quit = False

    def action_help_quit(self) -> None:
        self.notify(f"Press {key_for(self.screen, 'quit')} to quit.", markup=False)

    async def on_event(self, event: events.Event) -> None:
        if isinstance(event, events.Key | events.Paste | events.MouseDown):
            self._active_at = time.monotonic()
        if isinstance(event, events.Paste) and not event.is_forwarded:
            if not isinstance(self.focused, PlainTextArea):  # a one-line field would pass an escape on, and drop lines
                event.text = printable(" ".join(filter(None, event.text.splitlines())))
            if "\ufffd" in event.text:
                self.notify(_NOT_UTF8, severity="warning")
        await super().on_event(event)

    def on_key(self, event: events.Key) -> None:
        """A key that has to wait says so. Esc, Enter and letters are often pressed with nothing to do."""
        if (latin := on_latin_layout(event.key)) != event.key and event.key not in self.active_bindings:
            if latin in self.active_bindings:
                self.simulate_key(latin)
            return
        if event.is_printable or event.key in ("escape", "enter"):
            return
        meant = [one for one in commands_on(self.screen) if spelled_key(event.key) in keys_of(*one)]
        if meant and not any(one.applies for one in meant):
            name = f"{spelled_key(event.key)} ({meant[0].binding.description})"
            is_busy = isinstance(self.screen, ChatScreen) and self.screen.check_action("stop", ())
            reason = with_keys(self.screen, " Wait for the model, or press {stop} to stop it.") if is_busy else ""
            self.notify(f"{name} does nothing now.{reason}", markup=False, timeout=3)

    def notify(self, message: str, **options: Any) -> None:
        super().notify(with_app_keys(self, message), **options)

    def on_notify(self, event: Notify) -> None:
        self.notices.append(f"{time.strftime('%H:%M:%S')} {event.notification.message}")

    def _opened(self, kind: type[_Screen]) -> _Screen | None:
        return next((screen for screen in self.screen_stack if isinstance(screen, kind)), None)

    def _may_leave(self, screens: list[Screen[Any]]) -> bool:
        if is_busy := any(one.is_modal or not one.check_action("dismiss", ()) for one in screens):
            self.notify("Finish or cancel what is under way here first.")
        return not is_busy

    async def _return_to(self, screen: Screen[Any]) -> bool:
        """Leaves the screens above it, unless one is at work or waits for an answer."""
        above = self.screen_stack[self.screen_stack.index(screen) + 1 :]
        if not self._may_leave(above):
            return False
        for one in reversed(above):
            await one.dismiss()
        return True

    async def _toggle(self, kind: type[_Screen], make: Callable[[], _Screen]) -> None:
        """The key that opened a screen closes it, and never opens a second one."""
        if isinstance(self.screen, kind):
            self.screen.dismiss()
        elif opened := self._opened(kind):
            await self._return_to(opened)
        elif not isinstance(self.screen, SystemModalScreen):
            await self.push_screen(make())

    def _screen_keys(self) -> tuple[ScreenKeys, ...]:
        from redkiln.app.tui.shell.screen_keys import screen_keys

        return screen_keys(type(self))

    def _apply_keys(self) -> None:
        keymap, problems = checked_keymap(self._screen_keys(), self._preferences.keys)
        use_keymap(self, keymap)
        for name, problem in problems.items():
            notify_error(self, RedkilnError(f"The config file's keys.{name} is not used. {problem.cause}", problem.fix))

    def _unload_if_idle(self) -> None:
        minutes, chat = self._preferences.idle_unload_minutes, self.chat
        if not (minutes and chat and chat.check_action("unload", ())):
            self._active_at = time.monotonic()
        elif min(time.monotonic() - self._active_at, chat.session.idle_s) >= minutes * 60:
            self._active_at = time.monotonic()
            chat.call_later(chat.run_action, "unload")
            self.notify(f"Unloading the model after {duration(minutes * 60)} idle.")
