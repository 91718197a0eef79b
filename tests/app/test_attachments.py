"""What people attach is read as they see it, or is refused with its own cause."""

import os
import shutil
import subprocess
import threading
from pathlib import Path

import pytest

from redkiln.app.chat.attachments import Attachment, labels, user_turn
from redkiln.app.chat.reading import folders
from redkiln.app.chat.reading.collecting import Collection
from redkiln.app.chat.reading.targets import Target, completions, dropped_mentions, mentions, target_of, targets_in_line
from redkiln.app.chat.reading.text import NeedsEncoding
from redkiln.engine.common.errors import RedkilnError, Stopped
from support.documents import docx, pdf, run
from support.vision import png


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    (folder := tmp_path / "work").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)


def attach(*names):
    collection = Collection()
    for name in names:
        collection.add(target_of(name))
    return collection


def text_of(name, content, ending=""):
    write({name: content})
    [file] = attach(name + ending).attachments
    return file.text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_is_fenced_as_it_was_saved(encoding):
    write({"my notes.txt": "é\r\n```\r\n".encode(encoding)})
    files = attach("my notes.txt", "./my notes.txt").attachments
    assert files == [Attachment("my notes.txt", "é\n```\n")]
    assert user_turn("Why?", files).content == "File my notes.txt:\n````\né\n```\n````\n\nWhy?"


def test_a_code_page_is_never_guessed(home):
    write({"ru.txt": "Печь горячая".encode("cp1251"), "utf.txt": "Печь"})
    with pytest.raises(NeedsEncoding) as need:
        attach("ru.txt")
    assert {one.encoding: one.sample for one in need.value.choices()}["cp1251"] == "Печь горячая"
    assert attach("ru.txt:cp1251").attachments == [Attachment("ru.txt", "Печь горячая", "read as cp1251")]
    write({home / "config.toml": 'text_encoding = "cp1251"'})
    assert [file.text for file in attach("ru.txt", "utf.txt").attachments] == ["Печь горячая", "Печь"]


def test_a_pdf_keeps_its_page_numbers_and_names_the_pages_that_are_scans():
    write({"Report.PDF": pdf("Cône 6\nis 1,220 °C", None, "", "The end")})
    collection = attach("Report.PDF")
    text = "[Page 1]\nCône 6\nis 1,220 °C\n\n[Page 4]\nThe end"
    assert collection.attachments == [Attachment("Report.PDF", text, "4 pages")]
    [warning] = collection.warnings
    assert warning.endswith("as in a scan: 2.")


def test_a_word_document_keeps_its_structure_with_its_changes_accepted():
    heading = f'<w:p><w:pPr><w:pStyle w:val="Heading1"/></w:pPr>{run("Firing")}</w:p>'
    changed = f"<w:p>{run('Use cone ')}<w:del><w:r><w:delText>5</w:delText></w:r></w:del><w:ins>{run(6)}</w:ins></w:p>"
    cells = "".join(f"<w:tc><w:p>{run(text)}</w:p></w:tc>" for text in ("a_b", "1220"))
    lines = text_of("a.docx", docx(f"{heading}{changed}<w:tbl><w:tr>{cells}</w:tr></w:tbl>")).splitlines()
    assert {"# Firing", "Use cone 6", "| a_b | 1220 |"} <= set(lines)


def test_a_web_page_is_its_words_in_the_encoding_that_it_declares():
    page = "<meta charset=windows-1251><style>p{}</style><script>x()</script><h1>Печь</h1><p>10<sup>6</sup><p>A &amp; B"
    assert text_of("a.html", page.encode("cp1251")).split("\n\n") == ["# Печь", "10^6", "A & B"]
    assert text_of("a.html", page, ":source") == page


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("scan.pdf", pdf(None, None), "It may be a scan"),
        ("locked.pdf", pdf("secret", is_locked=True), "locked with a password"),
        ("locked.docx", b"\xd0\xcf\x11\xe0" + bytes(99), "locked with a password"),
        ("cut.pdf", pdf("text")[:60], "is damaged, or is not a PDF"),
        ("cut.docx", docx("")[:60], "is damaged, or is not a Word document"),
        ("cut.png", png("red").data[:200], "is damaged"),
        ("program", b"\x7fELF\0\0\xff\xfe", "is a binary file"),
        ("sheet.xlsx", b"PK\3\4\0\0", "Save it as CSV"),
        ("app.html", "<script>draw()</script>", "no text without its scripts"),
        ("blank.txt", " \n", "is empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_refusal_names_its_cause(name, content, words):
    write({name: content})
    with pytest.raises(RedkilnError, match=words) as refusal:
        attach(name)
    assert name in refusal.value.cause


@pytest.mark.skipif(not shutil.which("git"), reason="holds the rules against Git")
def test_a_folder_has_the_files_that_git_would_take():
    names = ["a.py", "x.log", "keep.log", "out/b.py", "src/out", "src/c.tmp", "src/deep/d.py", "top.md", "src/top.md"]
    write({f"repo/{name}": "text" for name in [*names, "src/deep/e.gen", "src/mine.txt"]})
    subprocess.run(["git", "init", "-q", "repo"], check=True)
    rules = {".gitignore": "*.log\r\n!keep.log\r\nout/\r\n/top.md\r\n**/*.gen", "src/.gitignore": "*.tmp"}
    write({f"repo/{name}": text for name, text in (rules | {".git/info/exclude": "mine.*"}).items()})
    for folder in ("repo", "repo/src"):
        command = ["git", "-C", folder, "ls-files", "--others", "--exclude-standard"]
        taken = subprocess.check_output(command, text=True).split()
        expected = {f"{Path(folder).name}/{name}" for name in taken if ".gitignore" not in name}
        assert {file.name for file in attach(folder).attachments} == expected and len(expected) >= 3


def test_a_folder_leaves_out_what_may_be_secret_or_is_no_text_and_says_so():
    key = "-----BEGIN OPENSSH PRIVATE KEY-----\nabc"
    left_out = {".env": "A=1", "secrets.yaml": "a: 1", "deploy": key, "a.bin": b"\0\xff", "a.png": png("red").data}
    write({f"p/{name}": content for name, content in left_out.items()})
    write({"p/a.md": "one", "p/docs/b.pdf": pdf("two"), "p/node_modules/c.js": "x"})
    collection = attach("p")
    assert [file.name for file in collection.attachments] == ["p/a.md", "p/docs/b.pdf"]
    assert labels(collection.attachments) == ["p/ (2 files)"]
    assert all(name in collection.warnings[0] for name in (*left_out, "node_modules"))
    assert attach("p/.env").attachments[0].text == "A=1"


def test_a_pattern_matches_as_in_a_shell():
    write(dict.fromkeys(("s/a.py", "s/b.md", "s/in/c.py", "s/[x].py"), "text"))
    expected = {"s/*.py": ["[x].py", "a.py"], "s/**/*.py": ["[x].py", "a.py", "c.py"], "s/*/*": ["c.py"]}
    for pattern, names in (expected | {"s/[x].py": ["[x].py"]}).items():
        assert [Path(file.name).name for file in attach(pattern).attachments] == names
    with pytest.raises(RedkilnError, match="No file matches"):
        attach("s/*.rs")


def test_too_many_files_are_refused_and_a_stop_adds_nothing(monkeypatch):
    write({f"s/{number}.txt": "text" for number in range(4)})
    (stop := threading.Event()).set()
    with pytest.raises(Stopped):
        Collection(stop=stop).add(target_of("s"))
    monkeypatch.setattr(folders, "MOST_FILES", 3)
    with pytest.raises(RedkilnError, match="too many files"):
        attach("s")


def test_paths_are_taken_as_typed_or_dropped():
    write(dict.fromkeys(("my notes.txt", "a.md", "b.md"), "text"))
    for line in ("my notes.txt", "'my notes.txt' ", '"my notes.txt"', *["my\\ notes.txt"] * (os.sep == "/")):
        assert targets_in_line(line) == [Target(Path("my notes.txt"))]
    assert [str(one) for one in targets_in_line('a.md "my notes.txt" b.*')] == ["a.md", "my notes.txt", "b.*"]
    with pytest.raises(RedkilnError, match=r"no file or folder gone\.md"):
        targets_in_line("a.md gone.md")
    assert completions("M") == ["my notes.txt"]


def test_a_paste_of_nothing_but_whole_paths_is_a_drop():
    write({"my notes.md": "a", "b.md": "b", "my src/c.py": "c"})
    notes, plain, folder = (Path(name).absolute() for name in ("my notes.md", "b.md", "my src"))
    for pasted in (f"'{notes}' ", str(notes), str(notes).replace(" ", "\\ "), notes.as_uri() + "\n"):
        assert dropped_mentions(pasted, "Read ") == f'@"{notes}" '
    assert dropped_mentions(f"{plain} '{folder}'", "") == f'@{plain} @"{folder}/" '
    for pasted in ("b.md", f"{plain} is big", f"{plain}x", f"{plain.parent}/*.md", str(folder), "/", "/a/\0"):
        assert dropped_mentions(pasted, "Why ") == ""
    assert not any(dropped_mentions(str(plain), before) for before in ("/attach ", "@", "path=", "```\n"))


def test_only_what_names_a_file_is_a_mention():
    write(dict.fromkeys(("a.md", "my notes.txt", "cache/x.py", "Makefile"), "text"))
    found = mentions('Compare @a.md, @"my notes.txt" (@cache/) and @Makefile with @cache/*.py or @gone.pdf?')
    assert list(found) == ["a.md", "my notes.txt", "cache/", "Makefile", "cache/*.py", "gone.pdf"]
    assert [name for name, target in found.items() if not isinstance(target, Target)] == ["gone.pdf"]
    assert not mentions("@cache @property @app.route me@a.md `@a.md` @ @/ @@ -1 +1 @@\n```\n@a.md\n```")
