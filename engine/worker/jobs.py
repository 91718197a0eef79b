"""What a worker does for each request."""

import os
import threading
from dataclasses import dataclass
from pathlib import Path

import msgspec
from filelock import FileLock, Timeout

from redkiln.engine import paths
from redkiln.engine.backend import Backend
from redkiln.engine.errors import RedkilnError
from redkiln.engine.events import Progress
from redkiln.engine.files.checkpoint import convert_checkpoint
from redkiln.engine.files.header import read_header
from redkiln.engine.files.shapes import SHAPES
from redkiln.engine.files.synthetic import write_synthetic
from redkiln.engine.llamacpp.library import log
from redkiln.engine.llamacpp.quantise import quantise_file
from redkiln.engine.opening import open_backend
from redkiln.engine.probe import run_probe
from redkiln.engine.reply import stream_reply
from redkiln.engine.runtimes.verify import verify_runtime
from redkiln.engine.text.prompt import Prompt, PromptBuilder
from redkiln.engine.text.tokenizer import Tokenizer
from redkiln.engine.timing import random_tokens, time_bare_steps
from redkiln.engine.worker.messages import (
    Chat,
    CompileKernels,
    Convert,
    Job,
    Load,
    Measure,
    Probe,
    RunKernels,
    Synthesise,
    Verify,
)
from redkiln.engine.worker.serving import Send

_LOCK_PATIENCE_S = 2.0  # a worker that was just killed needs a moment to let go


@dataclass(frozen=True)
class _Model:
    backend: Backend
    tokenizer: Tokenizer
    prompts: PromptBuilder


class Jobs:
    """Holds the worker's one model."""

    def __init__(self) -> None:
        log.echo = True
        self._lock = FileLock(paths.worker_lock())
        self._model: _Model | None = None

    def __call__(self, job: Job, send: Send, cancel: threading.Event) -> None:
        match job:
            case Load():
                self._load(job, send)
            case Chat() | Measure():
                self._reply(job, send, cancel)
            case Probe():
                assert self._model, "no model is loaded"
                send(run_probe(self._model.backend, self._model.tokenizer, job.passages, Path(job.target), send))
            case Convert():
                _convert(job, send)
            case Synthesise():
                write_synthetic(Path(job.target), job.shape, SHAPES[job.shape], job.format, send)
            case Verify():
                send(verify_runtime(job.settings, send))
            case RunKernels() | CompileKernels():
                from redkiln.engine.native import kernel_jobs  # imports torch, which llama.cpp's runtimes lack

                if isinstance(job, CompileKernels):
                    kernel_jobs.compile_kernels(job, send)
                else:
                    self._take_lock()
                    kernel_jobs.run_kernels(job, send)

    def _load(self, job: Load, send: Send) -> None:
        assert self._model is None, "a worker loads one model"
        header = read_header(Path(job.path))
        self._take_lock()
        send(Progress("Loading the tokenizer"))
        tokenizer = Tokenizer(header.path)
        prompts = PromptBuilder(tokenizer)
        backend = open_backend(job.path, job.settings, send)
        self._model = _Model(backend, tokenizer, prompts)
        notes = list(backend.loaded.notes)
        if tokenizer.chat_template is None:
            notes.append("This model has no chat template, so ChatML is used; replies may be poor.")
        if backend.context > (trained := header.hyperparameter("context_length", backend.context)):
            notes.append(f"The model was trained on {trained:,} tokens of context; past that, replies degrade.")
        send(msgspec.structs.replace(backend.loaded, notes=tuple(notes)))

    def _take_lock(self) -> None:
        holder = paths.worker_lock().with_suffix(".pid")
        try:
            self._lock.acquire(timeout=_LOCK_PATIENCE_S)
        except Timeout as error:
            who = f" (worker process {holder.read_text()})" if holder.exists() else ""
            raise RedkilnError(f"Another redkiln has a model loaded{who}.", "Close it, then try again.") from error
        holder.write_text(str(os.getpid()))

    def _reply(self, job: Chat | Measure, send: Send, cancel: threading.Event) -> None:
        model = self._model
        assert model is not None, "no model is loaded"
        if isinstance(job, Chat):
            prompt = model.prompts.build(job.turns)
        else:
            model.backend.reset()
            if job.bare:
                send(time_bare_steps(model.backend, job.prompt_tokens, job.sampling.max_tokens or 1))
                return
            prompt = Prompt(random_tokens(model.backend, job.prompt_tokens))
        endless = isinstance(job, Measure)
        for event in stream_reply(model.backend, model.tokenizer, prompt, job.sampling, cancel, endless):
            send(event)


def _convert(job: Convert, send: Send) -> None:
    # Beside the checkpoint, so that it goes when the checkpoint does.
    unquantised = Path(job.checkpoint) / "unquantised.gguf"
    convert_checkpoint(Path(job.checkpoint), unquantised, job.name, send)
    send(Progress(f"Quantising to {job.quant}"))
    quantise_file(unquantised, Path(job.target), job.quant)
