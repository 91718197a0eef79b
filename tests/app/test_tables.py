import io

from rich.cells import cell_len

from redkiln.app.cli.output import showing_progress
from redkiln.app.common.display import aligned
from redkiln.engine.api.events import Progress


def test_columns_line_up_beside_wide_and_combining_characters():
    lines = aligned([("NAME", "SIZE"), ("通义千问", "SIZE"), ("cafe\u0301", "SIZE"), ("🔥", "SIZE")])
    assert [cell_len(line.partition("SIZE")[0]) for line in lines] == [10] * 4


def test_a_tables_text_is_neither_markup_nor_wrapped():
    long = "word " * 400 + "end"
    assert aligned([("[red]a[/] :fire:", "\x1b[2J\nb"), ("", long)]) == ["[red]a[/] :fire:  ␛[2J b", " " * 18 + long]


def test_progress_is_plain_text_and_is_erased(monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr("sys.stderr", terminal)
    monkeypatch.setenv("TERM", "xterm")
    assert list(showing_progress([Progress("[/red]\x1b[2J", 1, 4), "result"])) == ["result"]
    assert "[/red]␛[2J: " in terminal.getvalue() and terminal.getvalue().endswith("\x1b[2K")
