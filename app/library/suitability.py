"""Whether a GGUF is a chat model, and whether llama.cpp loads it, from its header alone."""

from functools import cache
from importlib.resources import files
from pathlib import Path

import msgspec

from redkiln.app.library.headers import local_header
from redkiln.app.library.known import Known
from redkiln.engine.errors import RedkilnError
from redkiln.engine.files.header import Header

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
_BUNDLED = ("v.", "a.", "mm.", "mtp.")
HUB_COPY_FIX = "Get the same model from the Hub, where its files are made for llama.cpp."


class LlamaCpp(msgspec.Struct, frozen=True):
    binding: str
    further_types: list[int]
    chat_architectures: list[str]
    not_for_chat: dict[str, list[str]]


@cache
def llamacpp_facts() -> LlamaCpp:
    return msgspec.toml.decode(files("redkiln.app.library").joinpath("llamacpp.toml").read_bytes(), type=LlamaCpp)


def other_kind(header: Header) -> str:
    """What the file is, if it is not a language model to chat with."""
    kinds = (kind for kind, names in llamacpp_facts().not_for_chat.items() if header.architecture in names)
    if kind := _TYPES.get(str(header.metadata.get("general.type"))) or next(kinds, ""):
        return kind
    if header.hyperparameter("pooling_type") or header.hyperparameter("attention.causal") is False:
        return "an embedding model"
    if header.metadata.get("split.no"):
        return "a later part of a split model"
    if "tokenizer.ggml.model" not in header.metadata:
        return "a file with no tokenizer"
    return "" if any(part.tensors for part in (header, *header.further_parts())) else "a vocabulary with no weights"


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


def require_loadable(model: Known) -> None:
    header = local_header(Path(model.path))
    if kind := other_kind(header):
        raise RedkilnError(f"{model.name} is not a chat model, but {kind}.", "Choose another.")
    if obstacle := llamacpp_obstacle(header):
        raise RedkilnError(f"{model.name} cannot be used. {obstacle}", HUB_COPY_FIX)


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
