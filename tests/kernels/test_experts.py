import pytest
import torch
import triton.language as tl

from redkiln.engine.backends.triton.expert_cache.planes import as_words, laid_out, words_each
from redkiln.kernels.elementwise.activation import store_activation_reference
from redkiln.kernels.elementwise.rows import Rows
from redkiln.kernels.formats.matrix import dequantise_expert
from redkiln.kernels.matmul.matvec import add_residual, project
from redkiln.kernels.matmul.router_scores import LateNorm, Scores
from redkiln.kernels.moe.expert_cache import Moves, Residency, admit_experts, admit_guesses, no_moves
from redkiln.kernels.moe.expert_fetch import fetch_experts, swap_experts
from redkiln.kernels.moe.expert_gemm import grouped_down, grouped_gate_up
from redkiln.kernels.moe.expert_matvec import expert_down, expert_gate_up
from redkiln.kernels.moe.routing import Experts, Router, Routing, Sorted, route, sort_choices
from redkiln.presets.preset import MatrixTile, MatvecTile, RowTile

pytestmark = pytest.mark.slow

EXPERTS, USED, UNCHOSEN = 5, 3, 2
# The formats of gate, up and down; the hidden size and an expert's width; whether it has biases, or a shared expert.
MIXTURES = {
    "shared": (("Q4_K", "IQ3_S", "Q6_K"), 256, 256, False),
    "biased": (("MXFP4", "F16", "MXFP4"), 96, 160, True),
    "lowest bits": (("IQ1_M", "IQ1_M", "Q2_0"), 256, 256, False),
}


def network(bench, formats, hidden, width, biased, count=EXPERTS):
    shapes = (width, hidden), (width, hidden), (hidden, width)
    matrices = [bench.matrix(name, *shape, count) for name, shape in zip(formats, shapes, strict=True)]
    biases = [bench.floats(count, rows) if biased else None for rows, _ in shapes]
    return Experts(*matrices, *biases, tl.constexpr("clamped swiglu" if biased else "swiglu"))


def routed(bench, tokens, shared):
    routing = Routing(
        bench.ints(*[0] * tokens * USED).view(tokens, USED),
        bench.floats(tokens, USED),
        bench.floats(tokens) if shared else None,
    )
    scores, bias, uses = (
        Rows(bench.floats(tokens, EXPERTS + shared), None),
        bench.floats(EXPERTS),
        bench.ints(*[0] * EXPERTS),
    )
    bias[UNCHOSEN] = -100
    bench.assert_matches_reference(route, routing, Router(scores, bias, uses), bench.preset.routing)
    assert uses.sum() == tokens * USED and uses[UNCHOSEN] == 0
    return routing


@pytest.mark.parametrize("sign", [1, -1])
def test_routing_is_the_softmax_of_the_best_scores_and_a_tie_goes_to_the_first(bench, sign):
    routing, scores = routed(bench, 1, shared=False), bench.ints(2, 7, 1, 7, 3)[None] * sign / 3
    route.kernel(routing, Router(Rows(scores, None), None, None), bench.preset.routing)
    assert routing.experts.tolist() == [[1, 3, 4] if sign > 0 else [2, 0, 4]]
    assert torch.allclose(routing.weights, scores.topk(USED).values.softmax(1))


def test_scores_that_are_no_numbers_still_choose_experts_that_exist(bench):
    routing = routed(bench, 2, shared=False)
    route.kernel(routing, Router(Rows(bench.floats(2, EXPERTS) * torch.nan, None), None, None), bench.preset.routing)
    assert ((routing.experts >= 0) & (routing.experts < EXPERTS)).all()


@pytest.mark.parametrize("size", [1e-2, 1, 1e6])
@pytest.mark.parametrize("rows", [16, 64])
def test_scores_from_the_product_before_route_as_the_routers_own_launch_does(bench, size, rows):
    tokens, hidden, tile = 2, 96, MatvecTile(rows=rows, groups=4, warps=2)
    routers = bench.matrix("F32", EXPERTS, hidden), bench.matrix("BF16", 1, hidden)
    scores = Scores(bench.ints(0).long().repeat(tokens, EXPERTS + 1), routers)
    normed, x = bench.activation(tokens, hidden), bench.activation(tokens, 64)
    store_activation_reference(x, bench.floats(tokens, 64) * size, None)
    into = bench.floats(tokens, hidden) * size, normed, bench.floats(hidden)
    product = bench.matrix("Q8_0", hidden, 64), x, tile, bench.preset.quantise, None
    bench.assert_matches_reference(add_residual, *into, *product, scores)

    folded, apart, logits = routed(bench, tokens, True), routed(bench, tokens, True), bench.floats(tokens, EXPERTS + 1)
    norm = LateNorm(normed.squares, tl.constexpr(hidden // 16), tl.constexpr(1e-6))
    router = Router(Rows(scores.sums, None), None, None, late_norm=norm)
    bench.assert_matches_reference(route, folded, router, bench.preset.routing)
    project.reference(logits, routers, normed, 1e-6, tile)
    route.reference(apart, Router(Rows(logits, None), None, None), bench.preset.routing)
    for one, other in zip(folded, apart, strict=True):
        torch.testing.assert_close(one, other, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(("formats", "hidden", "width", "biased"), MIXTURES.values(), ids=MIXTURES)
def test_decode(bench, formats, hidden, width, biased):
    tokens, tile = 2, MatvecTile(rows=16 if biased else 64, groups=16, warps=8, unroll=1)
    networks = (
        network(bench, formats, hidden, width, biased),
        None if biased else network(bench, formats[::-1], hidden, width, False, 1),
    )
    routing, x = routed(bench, tokens, shared=not biased), bench.activation(tokens, hidden)
    gated = bench.activation(tokens, USED * width), None if biased else bench.activation(tokens, width)
    bench.assert_matches_reference(expert_gate_up, *gated, *networks, x, routing, 1e-5, tile)
    router = Router(Rows(bench.floats(tokens, EXPERTS + (not biased)), None), bench.floats(EXPERTS), None)
    bench.assert_matches_reference(expert_gate_up, *gated, *networks, x, routing, 1e-5, tile, router)
    into = bench.floats(tokens, hidden), x, bench.floats(hidden)
    bench.assert_matches_reference(expert_down, *into, *networks, *gated, routing, tile, bench.preset.quantise)


@pytest.mark.parametrize(("formats", "hidden", "width", "biased"), MIXTURES.values(), ids=MIXTURES)
def test_prefill_with_an_expert_that_has_no_tokens(bench, formats, hidden, width, biased):
    tokens, tile = 51, MatrixTile(tokens=16, rows=128, depth=128, warps=4, stages=1)
    experts, routing, choices = (
        network(bench, formats, hidden, width, biased),
        routed(bench, tokens, False),
        tokens * USED,
    )
    by_expert = Sorted(bench.ints(*[0] * choices), bench.ints(*[0] * EXPERTS))
    bench.assert_matches_reference(sort_choices, by_expert, routing.experts, RowTile(rows=1, columns=128, warps=2))
    assert by_expert.counts[UNCHOSEN] == 0 and ((by_expert.counts + 15) // 16).sum() > 8

    def rows(count, columns):
        return Rows(bench.floats(count, columns, dtype=torch.float16), bench.floats(count).abs() * 3)

    bench.assert_matches_reference(
        grouped_gate_up, bench.floats(choices, width), experts, rows(tokens, hidden), by_expert, tile
    )
    bench.assert_matches_reference(
        grouped_down, rows(choices, hidden), experts, rows(choices, width), routing.weights, by_expert, tile
    )

    # Some of the experts, in other slots: the rows of the others stay as they were.
    some, before = by_expert._replace(slots=bench.ints(-1, 4, 0, -1, 1)), bench.floats(choices, width)
    bench.assert_matches_reference(grouped_gate_up, after := before.clone(), experts, rows(tokens, hidden), some, tile)
    assert (after != before).all(1).sum() == by_expert.counts[1] + by_expert.counts[4]
    bench.assert_matches_reference(
        grouped_down, rows(choices, hidden), experts, rows(choices, width), routing.weights, some, tile
    )


@pytest.mark.parametrize(("tokens", "tail_skip"), [(1, 0.0), (2, 0.0), (2, 0.45)])
def test_the_cache_gives_missing_experts_the_coldest_slots(bench, tokens, tail_skip):
    slots, frequency = (
        bench.ints(3, -2, 0, 5, -5, 1, 2, -8, 4, -10, 6),
        bench.ints(900, 0, 5, 700, 0, 1, 5, 0, 800, 9, 600),
    )
    cache = Residency(slots, frequency, bench.ints(10, 1, 0), bench.floats(1).fill_(tail_skip))
    chosen = bench.ints(7, 5, 1, 4, 7, 9).view(2, USED)[:tokens]
    routing = Routing(chosen.clone(), bench.ints(5, 3, 2, 6, 3, 1).view(2, USED)[:tokens] / 10, None)
    moves = Moves(bench.ints(*[9] * tokens * USED), bench.ints(*[9] * tokens * USED))
    bench.assert_matches_reference(admit_experts, routing, moves, cache, bench.preset.expert_admission)
    arrivals = [1, 7] if tokens == 1 else [4, 7] if tail_skip else [1, 4, 7, 9]
    assert moves.records[moves.slots >= 0].tolist() == arrivals and moves.slots[:2].tolist() == [0, 2]
    assert sorted(slots[slots >= 0].tolist()) == list(range(7)) and cache.counts[1] == 1 + len(arrivals)
    assert (routing.experts == slots[chosen.long()])[routing.weights > 0].all()
    assert torch.allclose(routing.weights.sum(1), routing.weights.new_ones(1))


def test_a_guess_takes_a_cold_slot_and_in_a_swap_the_expert_that_leaves_takes_its_record(bench):
    slots, frequency, counts = bench.ints(1, -2, 0, 2, -1), bench.ints(9, 0, 5, 1, 0), bench.ints(7, 7, 7)
    cache, moves = (
        Residency(slots, frequency, counts, bench.floats(1), tl.constexpr(True)),
        Moves(*bench.ints(9, 9, 9, 9).view(2, 2)),
    )
    bench.assert_matches_reference(admit_guesses, bench.ints(3, 4)[None], moves, cache, bench.preset.expert_admission)
    assert (moves.records[0], moves.slots.tolist(), slots.tolist()) == (0, [0, -1], [1, -2, -1, 2, 0])
    assert counts.tolist() == [7, 7, 8] and frequency.tolist() == [9, 0, 5, 1, 0]


def test_only_the_likeliest_missing_guesses_come_and_no_guess_makes_room_for_them(bench):
    slots, frequency = bench.ints(0, 1, 2, 3, -5, -6, -7, -8), bench.ints(0, 9, 5, 7, 0, 0, 0, 0)
    cache, moves = Residency(slots, frequency, bench.ints(0, 0, 0), bench.floats(1)), no_moves(2, bench.device)
    guesses = bench.ints(1, 6, 4, 7, 0, 5).view(2, 3)
    bench.assert_matches_reference(admit_guesses, guesses, moves, cache, bench.preset.expert_admission)
    assert (moves.records.tolist(), moves.slots.tolist()) == ([7, 6], [2, 3])
    assert slots.tolist() == [0, 1, -3, -4, -5, -6, 3, 2]


def test_fetching_copies_every_plane_of_the_named_experts(bench):
    whole = network(bench, *MIXTURES["biased"])
    records = torch.cat(as_words(whole), 1).cpu()
    records = records.pin_memory() if bench.device.type == "cuda" else records
    cache = laid_out(whole, 3, bench.ints(0).repeat(3 * words_each(whole)))
    moves, tile = Moves(bench.ints(4, 0, 1), bench.ints(0, -1, 2)), RowTile(rows=2, columns=4096, warps=4)
    bench.assert_matches_reference(fetch_experts, as_words(cache), records, moves, tile)
    assert torch.equal(dequantise_expert(cache.down, 2), dequantise_expert(whole.down, 1))
    assert torch.equal(cache.up_bias[0], whole.up_bias[4]) and not cache.up_bias[1].any()
    bench.assert_matches_reference(swap_experts, as_words(cache), records, Moves(bench.ints(3), bench.ints(2)), tile)
    assert torch.equal(cache.up_bias[2], whole.up_bias[3]) and torch.equal(records[3], records[1])
