"""Every setting, with what it does. A change is written to the config file at once."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import ClassVar

import click
from textual.app import ComposeResult, SuspendNotSupported
from textual.binding import Binding, BindingType
from textual.content import Content
from textual.screen import Screen
from textual.widgets import Input, OptionList, Static
from textual.widgets.option_list import Option

from redkiln.app.common.display import printable
from redkiln.app.config.edit import save_setting
from redkiln.app.config.file import Config, read_config
from redkiln.app.config.setting_rows import Row, as_text, from_text, setting_rows, stored_value
from redkiln.app.library.local.store import spellings
from redkiln.app.session.session import Session
from redkiln.app.tui.common.errors import notify_error
from redkiln.app.tui.common.themes import show_theme
from redkiln.app.tui.keys.bindings import key_for
from redkiln.app.tui.keys.keymap import ScreenKeys, bindings_by_id, checked_keymap
from redkiln.app.tui.screens.settings.editor import SettingEditor
from redkiln.app.tui.widgets.filter_input import FilterInput
from redkiln.app.tui.widgets.footer import FittedFooter
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.common.paths import config_file
from redkiln.engine.common.units import size
from redkiln.engine.settings import Overrides, Sampling, spelled, value_of

_KEY_WIDTH, _VALUE_WIDTH = 24, 22
_WIDE = 120


class SettingsScreen(Screen[None]):
    DEFAULT_CSS = """
    SettingsScreen > Static { padding: 0 1; }
    SettingsScreen > OptionList {
        height: 1fr; max-height: 100%; border: none; background: $background;
        text-wrap: nowrap; text-overflow: ellipsis;
    }
    SettingsScreen > OptionList > .option-list--option-highlighted {
        color: $block-cursor-foreground; background: $block-cursor-background;
    }
    SettingsScreen > OptionList > .option-list--option-disabled { color: $primary; text-style: bold; }
    SettingsScreen #about { min-height: 5; border-top: solid $panel-lighten-2; }
    """
    AUTO_FOCUS = "Input"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "edit", "Change", id="settings_edit", tooltip="Give this setting a value"),
        Binding("ctrl+r", "reset", "Reset", id="settings_reset", tooltip="Take this setting out of the config file"),
        Binding("escape", "back", "Back", id="back", tooltip="Go back"),
        Binding("tab", "scope", "Scope", id="settings_scope", tooltip="Set values for all models, or only this one"),
        Binding("ctrl+o", "open_file", "Open file", id="settings_file", tooltip="Open the config file in your editor"),
        Binding("up", "move('cursor_up')", show=False, id="previous_setting", tooltip="Go to the setting above"),
        Binding("down", "move('cursor_down')", show=False, id="next_setting", tooltip="Go to the setting below"),
        Binding("pageup", "move('page_up')", "Scroll up", show=False, id="page_up", tooltip="Scroll up"),
        Binding("pagedown", "move('page_down')", "Scroll down", show=False, id="page_down", tooltip="Scroll down"),
    ]

    def __init__(
        self,
        screens: Sequence[ScreenKeys],
        session: Session | None,
        command_line: Overrides,
        apply_preferences: Callable[[], None],
    ) -> None:
        super().__init__()
        self._screens, self._session, self._command_line = screens, session, command_line
        self._apply_preferences = apply_preferences
        self._model = session.model if session else None
        self._scope: list[str] = []
        """The model's names, or none for all models."""
        self._config: Config | None = None
        self._saved: Row | None = None
        self._searched = ""
        self._is_wide = self.app.size.width >= _WIDE
        bindings = bindings_by_id(screens).items()
        keys = {name: (one.key, f"{(one.tooltip or one.description).rstrip('.')}.") for name, one in bindings}
        themes = sorted(self.app.available_themes, key=lambda name: (not name.startswith("redkiln"), name))
        self._rows = {row.key: row for row in setting_rows(themes, keys)}
        self._title, self._list, self._about = Static(), OptionList(), Static(id="about")
        self._search = FilterInput(placeholder="Type to search", compact=True, select_on_focus=False)
        self._list.can_focus = False

    def compose(self) -> ComposeResult:
        yield from (self._title, self._search, self._list, self._about, FittedFooter())

    def on_mount(self) -> None:
        self._reload(None)

    def edit(self, key: str) -> None:
        self._scope = []
        self._end_search(key)
        self.action_edit()

    @property
    def _key(self) -> str | None:
        return option.id if (option := self._list.highlighted_option) else None

    @property
    def _row(self) -> Row | None:
        return self._rows.get(self._key or "")

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        row = self._row
        allowed = {"edit": row, "reset": row and self._stored(row) is not None, "scope": self._model and self._config}
        return bool(allowed.get(action, True))

    def on_option_list_option_highlighted(self) -> None:
        self._explain()

    def on_option_list_option_selected(self) -> None:
        self.action_edit()

    def on_resize(self) -> None:
        if self._is_wide != (self.size.width >= _WIDE):
            self._is_wide = not self._is_wide
            self._reload(self._key)

    def on_input_changed(self) -> None:
        if self._config and self._searched != self._search.value:
            self._fill(None)

    async def action_move(self, step: str) -> None:
        await self._list.run_action(step)

    def action_back(self) -> None:
        if self._search.value:
            self._end_search(self._key)
        else:
            self.dismiss()

    def action_scope(self) -> None:
        assert self._model
        self._scope, self._saved = [] if self._scope else spellings(self._model.name), None
        self._reload(self._key)

    def action_edit(self) -> None:
        self.on_input_changed()  # a quick Enter must not take what an earlier search found
        if (row := self._row) and self.is_active:
            preview = partial(show_theme, self.app) if row.key == "theme" else None
            editor = SettingEditor(row, as_text(row, self._stored(row)), partial(self._save, row), preview)
            self.app.push_screen(editor, lambda saved: self._changed(row, bool(saved)))

    def action_reset(self) -> None:
        row = self._row
        assert row
        try:
            self._save(row, "")
        except RedkilnError as error:
            notify_error(self, error)
        else:
            self._changed(row, True)

    def action_open_file(self) -> None:
        try:
            config_file().parent.mkdir(parents=True, exist_ok=True)
            with self.app.suspend():
                failure = _run_editor()
        except (OSError, SuspendNotSupported) as error:
            failure = str(error)
        if failure:
            notify_error(self, RedkilnError(f"{failure}.", f"Set EDITOR, or open {config_file()} yourself."))
        self._apply_preferences()
        self._reload(self._key)

    def _end_search(self, chosen: str | None) -> None:
        with self._search.prevent(Input.Changed):
            self._search.value = ""
        self._reload(chosen)

    def _save(self, row: Row, text: str) -> None:
        value = from_text(row, text)
        if row.key.startswith("keys.") and isinstance(value, str) and self._config:
            name = row.key.removeprefix("keys.")
            wanted = self._config.preferences.keys | {name: value}
            before = checked_keymap(self._screens, self._config.preferences.keys)[1]
            for other, problem in checked_keymap(self._screens, wanted)[1].items():
                if other == name or other not in before:
                    raise problem
        save_setting(row.key, value, self._scope)

    def _changed(self, row: Row, is_saved: bool) -> None:
        if is_saved or row.key == "theme":  # a cancelled preview is taken back
            self._apply_preferences()
        self._saved = row if is_saved else None
        self._reload(row.key)

    def _stored(self, row: Row) -> object:
        return stored_value(self._config, row.key, self._scope) if self._config else None

    def _reload(self, key: str | None) -> None:
        scope = f"only for {self._model.short_name}" if self._scope and self._model else "for all models"
        self._title.update(Content.assemble(("Settings ", "bold $primary"), printable(scope)))
        try:
            self._config = read_config()
        except (RedkilnError, OSError) as error:
            self._config = None
            self._list.clear_options()
            text = f"{error}\nPress {key_for(self, 'settings_file')} to mend the file in your editor."
            self._about.update(Content.styled(printable(text), "$text-error"))
            self.refresh_bindings()
        else:
            self._fill(key)

    def _fill(self, chosen: str | None) -> None:
        self._searched = self._search.value
        words = self._searched.casefold().split()
        rows = [
            row
            for row in self._rows.values()
            if not (self._scope and row.is_preference)
            and all(word in f"{row.key} {row.section} {row.explanation}".casefold() for word in words)
        ]
        options = []
        for section, members in groupby(rows, lambda row: row.section):
            options += [Option(section, disabled=True), *(Option(self._line(row), row.key) for row in members)]
        self._list.set_options(options)
        if rows:
            named = [row.key for row in rows if row.key == chosen or (words and words[0] in row.key.casefold())]
            self._list.highlighted = self._list.get_option_index(
                chosen if chosen in named else [*named, rows[0].key][0]
            )
        self._explain()

    def _line(self, row: Row) -> Content:
        assert self._config
        stored = self._stored(row)
        inherited = stored_value(self._config, row.key) if self._scope else None
        value = as_text(row, inherited if stored is None else stored).replace("\n", ", ") or row.default
        name = row.key.partition(".")[2] or row.key
        return Content.assemble(
            f"{' ' if stored is None else '•'} {name:<{_KEY_WIDTH + 12 * row.key.startswith('env.')}} ",
            (printable(value).ljust(_VALUE_WIDTH), "dim" if stored is None else "bold"),
            (f"  {row.explanation.partition('. ')[0].rstrip('.')}" if self._is_wide else "", "dim"),
        )

    def _explain(self) -> None:
        if not self._config:
            return
        row = self._row
        if row is not self._saved:
            self._saved = None
        if row:
            reloads = not row.is_preference and row.key not in Sampling.__struct_fields__
            news = "Saved. The next message loads the model with it. " if reloads else "Saved. "
            remarks = printable(" ".join(self._remarks(row))), "$foreground-muted"
            text = Content.assemble(f"{row.explanation}\n", (news if self._saved else "", "$text-success"), remarks)
        self._about.update(text if row else "No setting has those words.")
        self.refresh_bindings()

    def _remarks(self, row: Row) -> list[str]:
        """Why the value in this row may not be the one in force."""
        assert self._config
        remarks = [f"Default: {row.default}."] if self._stored(row) is not None else []
        if row.key == "theme" and self.app.no_color:
            remarks.append("NO_COLOR is set, so no theme is shown.")
        if row.is_preference:
            return remarks
        own = self._model and not self._scope and stored_value(self._config, row.key, spellings(self._model.name))
        if row.key in self._command_line:
            remarks.append(f"Until you quit, --set {row.key}={as_text(row, self._command_line[row.key])} wins.")
        elif self._model and not self._scope and own is not None:
            remarks.append(f"This model has its own, {as_text(row, own)}: {key_for(self, 'settings_scope')} shows it.")
        return [*remarks, self._in_force(row)]

    def _in_force(self, row: Row) -> str:
        session = self._session
        if row.key in Sampling.__struct_fields__:
            advised = session.recommended_sampling.get(row.key) if session else None
            advice = "" if advised is None else f"Unless you set it, this model uses its own {advised}. "
            return f"{advice}A chat's own value wins."
        value = value_of(session.loaded.settings, row.key) if session and session.loaded else None
        return "" if value is None else f"Loaded now: {size(value) if row.kind == 'size' else spelled(value)}."


def _run_editor() -> str | None:
    """Returns the failure: one raised inside `suspend` would leave the app suspended."""
    try:
        click.edit(filename=str(config_file()))
    except click.ClickException as error:
        return error.message
    return None
