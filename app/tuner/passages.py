"""The texts and the questions over which a grade compares two sets of settings, or two files."""

from importlib.resources import files

from redkiln.app.measure.battery import Case, battery
from redkiln.engine.api.probes import Passage, Probed
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.gguf.header import Header
from redkiln.engine.text.filler import filler_sentences

_LONGEST_TEXT_TOKENS = 2304  # where each byte is a token
_HAYSTACK_SHARE = 0.75


def probe_context(header: Header, long_prompt: int) -> int:
    if (trained := header.hyperparameter("context_length", long_prompt)) < long_prompt:
        raise RedkilnError(f"The grade needs a prompt of {long_prompt:,} tokens, and the model takes {trained:,}.")
    return max(2 * long_prompt, _LONGEST_TEXT_TOKENS)


def graded_questions(each: int, long_prompt: int, probed: Probed) -> list[Case]:
    """The probe shows how many tokens a sentence takes, which sizes the haystack."""
    tokens_per_sentence = probed.padding_tokens / _padding_sentences(long_prompt)
    return battery(each, int(_HAYSTACK_SHARE * long_prompt / tokens_per_sentence))


def _padding_sentences(long_prompt: int) -> int:
    return long_prompt // 12


def graded_text(name: str) -> str:
    return files(__package__).joinpath("texts", f"{name}.txt").read_text("utf-8")


def graded_passages(steps: int, long_prompt: int) -> list[Passage]:
    chat, code, prose = map(graded_text, ("chat", "code", "prose"))
    padding = " ".join(filler_sentences(_padding_sentences(long_prompt), seed=0))
    return [Passage(chat, steps), Passage(code, steps), Passage(f"\n\n{prose}", steps, padding, long_prompt)]
