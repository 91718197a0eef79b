"""Decode steps. Each runs the model and samples what follows, as one graph replay."""

import numpy as np
import torch

from redkiln.engine.backends.triton.decode import Decoder, new_step
from redkiln.engine.backends.triton.recording import Replayable
from redkiln.engine.backends.triton.transformer import Transformer
from redkiln.engine.settings import PENALTY_WINDOW, Sampling
from redkiln.kernels.core.launch import Runner
from redkiln.kernels.sampling.draw import Draw, empty_shortlist, sample
from redkiln.presets.preset import Preset

_GREEDY = (1, 1, 1, 0)
"""A top-k of one. Its draws are zero, so that a tie goes to the first token."""


class Sampler:
    def __init__(self, model: Transformer, preset: Preset, run: Runner, length: torch.Tensor) -> None:
        self._tile, self._run = preset.sampling, run
        settings, uniforms = (torch.zeros(size, device=model.device) for size in (6, len(model.history)))
        self._draw = Draw(settings, uniforms, model.history, length, model.allowed_tokens)
        self._shortlist = empty_shortlist(model.spec.vocabulary, model.device)
        self.configure(Sampling(temperature=0))

    def configure(self, sampling: Sampling) -> None:
        """Each position has its own random number, so a seed gives the same text with drafts and without."""
        greedy = sampling.temperature == 0
        filters = (
            _GREEDY if greedy else (max(sampling.temperature, 1e-6), sampling.top_k, sampling.top_p, sampling.min_p)
        )
        self._draw.settings.copy_(torch.tensor([*filters, sampling.repetition_penalty, sampling.presence_penalty]))
        uniforms = np.random.default_rng(sampling.seed).random(len(self._draw.uniforms), dtype=np.float32)
        self._draw.uniforms.copy_(torch.from_numpy(uniforms * np.float32(not greedy)))

    def draw(self, logits: torch.Tensor, appended: int) -> None:
        self._run(sample, self._draw, logits, appended, PENALTY_WINDOW, self._shortlist, self._tile)


class Stepper(Replayable):
    """The plain step, and those that speculation adds."""

    def __init__(self, model: Transformer, preset: Preset, run: Runner, draft_tokens: int = 0) -> None:
        self.model, self.decoder, self.draft_tokens = model, Decoder(model, preset, run), draft_tokens
        self.sampler = Sampler(model, preset, run, model.length)
        # Each width has kernels and a graph of its own, which take seconds at the first load. So there are few.
        lengths = dict.fromkeys((draft_tokens, 1) if model.draft_layer else (draft_tokens,)) if draft_tokens else {}
        self.verifiers: dict[int, Verifier] = {}
        snapshots = None
        for length in lengths:
            self.verifiers[length] = Verifier(self, decoder := Decoder(model, preset, run, 1 + length, snapshots))
            snapshots = decoder.snapshots
        self.drafters = {length: LayerDrafter(model, preset, run, length) for length in lengths if model.draft_layer}
        self.verified: torch.Tensor | None = None
        """The logits of the latest step with a draft."""

    @property
    def all_steps(self) -> list[Replayable]:
        return [self, *self.drafters.values(), *self.verifiers.values()]

    def configure(self, sampling: Sampling) -> None:
        self.sampler.configure(sampling)

    def eager_step(self) -> None:
        self.decoder.forward()
        self.draw(appended=1)

    def draw(self, appended: int) -> None:
        self.sampler.draw(self.decoder.logits[0], appended)

    def verify(self, length: int) -> "Verifier":
        """Run the token at the model's length, and the draft that follows it in the history."""
        (verifier := self.verifiers[length]).step()
        self.verified = verifier.decoder.logits
        return verifier

    def may_draft(self, tokens: list[int]) -> bool:
        return True

    def draft(self, tokens: list[int], following: int, count: int) -> list[int]:
        self.drafters[count].step()
        return self.model.history[len(tokens) + 1 :][:count].clamp(min=0).tolist()


class Verifier(Replayable):
    """A token and a draft in one pass over the weights. What is sampled after each overwrites the draft."""

    def __init__(self, plain: Stepper, decoder: Decoder) -> None:
        self._model, self._sampler, self._next_logits = plain.model, plain.sampler, plain.decoder.logits[0]
        self.decoder = decoder

    def eager_step(self) -> None:
        self.decoder.forward()
        for logits in self.decoder.logits:
            self._sampler.draw(logits, appended=1)

    def keep(self, start: int, count: int) -> None:
        """Take back all but the first `count` tokens of the step that began at `start`."""
        self._model.length.fill_(start + count)
        self._next_logits.copy_(self.decoder.logits[count - 1])
        if (snapshots := self.decoder.snapshots) is not None and count <= len(snapshots):
            self._model.recurrent_state.copy_(snapshots[count - 1])


class LayerDrafter(Replayable):
    """Writes the draft layer's guesses into the history, after the token at the model's length."""

    def __init__(self, model: Transformer, preset: Preset, run: Runner, count: int) -> None:
        self._model, self._step = model, new_step(model, preset, run, 1, model.length.clone())
        self._sampler = Sampler(model, preset, run, self._step.length)
        self.logits = torch.zeros((count, 1, model.spec.vocabulary), dtype=torch.float32, device=model.device)

    def eager_step(self) -> None:
        model, layer = self._model, self._model.draft_layer
        assert layer
        self._step.length.copy_(model.length)
        hidden = layer.state[None]
        for logits in self.logits:
            hidden = layer.guess(self._step, model.history, hidden, logits)
            self._sampler.draw(logits[0], appended=1)
