"""The Triton engine's KV cache and recurrent state, as the blocks hold them, and their copies in RAM."""

from concurrent.futures import Future
from typing import NamedTuple

import torch

from redkiln.engine.api.backend import KVCache
from redkiln.engine.backends.triton.state_copier import StateCopier
from redkiln.engine.backends.triton.transformer import Transformer
from redkiln.engine.models.parts import DeltaNet
from redkiln.engine.models.streams import NgramEmbedding


class _Snapshot(NamedTuple):
    tensors: list[torch.Tensor]
    held: int
    furthest: int

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)


class _Checkpoint(NamedTuple):
    state: Future[torch.Tensor]
    nbytes: int


class TritonCache(KVCache):
    def __init__(self, transformer: Transformer, kv_type: str, step_tokens: int) -> None:
        self._transformer, self.layout, self._step_tokens = transformer, kv_type, step_tokens
        self.is_recurrent = any(isinstance(part, DeltaNet | NgramEmbedding) for part in transformer.spec.parts)
        self.keeps_checkpoints = self.is_recurrent
        self._copier = StateCopier(transformer.recurrent_state)
        self._furthest = 0
        """The most tokens that the cache has held since it was empty."""

    def reallocate(self, kv_type: str) -> None:
        self.layout, self._furthest = kv_type, 0
        for block in self._transformer.attentions:
            block.allocate_cache(kv_type)

    def wait_for_copies(self) -> None:
        self._copier.wait()

    def note_written(self, end: int) -> None:
        self._furthest = max(self._furthest, end)

    def truncate(self, held: int, length: int, checkpoint: _Checkpoint | None) -> int:
        # The kernels read no further than the length that each call is given, so only a ring can have lost anything.
        self.note_written(held + self._step_tokens - 1)
        if not length or self._furthest - length > self._transformer.ring_slack:
            self._furthest = length = 0
        elif checkpoint:
            self._transformer.recurrent_state.copy_(checkpoint.state.result())
        return length

    def snapshot_bytes(self, held: int, whole: bool) -> int:
        return sum(tensor.nbytes for tensor in self._tensors(held, whole))

    def snapshot(self, held: int, whole: bool) -> _Snapshot | _Checkpoint:
        if not whole:
            return _Checkpoint(self._copier.copy(), self._transformer.recurrent_state.nbytes)
        return _Snapshot([one.to("cpu", copy=True) for one in self._tensors(held, whole)], held, self._furthest)

    def restore(self, snapshot: _Snapshot) -> bool:
        for tensor, saved in zip(self._tensors(snapshot.held, whole=True), snapshot.tensors, strict=True):
            tensor.copy_(saved)
        self._furthest = snapshot.furthest
        return True

    def _tensors(self, held: int, whole: bool) -> list[torch.Tensor]:
        transformer = self._transformer
        planes = (plane for block in transformer.attentions for plane in block.cached(held))
        return [transformer.recurrent_state, *([transformer.history[:held], *planes] if whole else [])]
