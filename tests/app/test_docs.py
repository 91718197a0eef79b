"""The docs against the code, so that neither changes without the other."""

import re
import shlex
from pathlib import Path

import click
import pytest

from redkiln.app.cli import main
from redkiln.app.config.file import parse_assignments, parse_config
from redkiln.app.config.knobs import parse_knobs
from redkiln.app.config.preferences import Preferences
from redkiln.engine.settings import Settings
from support.settings_reference import with_tables

ROOT = Path(__file__).resolve().parents[2]
PAGES = {path: path.read_text("utf-8") for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def section(page, title):
    return PAGES[ROOT / "docs" / page].split(f"\n## {title}\n")[1].split("\n## ")[0]


def rows(text):
    return [line.strip("| ").split(" | ") for line in text.splitlines() if line.startswith("| ")]


def keys(text):
    return {code.partition(".")[0] for code in re.findall(r"`(.+?)`", text)}


def blocks(language, *texts):
    return [body for text in texts for kind, body in FENCE.findall(text) if kind == language]


def runnable_commands(command=main, name="redkiln"):
    is_group = isinstance(command, click.Group)
    if not is_group or command.invoke_without_command:
        yield name, command
    for word, inner in command.commands.items() if is_group else ():
        yield from runnable_commands(inner, f"{name} {word}")


def test_the_reference_has_each_command_with_its_options():
    documented = {}
    for first, does in rows(section("reference.md", "Commands")):
        if command := re.match(r"\*\*`(redkiln(?: [a-z]+)*)", first):
            options = documented[command[1]] = {"--set"} if "Takes `--set`" in does else set()
        elif first.startswith("`"):
            options.update(re.findall(r"`(--?[a-z-]+)", first))
    assert documented == {
        name: {
            spelling
            for option in command.params
            if isinstance(option, click.Option) and not option.hidden
            for spelling in (*option.opts, *option.secondary_opts)
        }
        for name, command in runnable_commands()
    }


def test_the_reference_has_the_declared_settings():
    page = PAGES[ROOT / "docs" / "reference.md"]
    assert page == with_tables(page), "Run: python tests/support/settings_reference.py"
    documented = {
        key
        for title in ("Settings", "Preferences")
        for first, *_ in rows(section("reference.md", title))
        for key in keys(first)
    }
    assert documented == {*Settings.__struct_fields__, *Preferences.__struct_fields__}


def test_example_commands_parse():
    lines = [line for block in blocks("sh", *PAGES.values()) for line in block.replace("\\\n", "").splitlines()]
    examples = [
        found[1] for line in lines if (found := re.match(r"(?:redkiln|python \S+bootstrap.py) ([^<|>]*)", line))
    ]
    assert len(examples) > 20
    for words in (shlex.split(example, comments=True) for example in examples if not example.startswith("--test")):
        command = main
        while isinstance(command, click.Group) and words and not words[0].startswith("-"):
            command = command.commands[words.pop(0)]
        parse_assignments(command.make_context(command.name, words).params.get("assignments", ()))


@pytest.mark.parametrize("page", ["reference.md", "models.md", "tuning.md"])
def test_example_config_and_knob_files_are_accepted(page):
    examples = blocks("toml", PAGES[ROOT / "docs" / page])
    assert examples
    for text in examples:
        parse_knobs("example", text) if "[[knob]]" in text else parse_config(text)


def test_links_and_anchors_lead_somewhere():
    def anchors(text):
        titles = re.findall(r"^#+ (.+)$", FENCE.sub("", text), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    broken, linked_from_readme = [], set()
    for page, text in PAGES.items():
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", FENCE.sub("", text)):
            target = (page.parent / file).resolve() if file else page
            if not target.exists() or (anchor and anchor not in anchors(PAGES[target])):
                broken.append(f"{page.name}: {file}#{anchor}")
            if page.name == "README.md":
                linked_from_readme.add(target)
    assert not broken
    assert PAGES.keys() - linked_from_readme <= {ROOT / "README.md"}
