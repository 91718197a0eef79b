"""One key tunes the model: a view of a tune's events."""

import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from itertools import cycle
from queue import SimpleQueue
from typing import ClassVar, get_args

from textual import work
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.screen import Screen
from textual.widgets import Static

from redkiln.app.chat.recent import recent_turns
from redkiln.app.common.display import printable
from redkiln.app.config.knobs import load_catalogue
from redkiln.app.profiles.store import Profile, describe_change, describe_tuned
from redkiln.app.profiles.trial import Goal, Outcome, Planned, TimedText, Trial
from redkiln.app.session.session import Session
from redkiln.app.tui.common.background import in_batches
from redkiln.app.tui.keys.advice import with_app_keys
from redkiln.app.tui.keys.bindings import key_for, with_keys
from redkiln.app.tui.screens.question import Question
from redkiln.app.tui.screens.rates import RatesScreen
from redkiln.app.tui.widgets.activity import Activity
from redkiln.app.tui.widgets.footer import FittedFooter
from redkiln.app.tui.widgets.trials import Columns, Trials
from redkiln.app.tuner import wording
from redkiln.app.tuner.schedule import DEFAULT_BUDGET_S, RECENT_CHATS, Request
from redkiln.app.tuner.tune import Tuning
from redkiln.engine.api.events import Event, Progress
from redkiln.engine.common.errors import RedkilnError, Stopped
from redkiln.presets.knob import Knob

_INTRODUCTION = """
Press {tune_start} to try the knobs (settings) that others recommend for this PC.

1. Each knob is timed off and on, several times.
2. One that is really faster is graded for accuracy.
3. You are offered those that pass. Nothing changes until you adopt them.

Other programs may stay open, but a tune is quicker on an idle PC."""
_BUDGETS_S = (DEFAULT_BUDGET_S, None, 3 * 60.0)


class TuneScreen(Screen[None]):
    DEFAULT_CSS = """
    TuneScreen > Static, TuneScreen > Columns, TuneScreen > Trials { padding: 0 1; }
    TuneScreen #title { color: $primary; text-style: bold; }
    TuneScreen #options { color: $text-muted; }
    TuneScreen > Columns { margin-top: 1; padding: 0 2 0 1; color: $text-muted; text-style: bold; }
    TuneScreen.-wide Columns .rate { display: block; }
    TuneScreen #summary { border-top: solid $panel-lighten-2; }
    TuneScreen #summary.bad { color: $text-error; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("a", "adopt", "Adopt", id="tune_adopt", tooltip="Keep what won, for this model on this card"),
        Binding("enter", "start", "Start", priority=True, id="tune_start", tooltip="Try the knobs on this PC"),
        Binding("u", "undo", "Undo", id="tune_undo", tooltip="Go back to the settings before the last tune"),
        Binding("r", "recheck", "Recheck", id="tune_recheck", tooltip="Try the adopted knobs again after an update"),
        Binding("x", "rates", "Rates row", id="tune_rates", tooltip="Measure a rates row with the adopted settings"),
        Binding("g", "next_goal", "Goal", show=False, id="tune_goal", tooltip="Choose which speed matters most"),
        Binding("t", "next_budget", "Time", show=False, id="tune_thorough", tooltip="Choose how long a tune may take"),
        Binding("o", "next_text", "Text", show=False, id="tune_text", tooltip="Choose what kind of text is timed"),
        Binding("e", "toggle_guided", "Guided", show=False, id="tune_guided", tooltip="Explain each knob, and ask"),
        Binding("escape", "cancel", "Cancel", id="tune_cancel", tooltip="Stop the tune; the next one resumes it"),
        Binding("escape", "leave", "Back", id="back", tooltip="Go back"),
    ]

    def __init__(self, session: Session, tuning: Tuning) -> None:
        """`session` is the chat's, which must let go of the model while another worker holds it."""
        super().__init__()
        self.HORIZONTAL_BREAKPOINTS = [(0, "-narrow"), (100, "-wide")]
        self._session, self._tuning = session, tuning
        self._goals = cycle(get_args(Goal))
        self._goal: Goal = next(self._goals)
        self._budgets = cycle(_BUDGETS_S)
        self._budget_s = next(self._budgets)
        self._timed_texts = cycle(get_args(TimedText))
        self._timed_on: TimedText = next(self._timed_texts)
        self._knobs: list[Knob] = []
        self._guided = False
        self._stop: threading.Event | None = None
        self._offer: Outcome | None = None
        self._profile: Profile | None = None
        self._texts = {name: Static(id=name, markup=False) for name in ("title", "options", "plan", "summary")}
        self._header, self._trials, self._activity = Columns(), Trials(), Activity()

    def compose(self) -> ComposeResult:
        title, options, plan, summary = self._texts.values()
        yield from (title, options, plan, self._header, self._trials, summary, self._activity)
        yield FittedFooter()

    async def on_mount(self) -> None:
        self._write("title", f"Tune {self._tuning.model.short_name}")
        self._show_options()
        self._show_profile()
        with suppress(RedkilnError, OSError):  # a start reports it
            self._knobs = load_catalogue()
        self._write("plan", with_keys(self, "{tune_start} tunes again." if self._profile else _INTRODUCTION))
        await self._show_trials((*self._profile.knobs, *self._profile.refused) if self._profile else ())

    def on_unmount(self) -> None:
        self.action_cancel()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if self._stop or action == "cancel":
            return bool(self._stop) and action == "cancel"
        is_stale = bool(self._profile and self._tuning.is_stale(self._profile)) if action == "recheck" else False
        allowed = {"adopt": self._offer, "dismiss": not self._offer, "undo": self._profile, "recheck": is_stale}
        return bool(allowed.get(action, True))

    def action_next_goal(self) -> None:
        self._goal = next(self._goals)
        self._show_options()

    def action_next_text(self) -> None:
        self._timed_on = next(self._timed_texts)
        self._show_options()

    def action_toggle_guided(self) -> None:
        self._guided = not self._guided
        self._show_options()

    def action_next_budget(self) -> None:
        self._budget_s = next(self._budgets)
        self._show_options()

    def action_start(self) -> None:
        self._begin(self._tuning.run)

    def action_recheck(self) -> None:
        self._begin(self._tuning.recheck)

    def action_cancel(self) -> None:
        if self._stop:
            self._stop.set()

    def action_leave(self) -> None:
        def leave(is_wanted: bool | None) -> None:
            if is_wanted:
                self.dismiss()

        if self._offer:
            self._pose(Question("What this tune found has not been adopted.", "Leave without it?"), leave)
        else:
            self.dismiss()

    def action_adopt(self) -> None:
        assert self._offer
        try:
            trials = self._tuning.adopt()
        except (RedkilnError, OSError) as error:
            self._write("summary", str(error), is_bad=True)
            return
        for trial in trials:
            self._trials.show(trial)
        summary, self._offer = wording.describe_outcome(self._offer), None
        self._show_profile()
        self._write("summary", f"{summary} Adopted: the chat now uses it.")

    async def action_undo(self) -> None:
        try:
            self._tuning.undo()
        except (RedkilnError, OSError) as error:
            self._write("summary", str(error), is_bad=True)
            return
        self._offer = None
        self._session.close()
        self._show_profile("Undone. ")
        await self._show_trials((*self._profile.knobs, *self._profile.refused) if self._profile else ())

    def action_rates(self) -> None:
        if self._offer:
            key = key_for(self, "tune_adopt")
            self.notify(
                f"A row is measured with the adopted settings. Press {key} first to include these.", markup=False
            )
        self.app.push_screen(RatesScreen(self._session, measure_now=not self._offer))

    def _begin(self, job: Callable[[Request, threading.Event], Iterable[Event]]) -> None:
        try:
            self._knobs = load_catalogue()
            request = Request(
                self._knobs,
                goal=self._goal,
                budget_s=self._budget_s,
                timed_on=self._timed_on,
                recent_chats=partial(recent_turns, RECENT_CHATS),
                consult=self._consult,
                accept=self._accept,
            )
            events = job(request, stop := threading.Event())
        except (RedkilnError, OSError) as error:
            self._write("summary", str(error), is_bad=True)
            return
        self._session.close()
        self._stop, self._offer = stop, None
        self._write("summary", "")
        self.refresh_bindings()
        self._follow(events)

    @work
    async def _follow(self, events: Iterable[Event]) -> None:
        try:
            async for batch in in_batches(events):
                for event in batch:
                    await self._show(event)
        except Stopped:
            self._write("summary", "Cancelled before the first trial.")
        except RedkilnError as error:
            self._write("summary", str(error), is_bad=True)
        self._stop = None
        self._activity.show(None)
        self.refresh_bindings()

    async def _show(self, event: Event) -> None:
        if isinstance(event, Progress):
            self._activity.show(Progress("Stopping") if self._stop and self._stop.is_set() else event)
        elif isinstance(event, Planned):
            self._write("plan", wording.describe_plan(event))
            await self._show_trials(event.trials)
        elif isinstance(event, Trial):
            self._trials.show(event)
        elif isinstance(event, Outcome):
            self._offer = event if self._tuning.has_offer else None
            replaced = self._tuning.config_to_replace(event.result.change if event.result else {})
            warning = f" Adopting replaces your config file's {describe_change(replaced)}." if replaced else ""
            invitation = with_keys(self, " Press {tune_adopt} to adopt it.") if self._offer else ""
            self._write("summary", wording.describe_outcome(event) + invitation + warning)
            await self._show_trials(event.trials)

    def _consult(self, knob: Knob, trials: list[Trial]) -> bool:
        return not self._guided or self._ask(wording.describe_knob(knob, trials), "Try it?")

    def _accept(self, trial: Trial) -> bool:
        return self._guided and self._ask(
            f"{trial.title} is faster, but harms accuracy. {trial.reason}", "Keep it anyway?"
        )

    def _ask(self, text: str, question: str) -> bool:
        """On the tune's thread."""
        answers: SimpleQueue[bool | None] = SimpleQueue()
        self.app.call_from_thread(self._pose, Question(text, question), answers.put)
        return bool(answers.get())

    def _pose(self, question: Question, on_answer: Callable[[bool | None], None]) -> None:
        self.app.push_screen(question, on_answer)

    async def _show_trials(self, trials: tuple[Trial, ...]) -> None:
        self._header.display = bool(trials)
        await self._trials.reset(trials, self._knobs)

    def _show_options(self) -> None:
        budget = f"{self._budget_s / 60:.0f} min" if self._budget_s else "every knob"
        options = {
            "tune_goal": f"goal: {self._goal}",
            "tune_thorough": f"time: {budget}",
            "tune_text": f"text: {self._timed_on}",
            "tune_guided": f"ask first: {'on' if self._guided else 'off'}",
        }
        self._write("options", "   ".join(f"[{key_for(self, name)}] {text}" for name, text in options.items()))

    def _show_profile(self, news: str = "") -> None:
        try:
            self._profile = next(reversed(self._tuning.profiles.history()), None)
        except (OSError, RedkilnError) as error:
            self._write("summary", str(error), is_bad=True)
            return
        if profile := self._profile:
            stale = f" It is stale after an update: {key_for(self, 'tune_recheck')} rechecks it."
            stale *= self._tuning.is_stale(profile)
            settings = describe_tuned(profile.settings, profile.knobs) or "the defaults"
            news += f"Tuned on {profile.created}: {settings}.{stale}"
        self._write("summary", news)
        self.refresh_bindings()

    def _write(self, name: str, text: str, is_bad: bool = False) -> None:
        self._texts[name].update(printable(with_app_keys(self, text)))
        self._texts[name].set_class(is_bad, "bad").display = bool(text)
