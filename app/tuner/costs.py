"""Sizing the timed runs for this machine, and what each step of a tune should then take."""

from collections.abc import Generator
from dataclasses import dataclass, replace

from redkiln.app.profiles.trial import Goal, TimedText
from redkiln.app.stats.speed import LIVE, START_UP, Rule
from redkiln.app.tuner.ab_trial import RunPlan
from redkiln.app.tuner.harness import Harness, Text, Workload, needs_reload
from redkiln.engine.api.events import Loaded, Progress
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.settings import Overrides

_PHASE_S = 0.25
"""About what a run spends on each of prefill and decode."""
_FILL_S = {"long": 20.0}
_USUAL_FILL_S = 2.0
_MOST_RUNS_EACH = 4
_COMPILE_S = 8.0
# What a step takes on average, at 3% noise.
_SCREEN_PAIRS = {LIVE: 7.0, START_UP: 3.0}
_CONFIRM_PAIRS = {LIVE: 20.0, START_UP: 5.0}
# A grade's probe and questions, in prompt tokens and decode steps.
_PROBE, _FIRST_QUESTIONS, _QUESTIONS = (2000, 220), (2400, 700), (2000, 250)
_FEWEST_TRIES, _MOST_TRIES = 3, 12
_DRAFTING_KEYS = frozenset({"speculation", "draft_tokens", "draft_model"})
_DRAFTING_WORK = Workload(256, 64)
"""The least that holds a whole function, and a reply that has begun to quote it."""
_TEXTS: dict[TimedText, tuple[Text, ...]] = {
    "mixed": ("prose", "code"),
    "prose": ("prose",),
    "code": ("code",),
    "chats": ("chats",),
}


def rule_for(change: Overrides) -> Rule:
    return START_UP if needs_reload(change, {}) else LIVE


@dataclass(frozen=True)
class Costs:
    loaded: Loaded
    load_s: float
    prefill_tps: float
    decode_tps: float
    work: Workload
    """Its depth is the one that winners are confirmed at."""
    timed_on: TimedText = "mixed"

    def run_plan(self, change: Overrides, at_depth: bool) -> RunPlan:
        work = replace(self.work, depth=self.work.depth if at_depth else 0)
        context, texts = self.loaded.settings.context or 0, _TEXTS[self.timed_on]
        is_about_drafts = not _DRAFTING_KEYS.isdisjoint(change)
        if drafts := is_about_drafts or self.loaded.settings.has_drafter:
            steps = max(work.steps, min(_DRAFTING_WORK.steps, (context - work.depth) // 4))
            tokens = min(max(work.prompt_tokens, _DRAFTING_WORK.prompt_tokens), context - work.depth - steps - 1)
            work = replace(work, prompt_tokens=tokens, steps=steps, looks_up=is_about_drafts)
        if chunk := change.get("prefill_chunk"):  # a shorter prompt would not tell the two sizes apart
            longer = max(chunk if isinstance(chunk, int) else 0, self.loaded.settings.prefill_chunk or 0)
            room = context - work.depth - work.steps - 1
            work = replace(work, prompt_tokens=min(max(work.prompt_tokens, longer), room))
        runs_a_load = int(self.load_s / self._run_s(work)) if needs_reload(change, {}) else 1
        each = len(texts) if drafts else 1
        runs_each = each * max(min(runs_a_load // 2, _MOST_RUNS_EACH) // each, 1)
        return RunPlan(work, texts, runs_each, min(max(runs_a_load, _FEWEST_TRIES), _MOST_TRIES), drafts)

    def screen_s(self, change: Overrides, at_depth: bool) -> float:
        compiles = self.loaded.engine == "triton" and self.loaded.settings.gpu_layers and "graph" not in change
        plan = self.run_plan(change, at_depth)
        return self._trial_s(change, plan, _SCREEN_PAIRS[rule_for(change)]) + (_COMPILE_S if compiles else 0)

    def confirm_s(self, change: Overrides) -> float:
        return self._trial_s(change, self.run_plan(change, True), _CONFIRM_PAIRS[rule_for(change)])

    def grade_s(self, with_baseline: bool) -> float:
        probe, first_questions, questions = (
            self._run_s(Workload(*work)) for work in (_PROBE, _FIRST_QUESTIONS, _QUESTIONS)
        )
        # The check against the CPU takes one of the probe's three texts.
        baseline = 2 * self.load_s + 1.3 * probe + first_questions
        return self.load_s + probe + questions + (baseline if with_baseline else 0)

    def _run_s(self, work: Workload) -> float:
        return work.prompt_tokens / self.prefill_tps + work.steps / self.decode_tps

    def _trial_s(self, change: Overrides, plan: RunPlan, pairs: float) -> float:
        run_s, fill_s = self._run_s(plan.work), plan.work.depth / self.prefill_tps
        if needs_reload(change, {}):
            switch_s = self.load_s + fill_s + run_s
        else:
            keeps_cache = self.loaded.engine == "triton" or change.keys() <= {"threads", "prefill_chunk"}
            switch_s = 0.2 + (0 if keeps_cache else fill_s)
        return 2 * run_s + fill_s + pairs * (2 * plan.runs_each * run_s + switch_s)


def calibrate(
    harness: Harness, base: Overrides, goal: Goal, depth: int | None, timed_on: TimedText = "mixed"
) -> Generator[Progress, None, Costs]:
    yield from harness.switch(base)
    loaded, work = harness.situation().loaded, Workload(32, 8)
    context = loaded.settings.context or 0
    if context < 256:
        raise RedkilnError(f"A context of {context} is too short to tune.", "Raise the setting context.")
    for _ in range(3):  # a short prompt understates a GPU's rate, so the size is approached in steps
        rates = (yield from harness.time_run(work)).rates
        prompt_tokens = 1 << round(max(_PHASE_S * rates["prefill"], 32)).bit_length()
        steps = min(max(round(_PHASE_S * rates["decode"]), 8), 128, context // 8)
        work = Workload(min(prompt_tokens, 2048, context // 4), steps)
    if depth is None:
        depth = min(int(_FILL_S.get(goal, _USUAL_FILL_S) * rates["prefill"]), context // 2) // 64 * 64
    work = replace(work, prompt_tokens=min(work.prompt_tokens, context - depth - work.steps - 1))
    if work.prompt_tokens < 32:
        fix = "Lower it, or raise the setting context."
        raise RedkilnError(f"A depth of {depth:,} leaves no room to time in a context of {context:,}.", fix)
    return Costs(loaded, harness.load_s, rates["prefill"], rates["decode"], replace(work, depth=depth), timed_on)
