"""Records in each format, to a file or to the clipboard."""

import csv
import io
from collections.abc import Sequence
from itertools import chain, count
from pathlib import Path

import msgspec

from redkiln.app.common.destination import Destination
from redkiln.app.common.display import NOT_RECORDED, printable
from redkiln.app.rates.caption import accuracy_text, device_title, engine_title
from redkiln.app.rates.card import to_svg
from redkiln.app.rates.markdown import to_markdown
from redkiln.app.rates.record import FORMAT_VERSION, Record, Run
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.common.paths import rates_dir
from redkiln.engine.common.storage import require_not_newer

SUFFIXES = {"markdown": ".md", "csv": ".csv", "json": ".json", "svg": ".svg"}


def exported(records: Sequence[Record], format_name: str) -> str:
    if format_name in ("markdown", "csv"):
        return to_markdown(records) if format_name == "markdown" else to_csv(records)
    if len(records) > 1:
        raise RedkilnError(f"{format_name.upper()} holds one record.", "Export them one at a time.")
    return (
        to_svg(records[0])
        if format_name == "svg"
        else msgspec.json.format(msgspec.json.encode(records[0]).decode()) + "\n"
    )


def format_of(path: Path, otherwise: str) -> str:
    return next((name for name, suffix in SUFFIXES.items() if path.suffix.lower() == suffix), otherwise)


def to_csv(records: Sequence[Record]) -> str:
    """A line for each run, stalls too."""
    table = io.StringIO()
    writer = csv.writer(table, lineterminator="\n")
    *figures, layers = Run.__struct_fields__
    writer.writerow(["model", "quant", "device", "engine", *figures, "knobs_and_accuracy", layers])
    for record in records:
        setup = (
            record.model.name or NOT_RECORDED,
            record.model.quant or NOT_RECORDED,
            device_title(record),
            engine_title(record),
        )
        for run in record.runs:
            values = (getattr(run, name) for name in figures)
            writer.writerow(map(_as_csv_text, [*setup, *values, accuracy_text(record), run.device_layers]))
    return table.getvalue()


def _as_csv_text(value: object) -> object:
    """A spreadsheet would run a formula."""
    if isinstance(value, tuple):
        return " ".join(map(str, value))
    if not isinstance(value, str):
        return str(value).lower() if isinstance(value, bool) else value
    return ("'" if value.lstrip().startswith(("=", "+", "-", "@")) else "") + printable(value)


def destination(path: Path | None, force: bool, *inputs: Path) -> Destination | None:
    """Where `--out` leads. Asked before a long job, not after it."""
    if path is None:
        return None
    require_not_newer(path, FORMAT_VERSION)
    return Destination(path, force, inputs)


def save_all(path: Path, record: Record) -> Path:
    """Every format of the record at `path`. Return their name, less its suffix.

    A file that is there with other text may have been edited, so the new ones take another name.
    """
    folder, texts = rates_dir() / "exports", {suffix: exported([record], name) for name, suffix in SUFFIXES.items()}
    folder.mkdir(parents=True, exist_ok=True)

    def is_free(stem: str) -> bool:
        files = ((folder / (stem + suffix), text) for suffix, text in texts.items())
        return all(not file.exists() or file.read_bytes() == text.encode() for file, text in files)

    stem = next(filter(is_free, chain([path.stem], (f"{path.stem}-{number}" for number in count(2)))))
    for suffix, text in texts.items():
        if not (file := folder / (stem + suffix)).exists():
            Destination(file).write(text)
    return folder / stem


def copy_to_clipboard(text: str) -> None:
    import pyperclip

    try:
        pyperclip.copy(text)
    except pyperclip.PyperclipException as error:
        raise RedkilnError(
            "There is no clipboard to copy to.", "Install wl-clipboard or xclip, or save to a file."
        ) from error
