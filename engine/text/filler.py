"""Seeded prose of any length, to make a prompt long. Repetition would flatter speculation, so there is none."""

import random
import re
from collections.abc import Iterator
from itertools import islice

UNIQUE_WORDS = 8
"""No run of this many words comes twice."""

_WORDS = {
    "who": "baker miller nurse pilot tailor farmer printer driver painter teacher sailor mason grocer weaver doctor "
    "judge clerk gardener carpenter butcher potter singer student captain shepherd plumber dentist mayor lawyer "
    "merchant fisherman cook guard porter chemist builder hunter miner poet banker",
    "did": "repaired counted delivered ordered painted inspected borrowed weighed packed sold cleaned found moved "
    "measured sorted stacked bought lifted labelled carried polished returned collected examined wrapped loaded "
    "stored traded tested replaced covered dropped listed washed rented shipped opened marked mended fetched",
    "what": "lanterns crates ladders baskets engines blankets barrels maps clocks benches kettles saddles ropes "
    "bottles mirrors shovels carpets candles letters wheels boots hammers pillows jars sacks chairs planks bricks "
    "buckets curtains books bells pipes nets plates coats tiles trunks pumps gates",
    "where": "harbour market station orchard library bridge quarry school mill square warehouse chapel river castle "
    "garden factory museum theatre stable bakery tower farm canal hospital forest village beach cellar workshop "
    "hotel barn valley mine ferry prison college meadow dock lighthouse inn",
    "kind": "heavy broken wooden narrow dusty bright rusty spare sturdy plain damp costly small large faded new "
    "battered smooth green yellow cheap rare foreign borrowed tall round thin painted worn fine",
    "mood": "young tired cheerful quiet busy careful proud worried patient local famous clever stubborn gentle "
    "retired hungry polite nervous curious friendly serious generous restless shy wise",
    "how": "slowly quickly carefully quietly gladly finally secretly hastily calmly neatly proudly suddenly",
    "when": "Monday Tuesday Wednesday Thursday Friday Saturday Sunday",
    "month": "January February March April May June July August September October November December",
    "near": "near behind beside beyond outside opposite at by",
    "count": " ".join(map(str, range(2, 100))),
}
_FORMS = (
    "On {when} the {mood} {who} {did} {count} {kind} {what} {near} the {where}.",
    "The {who} from the {where} said that {count} {kind} {what} were {how} {did} in {month}.",
    "By {when} evening, {count} {what} had been {did} {near} the {where}, which pleased the {mood} {who}.",
    "No {who} {near} the {where} knew why the {mood} {who} had {did} {count} {what} before {when}.",
    "A {mood} {who} {how} {did} the {kind} {what}, while the {who} waited {near} the {where}.",
    "Since {month}, the {where} has needed {count} {kind} {what}, so its {who} {how} {did} some.",
    "After the {who} {did} those {kind} {what}, a {mood} {who} walked to the {where}.",
    "Had the {mood} {who} really {did} all {count} {what} {near} the {where} last {month}?",
)


def endless_sentences(seed: int) -> Iterator[str]:
    """A sentence is at least 12 tokens in any vocabulary."""
    rng = random.Random(seed)
    choices = {slot: words.split() for slot, words in _WORDS.items()}
    seen: set[str] = set()
    recent: list[str] = []
    while True:
        sentence = re.sub(r"\{(\w+)\}", lambda slot: rng.choice(choices[slot[1]]), rng.choice(_FORMS))
        words = recent + sentence.split()
        runs = {" ".join(words[at : at + UNIQUE_WORDS]) for at in range(len(words) - UNIQUE_WORDS + 1)}
        if seen.isdisjoint(runs):
            seen |= runs
            recent = words[1 - UNIQUE_WORDS :]
            yield sentence


def filler_sentences(count: int, seed: int) -> list[str]:
    return list(islice(endless_sentences(seed), count))
