"""Parity: an engine's median KL from the exact model, against llama.cpp's own on the same file."""

import os
from dataclasses import dataclass

import numpy as np

from redkiln.engine import open_backend
from redkiln.engine.backends.llamacpp.quantise import quantise_file
from redkiln.engine.gguf.header import read_header
from redkiln.engine.hardware.placement import interpreting

DECODE_STEPS = 32
INTERPRETED_STEPS = 6
ALLOWED_RATIO = 2.5
FLOAT_LIMIT = 1e-4
ON_CPU = {"engine": "llamacpp", "gpu": "none"}


def trace(path, tokens, settings, steps=DECODE_STEPS):
    """The logits after a prefill of all but the last 32 tokens, and after each of those, fed one by one."""
    with open_backend(path, {"context": 512, **settings}) as backend:
        rows = [backend.prefill(tokens[:-DECODE_STEPS])]
        return np.stack(rows + [backend.step(token) for token in tokens[-DECODE_STEPS:][:steps]])


def divergences(exact, other):
    def log_softmax(logits):
        shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))

    p, q = log_softmax(exact), log_softmax(other)
    return (np.exp(p) * (p - q)).sum(-1)


@dataclass
class Yardstick:
    path: object
    tokens: list
    exact: np.ndarray
    limit: float

    def error(self, **settings):
        steps = INTERPRETED_STEPS if interpreting() and not os.environ.get("REDKILN_TEST_ALL_LAYERS") else DECODE_STEPS
        ours = trace(self.path, self.tokens, {"engine": "triton", **settings}, steps)
        error = float(np.median(divergences(self.exact[: len(ours)], ours)))
        print(f"median KL {error:.2e}, limit {self.limit:.2e}")
        return error


def yardstick(path, tokens, scratch):
    expanded = scratch / f"{path.stem}-expanded.gguf"
    quantise_file(path, expanded, "F32")
    exact = trace(expanded, tokens, {**ON_CPU, "kv_type": "f32", "flash_attention": False})
    expanded.unlink()
    if {tensor.format for tensor in read_header(path).tensors.values()} <= {"F32", "F16"}:
        return Yardstick(path, tokens, exact, FLOAT_LIMIT)
    own_error = float(np.median(divergences(exact, trace(path, tokens, ON_CPU))))
    return Yardstick(path, tokens, exact, ALLOWED_RATIO * own_error)
