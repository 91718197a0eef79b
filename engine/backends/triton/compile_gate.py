"""Compile a preset's launches for an AMD target with no card, and read what the compiler made of them."""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from itertools import cycle
from typing import Any

import torch
from msgspec.structs import replace

from redkiln.engine.api.kernel_reports import LDS_LIMIT_BYTES, CompiledKernel
from redkiln.engine.backends.triton.dummy_model import DummyModel, Features
from redkiln.engine.backends.triton.hot_loop import hot_loop
from redkiln.engine.convert.shapes import SHAPES
from redkiln.engine.convert.synthetic import synthetic_header
from redkiln.engine.gguf.header import Header, TensorInfo
from redkiln.engine.models.reading import read_spec
from redkiln.kernels.core.launch import Arguments, Op
from redkiln.kernels.core.offline import compiling_for
from redkiln.kernels.formats.matrix import LAYOUTS, matrices_in
from redkiln.presets.preset import Preset

_USES_DOT = ("project", "gate_up", "add_residual", "expert_gate_up", "expert_down", "persistent_feed_forward")
_USES_MATRIX_UNIT = (
    "gemm",
    "split_gemm",
    "short_attention",
    "prefill_attention",
    "split_attention",
    "cached_attention",
    "head_gemm",
    "grouped_gate_up",
    "grouped_down",
    "delta_scan",
    "score_blocks",
    "sparse_split",
    "sparse_attention",
)
_BOUND_BY_MATRIX_UNIT = ("gemm", "split_gemm", "grouped_gate_up", "grouped_down", "prefill_attention")
"""Attention for few queries a key may repeat work, since it waits for memory."""
_CONTEXT = 32_768


def compile_preset(
    preset: Preset, target: str, shape: str, formats: Sequence[str], kv_type: str = "f16", draft_tokens: int = 0
) -> Iterator[CompiledKernel]:
    """The model's matrices take `formats` in turn. With none, they keep the shape's own."""
    header = synthetic_header(SHAPES[shape], SHAPES[shape].default_format)
    layers = list({layer: index for index, layer in enumerate(read_spec(header).layers)}.values())
    header = _in_formats(header, formats) if formats else header
    launches: list[tuple[Op[...], tuple[Any, ...]]] = []

    def record(op: Op[Arguments], /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> None:
        if not op.name.startswith("vendor"):
            launches.append((op, args))

    # Both ways to prefill, since a setting can choose either.
    for way in ("triton", "vendor"):
        DummyModel(
            header, replace(preset, prefill_gemm=way), torch.device("meta"), record, layers, _CONTEXT, kv_type
        ).exercise()
    # A draft, the expert cache and the persistent kernel launch kernels of their own.
    if draft_tokens:
        optional, features = (
            replace(preset, persistent_kernel=True),
            Features(draft_tokens, SHAPES[shape].has_draft_layer, caches_experts=True, guessed_experts=3),
        )
        DummyModel(header, optional, torch.device("meta"), record, layers, _CONTEXT, kv_type, features).exercise()
    with compiling_for(target) as compiled:
        for op, args in launches:
            known = len(compiled)
            op.kernel(*args)
            used = tuple(dict.fromkeys(matrix.format for matrix in matrices_in(args)))
            for binary in compiled[known:]:
                yield _inspect(binary, target, preset.name, used)


def _takes_any_format(tensor: TensorInfo) -> bool:
    return tensor.format != "F32" and tensor.shape[-1] % 256 == 0


def _in_formats(header: Header, formats: Sequence[str]) -> Header:
    turn = cycle(formats)
    tensors = {
        name: dataclasses.replace(tensor, format=next(turn)) if _takes_any_format(tensor) else tensor
        for name, tensor in header.tensors.items()
    }
    return dataclasses.replace(header, tensors=tensors)


def _inspect(binary: Any, target: str, preset: str, formats: tuple[str, ...]) -> CompiledKernel:
    name, assembly, lds = binary.name.lstrip("_"), binary.asm["amdgcn"], binary.metadata.shared

    def reported(field: str) -> int:
        return int(re.findall(rf"\.{field}: +(\d+)", assembly)[0])

    spills, scratch = reported("vgpr_spill_count"), reported("private_segment_fixed_size")
    dots, matrix_ops = (len(re.findall(pattern, assembly)) for pattern in (r"\bv_dot4", r"\bv_(?:wmma|mfma)"))
    loop = hot_loop(assembly, binary.asm["ttgir"], target, binary.metadata.num_warps)
    repeated = loop.wmma - loop.wmma_needed if loop else 0
    problems = {
        f"spills {spills} registers into {scratch} bytes": spills or scratch,
        f"needs {lds} bytes of LDS": lds > LDS_LIMIT_BYTES,
        "has no int8 dot instruction": name in _USES_DOT and not dots and LAYOUTS.keys() & formats,
        "has no matrix instruction": name in _USES_MATRIX_UNIT and not matrix_ops,
        f"repeats {repeated} matrix instructions in its hot loop": name in _BOUND_BY_MATRIX_UNIT and repeated,
    }
    found = tuple(problem for problem, present in problems.items() if present)
    return CompiledKernel(
        name, target, preset, formats, reported("vgpr_count"), spills, lds, dots, matrix_ops, found, loop
    )
