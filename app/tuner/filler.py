"""Seeded prose of any length, to make a prompt long. No sentence comes twice."""

import random

_WHO = "baker miller nurse pilot tailor farmer printer driver painter teacher sailor mason grocer weaver"
_DID = "repaired counted delivered ordered painted inspected borrowed weighed packed sold cleaned found"
_WHAT = "lanterns crates ladders baskets engines blankets barrels maps clocks benches kettles saddles"
_WHERE = "harbour market station orchard library bridge quarry school mill square warehouse chapel"
_WHEN = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"
_FORMS = (
    "On {when} the {who} {did} {count} {what} near the {where}.",
    "The {who} from the {where} said that {count} {what} were {did} on {when}.",
    "By {when} evening, {count} {what} had been {did} at the {where}, which pleased the {who}.",
    "Nobody at the {where} knew why the {who} had {did} {count} {what} before {when}.",
)


def filler_sentences(count: int, seed: int) -> list[str]:
    """A sentence is at least 12 tokens in any vocabulary."""
    rng = random.Random(seed)
    lists = {"who": _WHO, "did": _DID, "what": _WHAT, "where": _WHERE, "when": _WHEN}
    sentences: dict[str, None] = {}
    while len(sentences) < count:
        words = {slot: rng.choice(choices.split()) for slot, choices in lists.items()}
        sentences[rng.choice(_FORMS).format(count=rng.randint(2, 99), **words)] = None
    return list(sentences)
