"""llama.cpp splits text into words with std::regex, which recurses for each character: a long word ends the process."""

import re
from collections.abc import Iterator
from itertools import pairwise

LONGEST_RUN = 2400
# Any splitter's word lies within one or two of these. The third is for those whose words hold spaces.
_RUNS = [re.compile(f"(?<!{sign}){sign}{{{LONGEST_RUN + 1},}}") for sign in (r"\S", r"\s", r"[^\d\n.,]")]
_UP_TO_A_WORDS_END = re.compile(r'.*[^\W\d_](?=[ ",.:;)+/=\u3001\u3002\uff0c])', re.DOTALL)


def cut_long_runs(text: str) -> list[str]:
    """Ordinary text stays in one piece. A cut falls where the splitter would make one too, if there is such a place."""
    if len(text) <= LONGEST_RUN:
        return [text]
    cuts = {cut for pattern in _RUNS for run in pattern.finditer(text) for cut in _cuts(text, *run.span())}
    return [text[start:end] for start, end in pairwise([0, *sorted(cuts), len(text)])]


def _cuts(text: str, start: int, end: int) -> Iterator[int]:
    while end - start > LONGEST_RUN:
        words = _UP_TO_A_WORDS_END.match(text, start, start + LONGEST_RUN)
        yield (start := words.end() if words else start + LONGEST_RUN)
