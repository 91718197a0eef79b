"""A tune's state on disk. It is written before each step, so a tune goes on after a kill, a hang or a reboot."""

from pathlib import Path

import msgspec
from msgspec.structs import replace

from redkiln.app.tuner.trial import UNDECIDED, Result, Trial
from redkiln.engine.settings import Settings
from redkiln.engine.storage import read_record, write_record

_FORMAT_VERSION = 1


class Journal(msgspec.Struct, kw_only=True):
    format_version: int = _FORMAT_VERSION
    software: str = ""
    question: str = ""
    """A digest of what was asked: the settings, the goal and the knobs."""
    trials: dict[str, Trial] = {}
    results: list[Result] = []
    """One for each winner that is not yet adopted: that trial alone, on top of those before it."""
    combined: Result | None = None
    effective: dict[str, Settings] = {}
    """What took effect with each timed trial on."""
    running: str | None = None
    fatal: list[str] = []
    """The trials that were running when a tune ended unexpectedly."""

    @property
    def is_finished(self) -> bool:
        return not self.results and all(trial.verdict not in UNDECIDED for trial in self.trials.values())

    def save(self, path: Path | None) -> None:
        if path:
            write_record(path, self)


def open_journal(path: Path, software: str, question: str, start_over: bool) -> Journal:
    earlier = read_record(path, Journal, _FORMAT_VERSION) if path.exists() else Journal()
    if earlier.software != software:
        return Journal(software=software, question=question)
    is_resumed = earlier.question == question and not earlier.is_finished and not start_over
    journal = earlier if is_resumed else Journal(software=software, question=question, fatal=earlier.fatal)
    if label := earlier.running:
        journal.running, journal.fatal = None, [*journal.fatal, label]
        if label in journal.trials:
            journal.results = [result for result in journal.results if label not in result.winners]
            journal.trials[label] = as_fatal(journal.trials[label])
    return journal


def as_fatal(trial: Trial) -> Trial:
    reason = f"A tune ended unexpectedly while this ran. To try it again: --knob {trial.knob} --start-over."
    return replace(trial, verdict="skipped", reason=reason)
