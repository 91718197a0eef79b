"""Seeded questions with exact checkers."""

import random
import re
from dataclasses import dataclass

from redkiln.engine.text.filler import filler_sentences

_CITIES = ("Oslo", "Lima", "Cairo", "Perth", "Dublin", "Quito", "Hanoi", "Porto")
_WORDS = ("river", "candle", "window", "garden", "pepper", "silver", "meadow", "anchor")
_NEEDLE_DEPTHS = (0.1, 0.5, 0.9)


@dataclass(frozen=True)
class Case:
    name: str
    question: str
    pattern: str

    def accepts(self, answer: str) -> bool:
        return re.search(self.pattern, answer) is not None


def battery(each: int, haystack_sentences: int) -> list[Case]:
    """`each` cases of arithmetic, extraction and format, and a needle at three depths of a long prompt."""
    rng = random.Random(0)
    cases = [make(rng, number) for make in (_arithmetic, _extraction, _format) for number in range(1, each + 1)]
    return cases + [_needle(rng, depth, haystack_sentences) for depth in _NEEDLE_DEPTHS]


def _arithmetic(rng: random.Random, number: int) -> Case:
    # From easy to hard, so that a model of any size has some that it can lose.
    first, second = (rng.randint(2, 3 ** (number + 1)) for _ in range(2))
    return Case(f"arithmetic {number}", f"What is {first} + {second}? Give only the sum.", rf"\b{first + second}\b")


def _extraction(rng: random.Random, number: int) -> Case:
    home, away = rng.sample(_CITIES, 2)
    question = f"The nurse lives in {home}. The pilot lives in {away}. Where does the nurse live? Answer briefly."
    return Case(f"extraction {number}", question, rf"^(?:(?!{away})[\s\S])*\b{home}\b")


def _format(rng: random.Random, number: int) -> Case:
    word = rng.choice(_WORDS)
    if number % 2:
        question = f'Write a JSON object with the key "word" and the value "{word}".'
        return Case(f"format {number}", question, rf'\{{\s*"word"\s*:\s*"{word}"\s*\}}')
    return Case(f"format {number}", f'Write the word "{word}" in capital letters.', rf"\b{word.upper()}\b")


def _needle(rng: random.Random, depth: float, length: int) -> Case:
    code = rng.randint(1000, 9999)
    # The same haystack at each depth, so that the cache serves what comes before the needle.
    sentences = filler_sentences(length, seed=1)
    sentences.insert(round(depth * len(sentences)), f"The secret code is {code}.")
    return Case(f"needle at {depth:.0%}", f"{' '.join(sentences)}\n\nWhat is the secret code?", rf"\b{code}\b")
