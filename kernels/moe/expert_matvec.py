"""A mixture's decode step: all chosen experts, and the shared one, in two launches.

The first writes the experts' weighted results side by side. The second then takes the chosen down projections
as one long matrix, so their sum is an ordinary row's.
"""

import torch
import triton.language as tl
from msgspec.structs import replace

from redkiln.kernels.core.launch import Pointer, Record, Scalar, ceil_div, jit, launch, padded, with_reference
from redkiln.kernels.elementwise.activation import (
    HALF,
    Activation,
    inverse_rms,
    load_squares,
    norm_quantise,
    normed_values,
    of_token,
    store_activation,
    store_activation_reference,
)
from redkiln.kernels.elementwise.gating import gated, gated_reference
from redkiln.kernels.formats.matrix import Matrix, dequantise_expert
from redkiln.kernels.matmul.row_dot import (
    add_step,
    dot_gate_up,
    dot_rows,
    fetch_step,
    no_totals,
    plan_gate_up,
    plan_one_step,
    plan_walk,
    row_sums,
)
from redkiln.kernels.moe.routing import Experts, Router, Routing, choose_experts, route, store_routing
from redkiln.presets.preset import MatvecTile, RowTile


@jit
def _routed(
    routing: Record, router: Record, token: Scalar, slot: Scalar, EXPERTS: tl.constexpr, USED: tl.constexpr
) -> tuple[Scalar, Scalar]:
    """A slot's expert and weight; the slot after the last is the shared expert's.

    Given the number of `EXPERTS`, every program chooses them for itself, which takes less time than a launch does.
    """
    SHARED: tl.constexpr = routing.shared_weights is not None
    if EXPERTS == 0:
        place = token * USED + tl.minimum(slot, USED - 1)
        expert, weight = tl.load(routing.experts + place), tl.load(routing.weights + place)
        return expert, tl.where(slot < USED, weight, tl.load(routing.shared_weights + token)) if SHARED else weight
    else:
        choices = choose_experts(router, token, EXPERTS, USED, SHARED)
        if (tl.program_id(0) == 0) & (slot == 0):
            store_routing(routing, choices, router.uses, token, True)
        expert, weight = choices[0][0], choices[2]
        for index in tl.static_range(USED):
            expert = tl.where(slot == index, choices[0][index], expert)
            weight = tl.where(slot == index, choices[1][index], weight)
        return expert, weight


@jit
def _expert_gate_up(
    out: Record,
    shared_out: Record,
    experts: Record,
    shared: Record,
    x: Record,
    routing: Record,
    router: Record,
    walk: Record,
    shared_walk: Record,
    EXPERTS: tl.constexpr,
    USED: tl.constexpr,
    EPSILON: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = experts.gate.ROWS
    start, slot, token = tl.program_id(0) * walk.ROWS, tl.program_id(1), tl.program_id(2)
    x = of_token(x, token, experts.gate.COLUMNS)
    squares = load_squares(x, 0, experts.gate.COLUMNS)
    expert, weight = _routed(routing, router, token, slot, EXPERTS, USED)
    if slot < USED:
        first = expert * WIDTH + start
        gates, ups = dot_gate_up(experts.gate, experts.up, x, first, walk)
        scale = inverse_rms(squares, experts.gate.COLUMNS, EPSILON)
        gate, up = row_sums(gates, 0, walk) * scale, row_sums(ups, 0, walk) * scale
        if experts.gate_bias is not None:
            rows = first + tl.arange(0, walk.ROWS)
            gate, up = gate + tl.load(experts.gate_bias + rows), up + tl.load(experts.up_bias + rows)
        store_activation(out, token, slot * WIDTH + start, gated(gate, up, experts.GATING) * weight, None, USED * WIDTH)
    elif routing.shared_weights is not None:
        gates, ups = dot_gate_up(shared.gate, shared.up, x, start, shared_walk)
        scale = inverse_rms(squares, experts.gate.COLUMNS, EPSILON)
        values = gated(row_sums(gates, 0, walk) * scale, row_sums(ups, 0, walk) * scale, shared.GATING)
        store_activation(shared_out, token, start, values * weight, None, WIDTH)


def _product_reference(matrix: Matrix, bias: torch.Tensor | None, expert: int, values: torch.Tensor) -> torch.Tensor:
    return dequantise_expert(matrix, expert) @ values + (0.0 if bias is None else bias[expert])


def _gate_up_reference(
    out: Activation,
    shared_out: Activation | None,
    experts: Experts,
    shared: Experts | None,
    x: Activation,
    routing: Routing,
    epsilon: float | None,
    tile: MatvecTile,
    router: Router | None = None,
) -> None:
    def through(network: Experts, expert: int, token: int) -> torch.Tensor:
        gate = _product_reference(
            network.gate, network.gate_bias, expert, normed_values(x, network.gate.format, epsilon)[token]
        )
        up = _product_reference(
            network.up, network.up_bias, expert, normed_values(x, network.up.format, epsilon)[token]
        )
        return gated_reference(gate, up, network.GATING.value)

    if router:
        route.reference(routing, router, RowTile(rows=1, columns=0, warps=1))
    choices = list(enumerate(routing.experts.tolist()))
    results = torch.stack([torch.stack([through(experts, one, token) for one in chosen]) for token, chosen in choices])
    store_activation_reference(out, (results * routing.weights[..., None]).flatten(1), None)
    if shared and shared_out and routing.shared_weights is not None:
        results = torch.stack([through(shared, 0, token) for token, _ in choices])
        store_activation_reference(shared_out, results * routing.shared_weights[:, None], None)


@with_reference(_gate_up_reference)
def expert_gate_up(
    out: Activation,
    shared_out: Activation | None,
    experts: Experts,
    shared: Experts | None,
    x: Activation,
    routing: Routing,
    epsilon: float | None,
    tile: MatvecTile,
    router: Router | None = None,
) -> None:
    """`x` was quantised once, for the router and for every gate and up projection.

    With a `router` this also does the work of `route`, and writes `routing`.
    """
    (tokens, used), width = routing.experts.shape, experts.gate.rows
    # A program quantises whole halves, all of one expert.
    tile = replace(tile, rows=min(max(tile.rows, HALF), width & -width))
    walks = (plan_gate_up(network.gate, network.up, 1, tile) for network in (experts, shared or experts))
    grid = width // tile.rows, used + (shared is not None), tokens
    arguments = out, shared_out or out, experts, shared or experts, x, routing, router, *walks
    launch(
        _expert_gate_up, grid, *arguments, experts.gate.experts if router else 0, used, epsilon, num_warps=tile.warps
    )


@jit
def _expert_down(
    residual: Pointer,
    out: Record,
    weight: Pointer,
    experts: Record,
    shared: Record,
    x: Record,
    shared_x: Record,
    routing: Record,
    walk: Record,
    shared_walk: Record,
    PADDED_USED: tl.constexpr,
    SHARED: tl.constexpr,
) -> None:
    HIDDEN: tl.constexpr = experts.down.ROWS
    start, token = tl.program_id(0) * walk.ROWS, tl.program_id(1)
    rows, choices = start + tl.arange(0, walk.ROWS), routing.experts + token * walk.SLOTS
    live = rows < HIDDEN
    if weight is None:
        values = tl.zeros((walk.ROWS,), tl.float32)
    else:
        weights, values = tl.load(weight + rows, live, 0.0), tl.load(residual + token * HIDDEN + rows, live, 0.0)
    if experts.down_bias is not None:
        slots = tl.arange(0, PADDED_USED)[:, None]
        shares = tl.load(routing.weights + token * walk.SLOTS + slots, slots < walk.SLOTS, 0.0)
        chosen = tl.load(choices + slots, slots < walk.SLOTS, 0)
        values += tl.sum(tl.load(experts.down_bias + chosen * HIDDEN + rows[None, :], live[None, :], 0.0) * shares, 0)
    if SHARED:
        fetched = fetch_step(shared.down, None, start, shared_walk, None, 0)
    totals = dot_rows(experts.down, None, of_token(x, token, walk.SLOTS * experts.down.COLUMNS), start, walk, choices)
    values += row_sums(totals, 0, walk)
    if SHARED:
        shared_x = of_token(shared_x, token, shared.down.COLUMNS)
        shared_totals = add_step(no_totals(shared_walk), fetched, shared.down, shared_x, shared_walk, 0)
        values += row_sums(shared_totals, 0, shared_walk)
    tl.store(residual + token * HIDDEN + rows, values, live)
    if weight is not None and walk.ROWS % 16 == 0:
        store_activation(out, token, start, values, weights, HIDDEN)


def _down_reference(
    residual: torch.Tensor,
    out: Activation | None,
    weight: torch.Tensor | None,
    experts: Experts,
    shared: Experts | None,
    x: Activation,
    shared_x: Activation | None,
    routing: Routing,
    tile: MatvecTile,
    quantise: RowTile,
) -> None:
    if weight is None:
        residual.zero_()
    results = normed_values(x, experts.down.format, None).unflatten(1, (-1, experts.down.columns))
    for token, chosen in enumerate(routing.experts.tolist()):
        for slot, expert in enumerate(chosen):
            residual[token] += dequantise_expert(experts.down, expert) @ results[token, slot]
            if experts.down_bias is not None:
                residual[token] += experts.down_bias[expert] * routing.weights[token, slot]
    if shared and shared_x:
        residual += normed_values(shared_x, shared.down.format, None) @ dequantise_expert(shared.down, 0).T
    if out and weight is not None:
        store_activation_reference(out, residual, weight)


@with_reference(_down_reference)
def expert_down(
    residual: torch.Tensor,
    out: Activation | None,
    weight: torch.Tensor | None,
    experts: Experts,
    shared: Experts | None,
    x: Activation,
    shared_x: Activation | None,
    routing: Routing,
    tile: MatvecTile,
    quantise: RowTile,
) -> None:
    """Add the experts' sum to `residual`, and quantise that into `out` with the next norm's `weight`.

    With no `out` and no `weight`, the sum replaces what `residual` holds, and that is all.
    """
    tokens, used = routing.experts.shape
    walks = plan_walk(experts.down, 1, tile, used), plan_one_step((shared or experts).down, tile)
    networks = experts, shared or experts, x, shared_x or x, routing, *walks, padded(used), shared is not None
    grid = (ceil_div(experts.down.rows, tile.rows), tokens)
    launch(_expert_down, grid, residual, out, weight, *networks, num_warps=tile.warps)
    if out and tile.rows % HALF:
        norm_quantise.kernel(out, residual, weight, quantise)
