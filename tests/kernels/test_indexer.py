import pytest
import torch

from redkiln.kernels.attention.indexer import choose_blocks
from redkiln.presets.preset import RowTile


@pytest.mark.parametrize("length", [0, 30, 400])
def test_the_best_blocks_are_chosen_in_order_and_ties_go_to_the_earlier(bench, length):
    """Scores pass through a ReLU, so many are exactly zero. At 400 they are more than a program holds."""
    scores, chosen = (bench.floats(3, 128) * 2).round().relu(), bench.ints(*[-1] * 27).view(3, 9)
    scores[2] = 0
    scores[:, (length + 3) // 4 :] = torch.nan
    bench.assert_matches_reference(choose_blocks, chosen, scores, bench.ints(length), 0, 4, RowTile(1, 32, 1))
    assert length < 400 or chosen[2].tolist() == [*range(8), 100]
