"""What a worker does for each request."""

import threading
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import msgspec

from redkiln.engine.backend import Backend, no_room_for, too_long
from redkiln.engine.events import Progress
from redkiln.engine.files.checkpoint import convert_checkpoint
from redkiln.engine.files.header import Header, read_header
from redkiln.engine.files.shapes import SHAPES
from redkiln.engine.files.synthetic import write_synthetic
from redkiln.engine.llamacpp.devices import gpu_devices
from redkiln.engine.llamacpp.library import log
from redkiln.engine.llamacpp.quantise import quantise_file
from redkiln.engine.memory.traffic import token_traffic
from redkiln.engine.opening import open_backend
from redkiln.engine.placement import place
from redkiln.engine.probe import run_probe
from redkiln.engine.profiling import LONG_RUN, profile_decode
from redkiln.engine.reply import shared_prefix, stream_reply
from redkiln.engine.runtimes.bandwidth import measure_bandwidth
from redkiln.engine.runtimes.verify import verify_runtime
from redkiln.engine.settings import parse_settings
from redkiln.engine.text.prompt import Prompt, PromptBuilder
from redkiln.engine.text.recommended import recommended_sampling
from redkiln.engine.text.tokenizer import Tokenizer
from redkiln.engine.text.turns import Turn
from redkiln.engine.text.window import Fitted, never_dropped, turns_to_drop, without_oldest
from redkiln.engine.timing import Prose, random_tokens, time_bare_steps
from redkiln.engine.worker.lock import GpuLock
from redkiln.engine.worker.messages import (
    Adjust,
    Bandwidth,
    Cards,
    Chat,
    CompileKernels,
    Convert,
    Job,
    ListCards,
    Load,
    Measure,
    MeasureBandwidth,
    Probe,
    ProfileDecode,
    RunKernels,
    Synthesise,
    Verify,
)
from redkiln.engine.worker.serving import Send

_QUICKLY_TOKENISED = 1_000_000
"""Characters. Up to here a prompt that is too long is refused with its exact number of tokens."""


@dataclass(frozen=True)
class _Model:
    backend: Backend
    tokenizer: Tokenizer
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
                self._held.backend.adjust(parse_settings(job.settings), send)
                send(self._held.backend.loaded)
            case Chat():
                _chat(self._held, job, send, cancel)
            case Measure():
                _measure(self._held, job, send, cancel)
            case Probe():
                send(run_probe(self._held.backend, self._held.tokenizer, job.passages, Path(job.target), send))
            case ProfileDecode():
                _profile(self._held, job, send)
            case Convert():
                _convert(job, send)
            case Synthesise():
                write_synthetic(Path(job.target), job.shape, SHAPES[job.shape], job.format, send)
            case Verify():
                send(verify_runtime(job.settings, send))
            case MeasureBandwidth():
                self._lock.take("a measurement of its bandwidth")
                send(Bandwidth(measure_bandwidth(parse_settings(job.settings))))
            case ListCards(engine="triton"):
                from redkiln.engine.native.device import card_addresses

                send(Cards(card_addresses()))
            case ListCards():
                send(Cards(tuple(device.pci or "" for device in gpu_devices())))
            case RunKernels() | CompileKernels():
                from redkiln.engine.native import kernel_jobs  # imports torch, which llama.cpp's runtimes lack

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
        backend = open_backend(job.path, job.settings, send)
        self._model = _Model(backend, tokenizer, prompts, Prose(tokenizer), header)
        notes = list(backend.loaded.notes)
        if tokenizer.chat_template is None:
            notes.append("This model has no chat template, so ChatML is used; replies may be poor.")
        if backend.context > (trained := header.hyperparameter("context_length", backend.context)):
            notes.append(f"The model was trained on {trained:,} tokens of context; past that, replies degrade.")
        recommended = recommended_sampling(header.metadata)
        send(msgspec.structs.replace(backend.loaded, notes=tuple(notes), recommended_sampling=recommended))


def _chat(model: _Model, job: Chat, send: Send, cancel: threading.Event) -> None:
    @cache
    def built(*turns: Turn) -> Prompt:
        return model.prompts.build(turns, job.reasoning)

    context, dropped = model.backend.context, job.dropped_turns
    least = job.turns if dropped is None else never_dropped(job.turns)
    characters = sum(len(turn.content) for turn in least)
    if characters > _QUICKLY_TOKENISED and model.prompts.far_exceeds(least, job.reasoning, context):
        raise no_room_for(f"{characters:,} characters", context)
    if dropped is not None:
        dropped = turns_to_drop(
            job.turns, dropped, lambda turns: len(built(*turns).token_ids), context, job.sampling.max_tokens
        )
    prompt = built(*without_oldest(job.turns, dropped or 0))
    if dropped is not None and len(prompt.token_ids) < context:  # otherwise the reply refuses it
        send(Fitted(len(prompt.token_ids), context, dropped))
    for event in stream_reply(model.backend, model.tokenizer, prompt, job.sampling, cancel):
        send(event)


def _measure(model: _Model, job: Measure, send: Send, cancel: threading.Event) -> None:
    backend, length = model.backend, job.depth + job.prompt_tokens
    if job.bare:
        backend.reset()
        send(time_bare_steps(backend, job.prompt_tokens, job.sampling.max_tokens or 1, job.variant))
        return
    if job.prose:
        tokens = model.prose.variant(length, job.depth, job.variant)
    else:
        tokens = random_tokens(backend, length, job.variant)
    if unread := tokens[backend.rewind(shared_prefix(backend.tokens, tokens[: job.depth])) : job.depth]:
        for done in backend.read(unread):
            send(Progress("Filling the context", done, len(unread), "tokens"))
            if cancel.is_set():
                break
        backend.checkpoint()
    for event in stream_reply(backend, model.tokenizer, Prompt(tokens), job.sampling, cancel, ignore_end_of_turn=True):
        send(event)


def _profile(model: _Model, job: ProfileDecode, send: Send) -> None:
    backend = model.backend
    if job.depth + LONG_RUN >= backend.context:
        raise too_long(job.depth + LONG_RUN, backend.context)
    gpu = place(backend.settings).gpu if backend.settings.gpu_layers else None
    weight_bytes = token_traffic(model.header).weight_bytes
    send(profile_decode(backend, model.prose.tokens(job.depth), weight_bytes, gpu.gb_per_s if gpu else None, send))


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
