"""Writes the tables of settings in docs/reference.md from their declarations. Run it after changing a setting."""

import re
from pathlib import Path

from redkiln.app.config.preferences import PREFERENCE_FIELDS
from redkiln.engine.settings import DECLARED
from redkiln.engine.settings.declaration import ENGINE_TITLES

PAGE = Path(__file__).resolve().parents[2] / "docs" / "reference.md"
TABLE = re.compile(r"(<!-- generated: (.+?) -->\n).*?(?=<!-- end -->)", re.DOTALL)


def row(declared):
    about = declared.about
    key = f"`{declared.name}{'.NAME' if declared.has_members else ''}`"
    does = about.explanation + (f" {ENGINE_TITLES[about.engine]} only." if about.engine else "")
    kind = "a size" if declared.is_size else "a list" if declared.is_list else "text"
    values = ", ".join(f"`{choice}`" for choice in declared.choices) or declared.limits or kind
    plain = declared.is_list or declared.has_members
    default = about.auto or ("none" if plain else f"`{declared.default_text}`")
    knob = ("live" if about.live else "reload") if about.shared else ""
    return [f"[{key}]({about.see})" if about.see else key, does, values, default, knob]


def table(groups):
    rows = [row(one) for one in (PREFERENCE_FIELDS | DECLARED).values() if one.about.group in groups]
    header = ["Key", "What it does", "Values", "Default", "Knob"][: 5 if any(one[-1] for one in rows) else 4]
    return "".join(f"| {' | '.join(one[: len(header)])} |\n" for one in (header, ["---"] * 5, *rows))


def with_tables(page):
    return TABLE.sub(lambda found: f"{found[1]}\n{table(found[2].split(', '))}\n", page)


if __name__ == "__main__":
    PAGE.write_text(with_tables(PAGE.read_text("utf-8")), "utf-8", newline="\n")
