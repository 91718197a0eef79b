"""How often the tuner errs, on simulated timings. Run with .venv's Python; pytest leaves it out.

It fails if 1% of useless knobs are adopted, or if under 80% of the gains of 10% are found.
"""

import sys

from support.simulated_harness import Bursts, adoption_rate, gaining, live_knob, start_up_knob

LOADS = {
    "none": None,
    "3 s in 10, half of it sensed": {},
    "3 s in 10, none of it sensed": {"seen": 0},
    "20 s in 60, half of it sensed": {"busy_s": 20, "calm_s": 40},
    "0.3 s in 1, half of it sensed": {"busy_s": 0.3, "calm_s": 0.7},
}
TUNES = {0: 2000, 0.03: 300, 0.06: 300, 0.1: 300}


def main():
    misses = 0
    print(f"| Outside load | Knob | {' | '.join(f'{gain:.0%}, of {count}' for gain, count in TUNES.items())} |")
    for title, load in LOADS.items():
        for kind, knob in (("live", live_knob()), ("with a reload", start_up_knob())):
            bursts = None if load is None else lambda seed, load=load: Bursts(seed, **load)
            rates = {gain: adoption_rate(knob, gaining(gain), count, bursts) for gain, count in TUNES.items()}
            misses += rates[0] >= 0.01 or rates[0.1] < 0.8
            print(f"| {title} | {kind} | {' | '.join(f'{rate:.1%}' for rate in rates.values())} |", flush=True)
    return misses


if __name__ == "__main__":
    sys.exit(main())
