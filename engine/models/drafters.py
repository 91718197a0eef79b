"""What can draft for a model: a layer in its own file, a draft head in another, or a small model."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.gguf.header import Header, read_header
from redkiln.engine.gguf.parts import joined
from redkiln.engine.models import gemma4_assistant
from redkiln.engine.models.reading import is_drafting_tensor, read_spec
from redkiln.engine.models.refusals import Unsupported
from redkiln.engine.settings import EngineName, Settings

_PROVEN_ON_LLAMACPP = ("qwen35", "qwen35moe", "qwen4exp", "gemma4")
"""Their drafts are compared with the Triton engine's. llama.cpp has others, which only `mtp` asks for."""
_VOCABULARY_PADDING = 1024
"""Sizes of one family pad the same vocabulary differently."""


def has_draft_layer(header: Header) -> bool:
    """Some files keep the key and drop the tensors."""
    names = joined(header).tensors
    return bool(header.hyperparameter("nextn_predict_layers")) and any(".nextn." in name for name in names)


def is_assistant(header: Header) -> bool:
    return header.architecture == gemma4_assistant.ARCHITECTURE


def is_draft_head(header: Header) -> bool:
    """A file that drafts from a model's hidden state, and is no model by itself."""
    has_own_layers = any(name.startswith("blk.0.") for name in joined(header).tensors)
    return is_assistant(header) or (has_draft_layer(header) and not has_own_layers)


def mismatch(model: Header, drafter: Header) -> str:
    """Why it cannot draft for that model; empty if it can."""
    ours, theirs = (len(one.metadata.get("tokenizer.ggml.tokens", ())) for one in (model, drafter))
    if not is_draft_head(drafter):
        splits_alike = all(
            model.metadata.get(key) == drafter.metadata.get(key)
            for key in ("tokenizer.ggml.model", "tokenizer.ggml.pre")
        )
        return "" if splits_alike and abs(ours - theirs) <= _VOCABULARY_PADDING else "its vocabulary is another"
    if is_assistant(drafter):
        sizes = "attention.key_length", "attention.key_length_swa"
        fits = model.architecture == "gemma4" and _kv_heads(model) == _kv_heads(drafter)
        fits = fits and drafter.hyperparameter("embedding_length_out") == model.hyperparameter("embedding_length")
    else:
        sizes = "embedding_length", "attention.head_count"
        fits = model.architecture == drafter.architecture and _own_layers(model) == _own_layers(drafter)
    fits = fits and ours == theirs and all(model.hyperparameter(key) == drafter.hyperparameter(key) for key in sizes)
    return "" if fits else "it was made for another model"


def draft_file(header: Header, settings: Settings) -> Header | None:
    """The one that `draft_model` names. Else, for a file with no draft layer, a fitting `mtp-*.gguf` beside it."""
    if settings.draft_model:
        drafter = read_header(Path(os.path.expanduser(settings.draft_model)))  # noqa: PTH111  (Path's own can raise)
        if why := mismatch(header, drafter):
            fix = "Give draft_model this model's own draft head, or a smaller model of its family."
            raise RedkilnError(f"{drafter.path.name} cannot draft for {header.path.name}: {why}.", fix)
        return drafter
    if has_draft_layer(header) or not header.path.is_file():
        return None
    heads = []
    for pattern in ("[Mm][Tt][Pp][-_.]*.gguf", "MTP/*.gguf"):
        for path in sorted(header.path.parent.glob(pattern)):
            with suppress(RedkilnError, OSError):  # a neighbour's damage is not this model's
                heads += [head] if is_draft_head(head := read_header(path)) and not mismatch(header, head) else []
    return min(heads, key=lambda head: head.file_bytes, default=None)


def ways_to_speculate(header: Header, settings: Settings, engine: EngineName) -> tuple[list[Settings], list[str]]:
    """`settings` with nothing of speculation left open, the best first; and what a user would expect in vain."""

    def way(speculation: str, drafter: Header | None = None) -> Settings:
        return structs.replace(settings, speculation=speculation, draft_model=drafter and str(drafter.path))

    if settings.speculation in ("off", "lookup"):
        return [way(settings.speculation)], []
    drafter, own = draft_file(header, settings), None
    if drafter and not is_draft_head(drafter):
        own = way("mtp" if settings.speculation == "mtp" else "model", drafter)
        if settings.speculation == "mtp":
            raise RedkilnError(f"{drafter.path.name} is a model, not a draft head.", "Use --set speculation=auto.")
    elif drafter or has_draft_layer(header):
        own = way("mtp", drafter)
    if settings.speculation:
        if own and own.speculation == settings.speculation:
            return [own], []
        lack = "this file has no draft layer" if settings.speculation == "mtp" else "draft_model names no model"
        return [way("off")], [f"Speculation is off: {lack} for `{settings.speculation}`."]
    plainer = [way("lookup"), way("off")]
    if own and (lack := _lack(header, own, engine)):
        return plainer, [f"{drafter.path.name} is not used: {lack}."] if drafter else []
    return [own, *plainer] if own else plainer, []


def with_draft_head(header: Header, settings: Settings) -> Header:
    """The model and the draft head that `settings` name, as if they were parts of one file."""
    if settings.speculation != "mtp" or not settings.draft_model:
        return header
    head, whole = read_header(Path(settings.draft_model)), joined(header)
    metadata = header.metadata
    if is_assistant(head):
        head = gemma4_assistant.as_part(head)
    else:  # it repeats the model's embedding and output
        head = replace(head, tensors={name: one for name, one in head.tensors.items() if name.startswith("blk.")})
        counts = "block_count", "nextn_predict_layers"
        metadata = metadata | {f"{header.architecture}.{key}": head.hyperparameter(key) for key in counts}
    tensors = {name: one for name, one in whole.tensors.items() if not is_drafting_tensor(name, header)}
    return replace(
        header, metadata=metadata, tensors=tensors | head.tensors, known_parts=(*header.further_parts(), head)
    )


def check_on_triton(header: Header, settings: Settings) -> None:
    """Raise `Unsupported` unless that engine implements the drafter that `settings` name."""
    if settings.speculation == "mtp":
        read_spec(with_draft_head(header, settings), drafting=True)
    elif settings.speculation == "model" and settings.draft_model:
        read_spec(read_header(Path(settings.draft_model)))


def _lack(header: Header, settings: Settings, engine: EngineName) -> str:
    if engine == "llamacpp":
        is_proven = settings.speculation == "model" or header.architecture in _PROVEN_ON_LLAMACPP
        return "" if is_proven else "drafts for this architecture are untested, so they need --set speculation=mtp"
    try:
        check_on_triton(header, settings)
    except Unsupported as refusal:
        return f"the Triton engine {refusal.lack}"
    return ""


def _own_layers(header: Header) -> int:
    return int(header.hyperparameter("block_count", 0) - header.hyperparameter("nextn_predict_layers", 0))


def _kv_heads(header: Header) -> object:
    """Of the last two layers, which an assistant's cache is: one with a window, and one without."""
    heads = header.hyperparameter("attention.head_count_kv")
    return heads[-2:] if isinstance(heads, list) else [heads, heads]
