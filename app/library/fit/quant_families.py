"""Which files on this PC are quants of one model."""

import re
from contextlib import suppress
from pathlib import Path

from redkiln.app.library.local.headers import local_header
from redkiln.app.library.local.inventory import Entry, take_stock
from redkiln.app.library.local.naming import QUANT_SUFFIX, SPLIT_SUFFIX, quant_inside, quant_of
from redkiln.app.library.local.store import LocalModel, spellings
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.gguf.header import Header
from redkiln.engine.gguf.parts import joined, tensor_files

_SHAPE_KEYS = {
    "embedding_length": "width",
    "feed_forward_length": "feed-forward size",
    "attention.head_count": "number of heads",
    "expert_count": "number of experts",
}
_PACKAGING_WORDS = frozenset({"gguf", "awq", "gptq", "qat", "i1", "imat", "ud", "mtp"})


def family_of(name: str) -> str:
    """A model's or a file's name without its owner, its quant and its punctuation."""
    stem = SPLIT_SUFFIX.sub("", name.rpartition("/")[2])
    words = re.split(r"[\W_]+", QUANT_SUFFIX.sub("", stem).lower())
    return "".join(word for word in words if word not in _PACKAGING_WORDS)


def quant_title(name: str, header: Header) -> str:
    return quant_of(SPLIT_SUFFIX.sub("", name)) or quant_inside([header, *header.further_parts()])


def difference(one: LocalModel, other: LocalModel) -> str:
    """Why the two are not one model; empty if they are."""
    first, second = (local_header(Path(model.path)) for model in (one, other))
    for what, fact in _facts(first).items():
        if fact != (others := _facts(second)[what]):
            return f"the {what} is {fact} in one and {others} in the other"
    if family_of(one.name) != family_of(other.name) and not _share_norms(first, second):
        return "they have one shape but other weights, as a fine-tune has"
    return ""


def quants_beside(model: LocalModel) -> list[Entry]:
    """Those that are named as it is, or that name one model in their headers. It is among them. The largest first."""
    found, own_title = [], _title_inside(model)
    for entry in _usable():
        with suppress(RedkilnError, OSError):  # the list of models says what is wrong with it
            other = as_model(entry)
            is_named = family_of(other.name) == family_of(model.name) or (
                own_title and own_title == _title_inside(other)
            )
            found += [entry] if is_named and not difference(model, other) else []
    return found


def quants_named(wanted: str) -> list[Entry]:
    """Those that a name with no quant stands for. The largest first."""
    if quant_of(SPLIT_SUFFIX.sub("", wanted)):
        return []
    return [
        entry
        for entry in _usable()
        if wanted.lower() in spellings(entry.model.name.lower())
        or ("/" not in wanted and family_of(wanted) == family_of(entry.model.name))
    ]


def as_model(entry: Entry) -> LocalModel:
    return LocalModel(entry.model.name, entry.model.path, entry.model.bytes, entry.revision)


def _usable() -> list[Entry]:
    entries = (one for one in take_stock().entries if one.can_chat_now)
    by_spec = {one.spec: one for one in sorted(entries, key=lambda one: one.is_ours)}  # a name finds our copy
    return sorted(by_spec.values(), key=lambda entry: -entry.model.bytes)


def _title_inside(model: LocalModel) -> str:
    return family_of(str(local_header(Path(model.path)).metadata.get("general.name", "")))


def _facts(header: Header) -> dict[str, object]:
    layers = header.hyperparameter("block_count", 0) - header.hyperparameter("nextn_predict_layers", 0)
    return {
        "architecture": header.architecture,
        "number of layers": layers,
        **{title: header.hyperparameter(key, 0) for key, title in _SHAPE_KEYS.items()},
        "size of the vocabulary": len(header.metadata.get("tokenizer.ggml.tokens", ())),
        "kind of vocabulary": header.metadata.get("tokenizer.ggml.model"),
    }


def _share_norms(first: Header, second: Header) -> bool:
    """Quantising leaves the norms' weights as they were, and training does not."""
    names = [name for name in joined(first).tensors if name.endswith("norm.weight") and name in joined(second).tensors]
    return bool(names) and all(_bytes_of(first, name) == _bytes_of(second, name) for name in names[:8])


def _bytes_of(header: Header, name: str) -> bytes:
    tensor = joined(header).tensors[name]
    with tensor_files(header)[name].open("rb") as file:
        file.seek(tensor.offset)
        return file.read(min(tensor.size or 0, 2**20))
