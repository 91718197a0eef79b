"""What a worker does for each request."""

import threading
from dataclasses import dataclass
from pathlib import Path

import msgspec

from redkiln.engine.api.events import Event, Progress
from redkiln.engine.api.messages import Completion, Request
from redkiln.engine.backends.llamacpp.devices import gpu_devices
from redkiln.engine.backends.llamacpp.library import log
from redkiln.engine.backends.llamacpp.quantise import quantise_file
from redkiln.engine.backends.llamacpp.tokenizer import Tokenizer
from redkiln.engine.backends.opening import open_model
from redkiln.engine.common.errors import Stopped, too_long
from redkiln.engine.convert.checkpoint import convert_checkpoint
from redkiln.engine.convert.shapes import SHAPES
from redkiln.engine.convert.synthetic import write_synthetic
from redkiln.engine.generation.scheduler import Scheduler
from redkiln.engine.gguf.header import Header, read_header
from redkiln.engine.gguf.recommended import recommended_sampling
from redkiln.engine.hardware.placement import place
from redkiln.engine.measure.bandwidth import measure_bandwidth
from redkiln.engine.measure.probe import run_probe
from redkiln.engine.measure.profiling import LONG_RUN, profile_decode
from redkiln.engine.measure.timing import Prose
from redkiln.engine.measure.verify import verify_runtime
from redkiln.engine.memory.traffic import token_traffic
from redkiln.engine.settings import parse_settings
from redkiln.engine.text.prompt import PromptBuilder
from redkiln.engine.worker.lending import share
from redkiln.engine.worker.lock import GpuLock
from redkiln.engine.worker.messages import (
    Adjust,
    Bandwidth,
    Cards,
    CompileKernels,
    Convert,
    CountTokens,
    Job,
    ListCards,
    Load,
    Measure,
    MeasureBandwidth,
    Probe,
    ProfileDecode,
    RunKernels,
    Share,
    Synthesise,
    Verify,
)
from redkiln.engine.worker.replies import Replies
from redkiln.engine.worker.serving import Send
from redkiln.engine.worker.timed_runs import run_timed


@dataclass(frozen=True)
class _Model:
    scheduler: Scheduler
    tokenizer: Tokenizer
    replies: Replies
    prompts: PromptBuilder
    prose: Prose
    header: Header


class Jobs:
    """Holds the worker's one model."""

    def __init__(self) -> None:
        log.echo = True
        self._lock = GpuLock()
        self._model: _Model | None = None

    def __call__(self, job: Job, send: Send, cancel: threading.Event) -> None:
        match job:
            case Load():
                self._load(job, send)
            case Adjust():
                (sequence := self._held.scheduler.scratch()).adjust(parse_settings(job.settings), send)
                send(sequence.loaded)
            case Request():
                self._held.replies.chat(job, send, cancel)
            case Completion():
                self._held.replies.complete(job, send, cancel)
            case CountTokens():
                send(self._held.replies.count(job.request))
            case Measure():
                run_timed(self._held.scheduler.scratch(), self._held.prompts, self._held.prose, job, send, cancel)
            case Probe():
                sequence, report = self._held.scheduler.scratch(), _until_cancelled(send, cancel)
                send(run_probe(sequence, self._held.tokenizer, job.passages, Path(job.target), report))
            case ProfileDecode():
                _profile(self._held, job, _until_cancelled(send, cancel))
            case Convert():
                _convert(job, send)
            case Synthesise():
                write_synthetic(Path(job.target), job.shape, SHAPES[job.shape], job.format, send)
            case Verify():
                send(verify_runtime(job.settings, send))
            case MeasureBandwidth():
                self._lock.take("a measurement of its bandwidth")
                send(Bandwidth(measure_bandwidth(parse_settings(job.settings))))
            case Share():
                self._lock.take("`redkiln share`")
                share(job, send)
            case ListCards(engine="triton"):
                from redkiln.engine.backends.triton.device import card_addresses

                send(Cards(card_addresses()))
            case ListCards():
                send(Cards(tuple(device.pci or "" for device in gpu_devices())))
            case RunKernels() | CompileKernels():
                from redkiln.engine.worker import kernel_jobs  # imports torch, which llama.cpp's runtimes lack

                if isinstance(job, CompileKernels):
                    kernel_jobs.compile_kernels(job, send)
                else:
                    self._lock.take("a run of its kernels")
                    kernel_jobs.run_kernels(job, send)

    @property
    def _held(self) -> _Model:
        assert self._model, "no model is loaded"
        return self._model

    def _load(self, job: Load, send: Send) -> None:
        assert self._model is None, "a worker loads one model"
        header = read_header(Path(job.path))
        self._lock.take(Path(job.path).name)
        send(Progress("Loading the tokenizer"))
        tokenizer = Tokenizer(header.path, header.metadata.get("tokenizer.ggml.eos_token_ids", ()))  # Ollama's key
        prompts = PromptBuilder(tokenizer)
        model = open_model(job.path, job.settings, send)
        scheduler, prompts.vision = Scheduler(model), model.vision
        self._model = _Model(
            scheduler, tokenizer, Replies(scheduler, tokenizer, prompts), prompts, Prose(tokenizer), header
        )
        notes = list(model.loaded.notes)
        if tokenizer.chat_template is None:
            notes.append("This model has no chat template, so ChatML is used; replies may be poor.")
        if model.context > (trained := header.hyperparameter("context_length", model.context)):
            notes.append(f"The model was trained on {trained:,} tokens of context; past that, replies degrade.")
        recommended = recommended_sampling(header.metadata)
        send(msgspec.structs.replace(model.loaded, notes=tuple(notes), recommended_sampling=recommended))


def _until_cancelled(send: Send, cancel: threading.Event) -> Send:
    """For a job with no partial result: it ends at its next report."""

    def report(event: Event) -> None:
        if cancel.is_set():
            raise Stopped
        send(event)

    return report


def _profile(model: _Model, job: ProfileDecode, send: Send) -> None:
    sequence = model.scheduler.scratch()
    if job.depth + LONG_RUN >= sequence.context:
        raise too_long(job.depth + LONG_RUN, sequence.context)
    gpu = place(sequence.settings).gpu if sequence.settings.gpu_layers else None
    weight_bytes = token_traffic(model.header).weight_bytes
    send(profile_decode(sequence, model.prose.tokens(job.depth), weight_bytes, gpu.gb_per_s if gpu else None, send))


def _convert(job: Convert, send: Send) -> None:
    if job.quant is None:
        convert_checkpoint(Path(job.checkpoint), Path(job.target), job.name, send)
        return
    # Beside the target: the checkpoint's folder may be the user's own.
    unquantised = Path(f"{job.target}.unquantised")
    try:
        convert_checkpoint(Path(job.checkpoint), unquantised, job.name, send)
        send(Progress(f"Quantising to {job.quant}"))
        quantise_file(unquantised, Path(job.target), job.quant)
    finally:
        unquantised.unlink(missing_ok=True)
