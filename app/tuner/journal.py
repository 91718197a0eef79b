"""A tune's state on disk. It is written before each step, so a tune goes on after a kill, a hang or a reboot."""

from pathlib import Path

import msgspec
from msgspec.structs import replace

from redkiln.app.profiles.trial import UNDECIDED, Result, Trial
from redkiln.engine.common.storage import locked, read_record, write_record
from redkiln.engine.settings import Settings

_FORMAT_VERSION = 1
_MOST_OTHERS = 4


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
    others: list["Journal"] = []
    """Unfinished tunes that asked something else."""

    @property
    def is_finished(self) -> bool:
        return not self.results and all(trial.verdict not in UNDECIDED for trial in self.trials.values())

    def save(self, path: Path | None) -> None:
        if path:
            with locked(path):
                write_record(path, self)

    def save_over(self, earlier: "Journal", path: Path) -> None:
        """Once its tune has ended. Another may have run since, and then the file is that one's."""
        with locked(path):
            if _read(path) == msgspec.json.decode(msgspec.json.encode(earlier), type=Journal):
                write_record(path, self)


def open_journal(path: Path, software: str, question: str, start_over: bool) -> Journal:
    latest = _read(path)
    if latest.software != software:
        return Journal(software=software, question=question)
    if label := latest.running:
        latest.running, latest.fatal = None, [*latest.fatal, label]
        if label in latest.trials:
            latest.results = [result for result in latest.results if label not in result.winners]
            latest.trials[label] = as_fatal(latest.trials[label])
    unfinished = {one.question: one for one in (*latest.others, replace(latest, others=[])) if not one.is_finished}
    earlier = unfinished.pop(question, None)
    journal = earlier if earlier and not start_over else Journal(software=software, question=question)
    return replace(journal, fatal=latest.fatal, others=list(unfinished.values())[-_MOST_OTHERS:])


def forget_trials(path: Path) -> None:
    """All but the memory of those that ended a tune."""
    if path.exists():
        with locked(path):
            latest = _read(path)
            write_record(path, Journal(software=latest.software, running=latest.running, fatal=latest.fatal))


def require_readable(path: Path) -> None:
    _read(path)


def _read(path: Path) -> Journal:
    fix = "Delete it. Only an unfinished tune is lost, and no profile."
    return read_record(path, Journal, _FORMAT_VERSION, fix) if path.exists() else Journal()


def as_fatal(trial: Trial) -> Trial:
    again = f"`redkiln tune MODEL --knob {trial.knob} --start-over`"
    reason = f"A tune ended unexpectedly while this ran. To try it again, run {again} in a terminal."
    return replace(trial, verdict="skipped", reason=reason)
