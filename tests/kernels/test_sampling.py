import pytest
import torch

from redkiln.kernels.sampling.draw import NO_TOKEN, Draw, empty_shortlist, kept_probabilities, sample
from redkiln.presets.preset import RowTile

VOCABULARY = 3001
TILE = RowTile(rows=1, columns=1024, warps=4)
# Temperature, top-k, top-p, min-p, repetition penalty, presence penalty
SETTINGS = [
    (1, 1, 1, 0, 1, 0),
    (0.7, 10, 0.95, 0.05, 1, 0),
    (1.5, 100, 1, 0, 1, 0),
    (1, 0, 0.6, 0, 1, 0),
    (2, 0, 1, 0.1, 1, 0),
    (1, 0, 1, 0, 1, 0),
    (1, 5, 0, 0, 1, 0),
    (1, 3, 1, 0, 1.8, 0),
    (1, 3, 1, 0, 1, 4),
]


def draw_one(bench, logits, settings, uniform, history=(0, 0, 0), banned=()):
    as_floats = torch.tensor(settings, dtype=torch.float32, device=bench.device)
    allowed = [~sum(1 << token % 32 for token in banned if token // 32 == word) for word in range(94)]
    mask = torch.tensor(allowed, device=bench.device).to(torch.int32)
    draw = Draw(as_floats, torch.full((4,), uniform, device=bench.device), bench.ints(*history, 0), bench.ints(2), mask)
    bench.assert_matches_reference(sample, draw, logits, 1, 2, empty_shortlist(len(logits), bench.device), TILE)
    assert int(draw.length) == 3
    return int(draw.history[3])


@pytest.mark.parametrize("settings", SETTINGS)
def test_the_kernel_draws_what_sorting_draws(bench, settings):
    logits = 3 * bench.floats(VOCABULARY)
    best = logits.topk(3).indices.tolist()
    drawn = {draw_one(bench, logits, settings, uniform, best) for uniform in (0.0, 0.21, 0.58, 0.97)}
    assert (drawn == {best[0]}) == (settings[1] == 1 or settings[2] == 0)


def test_a_greedy_tie_goes_to_the_first_token(bench):
    logits = bench.floats(VOCABULARY)
    logits[[2900, 130]] = 9.0
    assert draw_one(bench, logits, SETTINGS[0], 0.0) == 130


@pytest.mark.parametrize("settings", SETTINGS[:2])
def test_a_token_outside_the_mask_is_never_drawn(bench, settings):
    logits = bench.floats(VOCABULARY)
    logits[[31, 3000, 77]] = torch.tensor([50.0, 40, 30], device=bench.device)
    assert draw_one(bench, logits, settings, 0.5, banned=(31, 3000, *range(128, 256))) == 77


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_broken_logits_give_no_token(bench, poison):
    logits = bench.floats(VOCABULARY)
    logits[7] = poison
    assert draw_one(bench, logits, SETTINGS[1], 0.5) == NO_TOKEN


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ((1, 2, 1, 0, 1, 0), [0, 4 / 7, 3 / 7, 0]),
        ((1, 0, 0.75, 0, 1, 0), [0, 4 / 9, 3 / 9, 2 / 9]),
        ((1, 0, 1, 0.6, 1, 0), [0, 4 / 7, 3 / 7, 0]),
        ((0.5, 0, 1, 0, 1, 0), [1 / 30, 16 / 30, 9 / 30, 4 / 30]),
        ((1, 0, 1, 0, 2, 0), [1 / 8, 2 / 8, 3 / 8, 2 / 8]),
    ],
)
def test_the_reference_follows_the_textbook(settings, expected):
    shares = kept_probabilities(torch.tensor([1.0, 4, 3, 2]).log(), torch.tensor(settings), torch.tensor([1]))
    assert shares.tolist() == pytest.approx(expected)
