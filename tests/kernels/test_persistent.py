import pytest

from redkiln.engine import open_backend
from redkiln.engine.common.errors import EngineFailure
from redkiln.engine.settings import Sampling
from redkiln.kernels.matmul import persistent
from redkiln.kernels.matmul.persistent import empty_queue, has_timed_out, persistent_feed_forward
from redkiln.presets.preset import MatvecTile

pytestmark = pytest.mark.slow

TILE = MatvecTile(rows=128, groups=16, warps=8, unroll=1)


def arguments(bench, formats=("Q4_K", "Q4_K", "Q6_K"), hidden=256, width=512):
    matrices = (
        bench.matrix(formats[0], width, hidden),
        bench.matrix(formats[1], width, hidden),
        bench.matrix(formats[2], hidden, width),
    )
    into = bench.floats(1, hidden), bench.activation(1, hidden), bench.floats(hidden), bench.activation(1, width)
    return *into, matrices, empty_queue(bench.device), 1e-5, "swiglu", TILE, 3


@pytest.mark.parametrize("formats", [("Q4_K", "Q4_K", "Q6_K"), ("IQ3_S", "IQ3_S", "IQ2_XXS")], ids=["K", "codebooks"])
def test_it_matches_its_reference_and_leaves_its_queue_ready(bench, formats):
    given = arguments(bench, formats)
    for _ in range(2):
        bench.assert_matches_reference(persistent_feed_forward, *given)
        assert not given[5].any()


def test_a_wait_that_cannot_end_is_given_up(bench, monkeypatch):
    monkeypatch.setattr(persistent, "MOST_POLLS", 20)
    residual, *_, queue = (given := arguments(bench))[:6]
    queue[0] = 1  # as if a program had taken the first tile, and stalled
    persistent_feed_forward.kernel(*given)
    assert has_timed_out(queue) and residual.isnan().any()


def test_a_time_out_ends_the_reply_with_an_error(real_kernels, tiny_model, monkeypatch):
    monkeypatch.setattr(persistent, "MOST_POLLS", 20)
    settings = {"engine": "triton", "persistent_kernel": True, "graph": False, "context": 64}
    with open_backend(tiny_model, settings) as backend:
        backend.step(5)
        backend.model.transformer.queue[1] = -1
        with pytest.raises(EngineFailure, match="persistent kernel"):
            list(backend.generate(Sampling(max_tokens=3)))
