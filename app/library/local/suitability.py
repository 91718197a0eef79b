"""Whether a GGUF is a chat model, and whether llama.cpp loads it, from its header alone."""

import re
from collections.abc import Collection, Mapping
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import msgspec

from redkiln.app.library.local.elsewhere import OLLAMA_PREFIX
from redkiln.app.library.local.headers import local_header
from redkiln.app.library.local.store import LocalModel
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.gguf.header import Header

_TYPES = {"adapter": "a LoRA adapter", "mmproj": "a vision or audio projector", "imatrix": "a quantiser's statistics"}
_OLLAMA_ARCHITECTURES = (
    "gptoss",
    "qwen25vl",
    "mllama",
    "glm4moelite",
    "deepseekocr",
    "glmocr",
    "olmo3",
    "nemotron_h_omni",
)
_BUNDLED = ("v.", "a.", "mm.", "mtp.", "vision", "visual.", "audio", "model.", "multi_modal_projector.")
_RANK_POOLING = 4
_LATER_PART, _LONE_PART = "a later part of a split model", "the first part of a split model, under another name"
HUB_COPY_FIX = "Get the same model from the Hub, where its files are made for llama.cpp."


class LlamaCpp(msgspec.Struct, frozen=True):
    binding: str
    further_types: list[int]
    chat_architectures: list[str]
    not_for_chat: dict[str, list[str]]


@cache
def llamacpp_facts() -> LlamaCpp:
    return msgspec.toml.decode(files(__package__).joinpath("llamacpp.toml").read_bytes(), type=LlamaCpp)


def other_kind(header: Header) -> str:
    """What the file is, if it is not a language model to chat with."""
    metadata, parts = header.metadata, (header, *header.further_parts())
    names = {name for part in parts for name in part.tensors}
    has_labels = header.hyperparameter("classifier.output_labels") is not None
    if header.hyperparameter("pooling_type") == _RANK_POOLING or has_labels or "cls.output.weight" in names:
        return "a reranker or a classifier"
    kinds = (kind for kind, known in llamacpp_facts().not_for_chat.items() if header.architecture in known)
    if kind := _TYPES.get(str(metadata.get("general.type"))) or next(kinds, ""):
        return kind
    if "adapter.type" in metadata or any(name.endswith(".lora_a") for name in names):
        return _TYPES["adapter"]
    if header.hyperparameter("pooling_type") or header.hyperparameter("attention.causal") is False:
        return "an embedding model"
    if kind := _kind_by_description(metadata):
        return kind
    if metadata.get("split.no"):
        return _LATER_PART
    if metadata.get("split.count", 1) > len(parts):
        return _LONE_PART
    # It keeps the whole model's keys, and only the layers that follow the model's own.
    layers = {name.split(".")[1] for name in names if name.startswith("blk.")}
    if layers and "0" not in layers and header.hyperparameter("nextn_predict_layers"):
        return "a draft head for another model"
    if "tokenizer.ggml.model" not in metadata:
        return "a file with no tokenizer"
    return "" if names else "a vocabulary with no weights"


def _kind_by_description(metadata: Mapping[str, Any]) -> str:
    """These can have every key and tensor of a chat model. The converter copies their name and their card's tags."""
    listed = metadata.get("general.tags")
    tags = set(map(str, listed)) if isinstance(listed, list) else set()
    if tags & {"text-generation", "image-text-to-text", "conversational"}:
        return ""
    names = " ".join(str(metadata.get(f"general.{key}", "")) for key in ("name", "basename", "finetune"))
    words = set(re.findall(r"[a-z]+", names.lower()))
    if "text-ranking" in tags or "reranker" in words:
        return "a reranker or a classifier"
    return "an embedding model" * bool("sentence-similarity" in tags or words & {"embedding", "embed"})


def kind_of_file(path: Path) -> str:
    """Empty, too, for a header that cannot be read: whatever loads it says why."""
    try:
        return other_kind(local_header(path))
    except (RedkilnError, OSError):
        return ""


def not_for_chat(name: str, kind: str, fix: str = "Choose another; `redkiln search` lists some.") -> RedkilnError:
    if kind in (_LATER_PART, _LONE_PART):
        fix = "Give the part named NAME-00001-of-0000N.gguf, with the others beside it."
    return RedkilnError(f"{name} is not a chat model, but {kind}.", fix)


def require_chat_model(model: LocalModel) -> None:
    """Before any engine starts. A damaged header is left to the load."""
    try:
        header = local_header(Path(model.path))
    except (RedkilnError, OSError):
        return
    if kind := other_kind(header):
        raise not_for_chat(model.name, kind)
    is_hopeless = model.name.startswith(OLLAMA_PREFIX) or (_ollama_quirk(header) and not _suits_triton(header))
    if is_hopeless and (obstacle := llamacpp_obstacle(header)):
        raise RedkilnError(f"{model.name} cannot be used. {obstacle}", HUB_COPY_FIX)


def require_chat_checkpoint(name: str, config: Mapping[str, Any], file_names: Collection[str]) -> None:
    """These share a chat model's `model_type`, and nothing in the converted file would tell them apart."""
    classes = str(config.get("architectures"))
    if re.search(r"For(Sequence|Token)Classification|RewardModel", classes):
        raise not_for_chat(name, "a reranker or a classifier")
    if re.search(r"(?i)eagle|dflash|medusa", classes):
        raise not_for_chat(name, "a draft head for another model")
    if {"modules.json", "config_sentence_transformers.json"} & set(file_names):
        raise not_for_chat(name, "an embedding model or a reranker")


def llamacpp_obstacle(header: Header) -> str:
    """Why llama.cpp will not load it, as far as a header tells; empty otherwise."""
    facts, parts = llamacpp_facts(), (header, *header.further_parts())
    if quirk := _ollama_quirk(header):
        return f"It is in Ollama's own layout, which llama.cpp cannot load: {quirk}."
    if header.architecture not in facts.chat_architectures:
        return f"llama.cpp does not know its architecture, {header.architecture!r}, yet."
    formats = {tensor.format for part in parts for tensor in part.tensors.values() if tensor.size is None}
    if unknown := sorted(formats - {f"type {number}" for number in facts.further_types}):
        return f"llama.cpp does not know its tensor {unknown[0]}."
    return ""


def _suits_triton(header: Header) -> bool:
    from redkiln.engine.models.reading import read_spec  # slow to import

    try:
        return bool(read_spec(header))
    except RedkilnError:
        return False


def _ollama_quirk(header: Header) -> str:
    if header.architecture in _OLLAMA_ARCHITECTURES:
        return f"it names its architecture {header.architecture!r}"
    has_text_layers = any(name.startswith("blk.") for name in header.tensors)
    if has_text_layers and any(name.startswith(_BUNDLED) for name in header.tensors):
        return "it bundles vision, audio or draft tensors with the text model"
    sections = header.hyperparameter("rope.dimension_sections")
    if isinstance(sections, list) and len(sections) == 3:
        return "it has three RoPE sections, not four"
    if any(name.endswith(".ssm_dt") for name in header.tensors):
        return "it names its recurrent tensors differently"
    if header.architecture == "gemma3" and header.hyperparameter("attention.layer_norm_rms_epsilon") is None:
        return "it leaves out a key that llama.cpp needs"
    return ""
