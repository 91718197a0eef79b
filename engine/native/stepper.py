"""The decode loop. A step runs the model and samples the next token, as one graph replay."""

from collections.abc import Generator

import numpy as np
import torch

from redkiln.engine.errors import EngineFailure
from redkiln.engine.native.decode import Decoder
from redkiln.engine.native.model import Model
from redkiln.engine.settings import PENALTY_WINDOW, Sampling
from redkiln.kernels.launch import Runner
from redkiln.kernels.sampling import NO_TOKEN, Draw, empty_shortlist, sample
from redkiln.presets.preset import Preset


class Stepper:
    def __init__(self, model: Model, preset: Preset, run: Runner) -> None:
        self._model, self._preset, self._run = model, preset, run
        self._on_gpu = model.device.type == "cuda"
        self.decoder = Decoder(model, preset, run)
        settings, uniforms = (torch.zeros(size, device=model.device) for size in (6, len(model.history)))
        self._draw = Draw(settings, uniforms, model.history, model.length)
        self._shortlist = empty_shortlist(model.spec.vocabulary, model.device)
        self._mailbox = torch.zeros(1, dtype=torch.int32, pin_memory=self._on_gpu)
        self._graph: torch.cuda.CUDAGraph | None = None
        self.configure(Sampling(temperature=0))

    def configure(self, sampling: Sampling) -> None:
        # Greedy is a top-k of one, and a draw of zero so that a tie goes to the first token.
        greedy = sampling.temperature == 0
        filters = (
            (1, 1, 1, 0)
            if greedy
            else (max(sampling.temperature, 1e-6), sampling.top_k, sampling.top_p, sampling.min_p)
        )
        self._draw.settings.copy_(torch.tensor([*filters, sampling.repetition_penalty, sampling.presence_penalty]))
        uniforms = np.random.default_rng(sampling.seed).random(len(self._draw.uniforms), dtype=np.float32)
        self._draw.uniforms.copy_(torch.from_numpy(uniforms * np.float32(not greedy)))

    def capture(self) -> None:
        """Record a step. Its kernels must have run once: nothing can be compiled during a capture."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            self.eager_step()
        self._graph = graph

    def step(self) -> None:
        if self._graph:
            self._graph.replay()
        else:
            self.eager_step()

    def eager_step(self) -> None:
        self.decoder.forward()
        self.draw(appended=1)

    def draw(self, appended: int) -> None:
        logits = self.decoder.logits[0]
        self._run(sample, self._draw, logits, appended, PENALTY_WINDOW, self._shortlist, self._preset.sampling)

    def tokens(self, sampling: Sampling, position: int) -> Generator[int, None, None]:
        """Each token's own step is queued before the host waits for that token, so the GPU never idles."""
        self.configure(sampling)
        self.draw(appended=0)
        arrived = torch.cuda.Event() if self._on_gpu else None
        while True:
            self._mailbox.copy_(self._model.history[position : position + 1], non_blocking=True)
            if arrived:
                arrived.record()
            self.step()
            if arrived:
                arrived.synchronize()
            if (token := int(self._mailbox)) == NO_TOKEN:
                raise EngineFailure(
                    "The model's output is not a number.", "Check the file, or use --set engine=llamacpp."
                )
            position += 1
            yield token
