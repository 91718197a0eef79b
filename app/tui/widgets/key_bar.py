"""The bottom line: the keys that apply now. Help and the palette always have room, and list the rest."""

from textual.content import Content
from textual.widget import Widget

from redkiln.app.tui.keys import Command, commands_now, keys_of

_ALWAYS = ("palette", "help")
_GAP = Content("  ")


class KeyBar(Widget):
    ALLOW_SELECT = False
    DEFAULT_CSS = """
    KeyBar {
        dock: bottom; height: 1; padding: 0 1; color: $footer-description-foreground; background: $footer-background;
        text-wrap: nowrap;
    }
    """

    def __init__(self) -> None:
        super().__init__()
        self.auto_links = False

    def on_mount(self) -> None:
        self.screen.bindings_updated_signal.subscribe(self, lambda _: self.refresh())

    def render(self) -> Content:
        commands = {command.binding.id: command for command in commands_now(self.screen) if command.binding.show}
        right = _GAP.join(self._label(commands.pop(name)) for name in _ALWAYS if name in commands)
        room = self.size.width - right.cell_length
        left = Content()
        for label in map(self._label, commands.values()):
            if left.cell_length + label.cell_length + _GAP.cell_length > room:
                break
            left += label + _GAP
        return Content.assemble(left, " " * (room - left.cell_length), right)

    def _label(self, command: Command) -> Content:
        key = keys_of(self, command.binding)[0].replace("Ctrl+", "^")
        label = Content.assemble((key, "bold $footer-key-foreground"), " ", command.binding.description)
        return label.stylize(f"@click=run({command.binding.id!r})")

    async def action_run(self, binding_id: str) -> None:
        for node, binding in commands_now(self.screen):
            if binding.id == binding_id:
                await self.app.run_action(binding.action, node)
                return
