"""Models with a real shape and random weights. Speed depends on shapes and formats, not on training."""

import itertools
import re
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from gguf import TokenType

from redkiln.engine.api.events import Report, ignore_progress
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.common.units import size as in_units
from redkiln.engine.convert.random_blocks import random_weights
from redkiln.engine.convert.shapes import LOW_BIT, MIX, Shape
from redkiln.engine.convert.synthetic_keys import optional_tensors, shape_metadata
from redkiln.engine.gguf.header import Header, TensorInfo
from redkiln.engine.gguf.metadata import CHATML
from redkiln.engine.gguf.writing import PlannedTensor, write_gguf
from redkiln.engine.models.architectures import ARCHITECTURES
from redkiln.engine.models.keys import Keys
from redkiln.engine.models.reading import is_matrix
from redkiln.presets.formats import WEIGHT_FORMATS

# Sharp attention with a large output lets a parity test see a wrong RoPE or attention scale.
_QUERY_GAIN = 3.0
_ATTENTION_GAIN = 1.5
_FOR_ODD_WIDTHS = {"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
"""As llama.cpp's quantiser has it, for rows that are no whole blocks. Other formats become IQ4_NL."""
_LONGEST_TABLE = 2**24
"""A longer one is left as a hole in the file. Flash-Next's would take 29 GB of the disk, for a few rows a token."""
_CLAMPED_GAIN = 5.0  # so that the clamps at 7 are reached


def write_synthetic(path: Path, name: str, shape: Shape, format_name: str, report: Report = ignore_progress) -> None:
    metadata = shape_metadata(shape) | {"general.name": f"synthetic {name}"}
    tensors = list(_Planner(shape, format_name).tensors())
    # Windows fills a hole with zeros.
    needed = sum(tensor.size for tensor in tensors if tensor.make or sys.platform == "win32")
    if needed > (free := shutil.disk_usage(next(filter(Path.exists, path.absolute().parents))).free):
        raise RedkilnError(f"synthetic:{name} needs {in_units(needed)} of disk space, and {in_units(free)} is free.")
    write_gguf(path, metadata | _tokenizer(shape.vocabulary), tensors, f"Writing synthetic:{name}", report)


def synthetic_header(shape: Shape, format_name: str) -> Header:
    """The header that such a file would have, with no file."""
    tensors = _Planner(shape, format_name).tensors()
    # A file holds float32. Kernels are compiled for these numbers, and a self-check is kept under them.
    metadata = {
        key: float(np.float32(one)) if isinstance(one, float) else one for key, one in shape_metadata(shape).items()
    }
    return Header(Path(), metadata, {one.name: TensorInfo(one.shape, one.format, 0, one.size) for one in tensors})


def _tokenizer(size: int) -> dict[str, Any]:
    """One token per byte, padded with made-up words so that a reply is readable nonsense."""
    tokens = [("<unk>", TokenType.UNKNOWN), ("<|im_start|>", TokenType.CONTROL), ("<|im_end|>", TokenType.CONTROL)]
    tokens += [(f"<0x{byte:02X}>", TokenType.BYTE) for byte in range(256)] + [("▁", TokenType.NORMAL)]
    syllables = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aeiou"]
    words = (word for length in (2, 3) for word in itertools.product(syllables, repeat=length))
    tokens += [("▁" + "".join(word), TokenType.NORMAL) for word in itertools.islice(words, size - len(tokens))]
    return {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": [text for text, _ in tokens],
        "tokenizer.ggml.token_type": [int(kind) for _, kind in tokens],
        "tokenizer.ggml.scores": [0.0] * size,
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.ggml.add_space_prefix": False,
        "tokenizer.chat_template": CHATML,
    }


class _Planner:
    """Gives each tensor of a shape's spec a format, and values of the size that a trained model's have."""

    def __init__(self, shape: Shape, format_name: str) -> None:
        self.shape = shape
        self.plain = self.head = self.values = self.inner = format_name
        # As in real files, which keep the sensitive tensors finer.
        if format_name == MIX:
            self.plain = self.values = self.inner = "Q4_K"
            self.head = "Q6_K"
        elif format_name in LOW_BIT:
            self.head, self.values = "Q6_K", "Q4_K"
        elif format_name == "MXFP4":
            self.plain = self.head = self.values = "Q8_0"
        self.alternates = format_name == MIX
        self.rng = np.random.default_rng(0)

    def tensors(self) -> Iterator[PlannedTensor]:
        shape = self.shape
        known = ["token_embd.weight", *optional_tensors(shape), *(f"blk.{layer}" for layer in range(shape.layers))]
        table = TensorInfo((shape.vocabulary, shape.hidden), "F32", 0, None)
        keys = Keys(Header(Path(), shape_metadata(shape), dict.fromkeys(known, table)))
        sizes = ARCHITECTURES.get(shape.architecture, ARCHITECTURES["llama"])(keys).tensors()
        for name, size in sizes.items():
            layer, kind = re.findall(r"(?:blk\.(\d+)\.)?(.+)", name)[0]
            if is_matrix(name, size) or "conv1d" in name:
                yield self._matrix(name, size, kind.removesuffix(".weight"), int(layer or 0))
            else:
                yield self._vector(name, size, *self._mean_and_spread(kind.removesuffix(".weight"), size))

    def _format(self, kind: str, layer: int) -> str:
        finer = "Q6_K" if self.alternates and layer % 2 and layer < self.shape.layers else ""
        if kind.startswith("ffn_gate_inp") or "conv1d" in kind:
            return "F32"
        if kind.startswith("indexer.") and not WEIGHT_FORMATS[self.plain].is_float:
            return "BF16"
        # Flash-Next's experts are 640 wide, which is no whole block of 256. Half of them in Q2_0 give its file's size.
        if kind == "ffn_down_exps" and self.shape.flash_next and self.inner in LOW_BIT and layer % 2:
            return "Q2_0"
        if kind == "output" or (kind == "token_embd" and self.shape.tied):
            return self.head
        if kind.startswith("ffn_"):
            return (finer if kind.startswith("ffn_down") else "") or self.inner
        return {"attn_v": finer or self.values, "attn_qkv": finer or self.plain}.get(kind, self.plain)

    def _gain(self, kind: str) -> float:
        shape, is_gpt_oss = self.shape, self.shape.architecture == "gpt-oss"
        if is_gpt_oss and kind.endswith("_exps"):
            return _CLAMPED_GAIN**-2 if kind == "ffn_down_exps" else _CLAMPED_GAIN
        gains = {
            "token_embd": 1 if shape.tied else shape.hidden**0.5,
            "attn_q": 1.0 if shape.delta_net else _QUERY_GAIN / (1.8 if is_gpt_oss else 1),  # YaRN sharpens too
            "attn_q_b": _QUERY_GAIN,
            "attn_k_b": (3 / 8) ** 0.5,  # its rows, not its columns, meet the latent
            "attn_output": _ATTENTION_GAIN * (2 if shape.delta_net else 1),
            "per_layer_token_embd": shape.layers**0.5,
            # A mixer divides these by its four streams.
            **dict.fromkeys(("hc_attn_down", "hc_attn_inject", "hc_ffn_down", "hc_ffn_inject", "output_hc_down"), 4),
        }
        if shape.architecture == "granitemoe":  # against its factors
            gains |= {"attn_q": 8 * _QUERY_GAIN, "attn_output": 5 * _ATTENTION_GAIN, "ffn_down_exps": 5}
        return float(gains.get(kind, 1.0))

    def _mean_and_spread(self, kind: str, size: tuple[int, ...]) -> tuple[float, float]:
        architecture = self.shape.architecture
        if kind == "attn_q_norm":
            scale = size[0] ** -0.5 if architecture == "gemma4" else 1
            return _QUERY_GAIN * scale, 0.1 * scale
        if kind.endswith(".bias"):
            return 0.0, 0.5 if re.match("attn_[qkv]", kind) else 0.3 if "_exps" in kind else 0.1
        if re.search("hc_.*norm", kind):  # its gates halve what they let through
            return 2.0, 0.2
        if kind == "output_norm" and architecture == "granitemoe":
            return 6.0, 0.6
        special = {"attn_sinks": (5.0, 1.0), "ssm_a": (-0.2, 0.03), "layer_output_scale": (0.8, 0.05)}
        special |= {"ffn_gate_inp.scale": (size[0] ** 0.5, 1.0), "ffn_down_exps.scale": (1.0, 0.3)}
        return special.get(kind, (1.0, 0.1))

    def _matrix(self, name: str, size: tuple[int, ...], kind: str, layer: int) -> PlannedTensor:
        stored, deviation = self._format(kind, layer), self._gain(kind) / size[-1] ** 0.5
        if not WEIGHT_FORMATS[stored].is_float and size[-1] % WEIGHT_FORMATS[stored].block:
            stored = _FOR_ODD_WIDTHS.get(stored, "IQ4_NL")
        if size[0] > _LONGEST_TABLE:
            return PlannedTensor(name, size, stored, None)
        return PlannedTensor(name, size, stored, lambda: random_weights(self.rng, size, stored, deviation))

    def _vector(self, name: str, size: tuple[int, ...], mean: float, spread: float) -> PlannedTensor:
        return PlannedTensor(name, size, "F32", lambda: self.rng.normal(mean, spread, size).astype(np.float32))
