"""The texts over which a grade compares two sets of settings."""

from importlib.resources import files

from redkiln.engine.api.probes import Passage
from redkiln.engine.text.filler import filler_sentences


def padding_sentences(long_prompt: int) -> int:
    return long_prompt // 12


def graded_passages(steps: int, long_prompt: int) -> list[Passage]:
    chat, code, prose = (
        files(__package__).joinpath("texts", f"{name}.txt").read_text("utf-8") for name in ("chat", "code", "prose")
    )
    padding = " ".join(filler_sentences(padding_sentences(long_prompt), seed=0))
    return [Passage(chat, steps), Passage(code, steps), Passage(f"\n\n{prose}", steps, padding, long_prompt)]
