"""How fast the card can read at all, and how much of that each decode kernel reaches."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from redkiln.engine.api.events import Progress, Report
from redkiln.engine.api.kernel_reports import KernelBench, KernelTiming
from redkiln.engine.backends.triton.device import Target
from redkiln.engine.backends.triton.dummy_model import DummyModel
from redkiln.engine.gguf.header import Header
from redkiln.engine.models.reading import read_spec
from redkiln.kernels.attention.cached import cached_attention
from redkiln.kernels.attention.decode import decode_attention
from redkiln.kernels.attention.indexer import score_blocks
from redkiln.kernels.attention.sparse import sparse_step
from redkiln.kernels.core.launch import Arguments, Op, ceil_div
from redkiln.kernels.delta_net.decode import delta_step
from redkiln.kernels.formats.matrix import Matrix, matrices_in
from redkiln.kernels.matmul.read import read_rows
from redkiln.kernels.moe.expert_matvec import expert_down
from redkiln.kernels.moe.routing import Experts, Routing
from redkiln.kernels.streams.decode import streams_down, streams_up
from redkiln.presets.preset import Preset

_CONTEXT = 8192
# Enough that a layer's smallest matrices, taken over all layers, do not fit the largest Infinity Cache.
_WEIGHT_BYTES = 2 * 2**30
_CEILING_BYTES = 2**30
_TIMED_RUNS = 7
_ATTENTIONS = decode_attention.name, cached_attention.name


def bench_kernels(header: Header, preset: Preset, target: Target, report: Report) -> KernelBench:
    report(Progress("Measuring the read ceiling"))
    file_bytes = sum(tensor.size or 0 for tensor in header.tensors.values())
    ceiling = read_ceiling(target.device)
    calls: defaultdict[tuple[str, int], list[Callable[[], None]]] = defaultdict(list)

    def record(op: Op[Arguments], /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> None:
        if description := _describe(op, args):
            calls[description].append(partial(op.kernel, *args))
        op.kernel(*args, **kwargs)  # so that a mixture has its routing

    report(Progress("Making random weights"))
    layers = len(read_spec(header).layers)
    kept = range(min(layers, ceil_div(layers * _WEIGHT_BYTES, file_bytes)))
    dummy = DummyModel(header, preset, target.device, record, kept, _CONTEXT + 1)
    dummy.model.length.fill_(_CONTEXT)
    dummy.stepper.decoder.forward()
    timings = []
    for done, ((name, size), launches) in enumerate(calls.items()):
        report(Progress("Timing kernels", done, len(calls)))
        seconds = _seconds_each(launches, target.device)
        timings.append(KernelTiming(name, size, seconds * 1e6, size / seconds / 1e9, size / seconds / ceiling))
    return KernelBench(target.label, preset.name, ceiling / 1e9, tuple(timings))


def bytes_read_by(op: Op[...], arguments: tuple[Any, ...], depth: int) -> int:
    """The weights and cache that a decode operation has to read, with `depth` tokens in the context."""
    if op.name in _ATTENTIONS:
        layer, seen = arguments[2], min(depth, arguments[3].WINDOW.value or depth)
        planes = 1 if layer.value_cache is layer.key_cache else 2
        return sum(
            planes * int(plane[:, :seen].nbytes) for plane in (layer.key_cache, layer.key_scales) if plane is not None
        )
    if op.name == sparse_step.name:
        layer, seen = arguments[2], min(depth, arguments[4].chosen.shape[1] * arguments[5])
        return sum(2 * int(one[:, :seen].nbytes) for one in (layer.key_cache, layer.key_scales) if one is not None)
    if op.name == score_blocks.name:
        return int(arguments[2].block_keys[: depth // arguments[2].RATIO.value].nbytes)
    if op.name == delta_step.name:
        return int(arguments[2].state.nbytes)
    used = next((argument.experts.shape[1] for argument in arguments if isinstance(argument, Routing)), 1)
    return sum(matrix.nbytes * min(used, matrix.experts) // matrix.experts for matrix in _matrices_read(op, arguments))


def _matrices_read(op: Op[...], arguments: tuple[Any, ...]) -> list[Matrix]:
    networks = [argument for argument in arguments if isinstance(argument, Experts)]
    if op.name == expert_down.name:
        return [network.down for network in networks]
    if networks:
        return [matrix for network in networks for matrix in (network.gate, network.up)]
    if op.name in (streams_down.name, streams_up.name):
        mixer = arguments[-2]
        return [mixer.up] if op.name == streams_up.name else [one for one in (mixer.down, mixer.inject) if one]
    return [] if op.name in ("embed", "dequantise") else list(matrices_in(arguments))


def _describe(op: Op[...], arguments: tuple[Any, ...]) -> tuple[str, int] | None:
    """A name, and its bytes. None for an operation that reads next to nothing."""
    if not (size := bytes_read_by(op, arguments, _CONTEXT)):
        return None
    if not (matrices := _matrices_read(op, arguments)):
        return f"{op.name} at {_CONTEXT}" if op.name in _ATTENTIONS else op.name, size
    formats = "+".join(dict.fromkeys(matrix.format for matrix in matrices))
    return f"{op.name} {sum(matrix.rows for matrix in matrices)} x {matrices[0].columns} {formats}", size


def read_ceiling(device: torch.device) -> float:
    """Bytes a second, for the best of a few program sizes. Random data, because a card may compress zeros."""
    size = _CEILING_BYTES if device.type == "cuda" else 2**17
    words = torch.randint(2**31 - 1, (size // 4,), dtype=torch.int32, device=device)
    rates = []
    for width, warps in ((1024, 2), (4096, 4), (16384, 8)):
        out = torch.empty(len(words) // width, dtype=torch.int32, device=device)
        rates.append(size / _seconds_each([partial(read_rows.kernel, out, words.view(-1, width), warps)], device))
    return max(rates)


def _seconds_each(launches: Sequence[Callable[[], None]], device: torch.device) -> float:
    """On a GPU the launches run back to back in a graph, as they do in a decode step."""
    on_gpu = device.type == "cuda"
    rounds, replays = (ceil_div(32, len(launches)), 4) if on_gpu else (1, 1)

    def run_all() -> None:
        for launch in list(launches) * rounds:
            launch()

    replay: Callable[[], None] = run_all
    if on_gpu:
        run_all()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            run_all()
        replay = graph.replay
    times = []
    for _ in range(_TIMED_RUNS if on_gpu else 1):
        started = time.perf_counter()
        for _ in range(replays):
            replay()
        if on_gpu:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return statistics.median(times) / (replays * rounds * len(launches))
