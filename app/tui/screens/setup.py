"""The plan for this card's runtimes, and installing them."""

from typing import ClassVar

from msgspec.structs import replace
from textual import work
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.screen import Screen
from textual.widgets import OptionList, Static
from textual.widgets.option_list import Option

from redkiln.app.common.display import printable
from redkiln.app.config.file import layered_overrides
from redkiln.app.setup.install import Installer, RuntimeOutcome
from redkiln.app.setup.plan import PlannedRuntime, plan_setup, without_unworkable
from redkiln.app.tui.common.background import in_batches
from redkiln.app.tui.keys.advice import with_app_keys
from redkiln.app.tui.widgets.activity import Activity
from redkiln.app.tui.widgets.footer import FittedFooter
from redkiln.engine.api.events import Progress
from redkiln.engine.common.errors import RedkilnError, Stopped
from redkiln.engine.common.units import size
from redkiln.engine.hardware.gpu import Gpu
from redkiln.engine.hardware.placement import place
from redkiln.engine.runtimes.routes import lacks_gpu_runtime
from redkiln.engine.settings import Overrides, parse_settings


class SetupScreen(Screen[None]):
    DEFAULT_CSS = """
    SetupScreen VerticalScroll { height: auto; max-height: 70%; padding: 1 2 0 2; scrollbar-size-vertical: 1; }
    SetupScreen .heading { color: $primary; text-style: bold; margin-bottom: 1; }
    SetupScreen .intro { margin-bottom: 1; }
    SetupScreen .muted { color: $text-muted; }
    SetupScreen .good { color: $text-success; margin-top: 1; }
    SetupScreen .bad { color: $text-error; margin-top: 1; }
    SetupScreen OptionList, SetupScreen OptionList:focus {
        height: auto; margin: 0 1; border: round $primary; background: $background; background-tint: transparent;
    }
    """
    AUTO_FOCUS = "OptionList"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "leave", "Stop or go on", id="back", tooltip="Stop an installation, or go on without one")
    ]

    def __init__(self, overrides: Overrides) -> None:
        super().__init__()
        self._overrides = overrides
        self._page, self._choices, self._activity = VerticalScroll(), OptionList(), Activity()
        self._pending: list[PlannedRuntime] = []
        self._buildable: set[str] = set()
        self._installer: Installer | None = None
        self._gpu: Gpu | None = None

    def compose(self) -> ComposeResult:
        yield from (self._page, self._activity, self._choices, FittedFooter())

    def on_mount(self) -> None:
        try:
            self._overrides = layered_overrides([], self._overrides)
            self._gpu = place(parse_settings(self._overrides)).gpu
            plan = without_unworkable(plan_setup(self._gpu))
        except RedkilnError as error:
            self._write(str(error), "bad")
        else:
            self._pending = plan.pending
            self._write(f"GPU runtimes for {plan.card}", "heading")
            if self._gpu and lacks_gpu_runtime(self._gpu):
                memory = self._gpu.seen_by("vulkan").memory_budget_bytes
                facts = ", ".join(filter(None, [self._gpu.gfx, size(memory) if memory else "memory size unknown"]))
                self._write(f"Found this card ({facts}). It needs a runtime to run models.", "intro")
            for runtime in plan.runtimes:
                self._write(f"{runtime.title}: {runtime.summary()}")
                self._write(f"  needs {runtime.needs}" if runtime.needs and not runtime.installed else "", "muted")
            for line in plan.describe_left_out():
                self._write(line, "muted")
        self._offer()

    def on_unmount(self) -> None:
        if self._installer:
            self._installer.cancel()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "dismiss" or not self._installer

    def action_leave(self) -> None:
        if self._installer:
            self._installer.cancel()
        else:
            self.dismiss()

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        if event.option_id == "leave":
            self.dismiss()
        elif event.option_id in self._buildable:
            self._install([replace(one, from_source=True) for one in self._pending if one.id == event.option_id])
        else:
            self._install(self._pending[: 1 if event.option_id == "first" else None])

    def _write(self, text: str, kind: str = "") -> None:
        if text:
            self._page.mount(Static(printable(with_app_keys(self, text)), markup=False, classes=kind))

    def _offer(self) -> None:
        first = [Option(f"Install {runtime.title}", "first") for runtime in self._pending[:1]]
        rest = [Option("Install all of them; redkiln then times them and uses the fastest", "all")]
        leave = Option("Go on with the CPU for now" if lacks_gpu_runtime(self._gpu) else "Go on", "leave")
        builds = [
            Option(f"Build {one.title} on this PC, which takes many minutes", one.id)
            for one in self._pending
            if one.id in self._buildable
        ]
        self._choices.set_options([*builds, *first, *(rest if len(self._pending) > 1 else []), leave])
        self._choices.highlighted, self._choices.display = 0, True
        self._choices.focus()

    @work
    async def _install(self, runtimes: list[PlannedRuntime]) -> None:
        self._installer, self._choices.display = Installer(self._gpu, self._overrides), False
        try:
            async for batch in in_batches(self._installer.install(runtimes)):
                self._activity.show(batch[-1] if isinstance(batch[-1], Progress) else None)
                for outcome in (event for event in batch if isinstance(event, RuntimeOutcome)):
                    self._write(outcome.describe(), "good" if outcome.device else "bad")
                    self._pending = [one for one in self._pending if one.id != outcome.id or not outcome.device]
                    self._buildable |= {outcome.id} if outcome.can_build else set()
                    self._page.scroll_end(animate=False)
        except (Stopped, RedkilnError) as error:
            self._write(str(error) or "Stopped. What worked before still does.", "bad")
        self._installer = None
        self._activity.show(None)
        self._offer()
