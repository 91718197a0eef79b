"""What a chat chooses for itself: its system prompt, its sampling, a persona and its title."""

import re

from msgspec.structs import replace

from redkiln.app.chat.personas import Personas, describe_settings
from redkiln.app.chat.records import ChatOptions
from redkiln.app.common.display import printable
from redkiln.app.session.sampling import SAMPLING_KEYS, checked_sampling, starting_values
from redkiln.app.tui.common.errors import notify_error
from redkiln.app.tui.keys.bindings import with_keys
from redkiln.app.tui.screens.chat.attaching import AttachingView
from redkiln.engine.common.errors import RedkilnError, quoted


class ChoicesView(AttachingView):
    """An action that is given words comes from a slash command, which reports its failure."""

    async def action_options(self, system: str = "") -> None:
        from redkiln.app.tui.screens.chat.options import ChatOptionsDialog

        if system:
            await self._set_options(replace(self.conversation.options, system=system))
            self.notify("The system prompt is set.")
            return
        try:
            starting = starting_values(self.conversation.session)
        except (RedkilnError, OSError) as error:
            notify_error(self, error)
        else:
            self.app.push_screen(ChatOptionsDialog(self.conversation.options, starting), self._set_options)

    async def action_set(self, words: str = "") -> None:
        from redkiln.app.tui.screens.chat.options import typed_value

        if not words:
            await self.action_options()
            return
        key, value, *_ = *re.split(r"\s*=\s*|\s+", words, maxsplit=1), ""
        if key not in SAMPLING_KEYS:
            fix = f"It takes {', '.join(SAMPLING_KEYS)}. " + with_keys(self, "{settings} has the other settings.")
            raise RedkilnError(f"/set cannot change {quoted(key)}.", fix)
        options, given = self.conversation.options, checked_sampling({key: typed_value(key, value)})
        others = {one: value for one, value in options.sampling.items() if one != key}
        await self._set_options(options := replace(options, sampling=others | given))
        self.notify(printable(f"This chat has {describe_settings(options) or 'the usual sampling'}."), markup=False)

    async def action_reasoning(self) -> None:
        options = self.conversation.options
        await self._set_options(replace(options, reasoning=options.reasoning is False))

    async def action_personas(self, name: str = "") -> None:
        from redkiln.app.tui.screens.chat.lists import PersonaDialog

        if name:
            name, options = self._personas.find(name)
            await self._set_options(options)
            self.notify(f"This chat uses the persona {name}.", markup=False)
        else:
            self.app.push_screen(PersonaDialog(self._personas, self.conversation.options), self._use_persona)

    def action_save_persona(self, name: str = "") -> None:
        from redkiln.app.tui.screens.chat.dialogs import ask_for_persona_name

        self.app.push_screen(ask_for_persona_name(self._personas, self.conversation.options, name))

    def action_rename(self, title: str = "") -> None:
        from redkiln.app.tui.screens.chat.dialogs import LineDialog

        if title:
            self._rename(title)
        else:
            self.app.push_screen(LineDialog("Rename this chat.", "rename", self._rename, self.conversation.chat.title))

    @property
    def _personas(self) -> Personas:
        return Personas(self.store.database)

    def _rename(self, title: str) -> None:
        if (chat := self.conversation.chat).id:
            self.store.rename(chat.id, title)
        chat.name = " ".join(title.split())
        self._redraw()

    async def _use_persona(self, name: str | None) -> None:
        try:
            if name:
                await self.action_personas(name)
        except RedkilnError as error:
            notify_error(self, error)

    async def _set_options(self, options: ChatOptions | None) -> None:
        if options is not None:
            self.conversation.set_options(options)
            await self._save()
