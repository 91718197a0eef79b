"""A Hugging Face tokenizer, as GGUF metadata."""

import re
from pathlib import Path
from typing import Any

from gguf import TokenType

from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.common.user_files import read_text
from redkiln.engine.convert.convertible import USE_A_GGUF, read_json

# llama.cpp builds text splitters in and knows them by name; a checkpoint spells its own out.
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_SPLITTERS = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_WORDS + r"\p{N}{1,3}" + _REST,): "llama-bpe",
    (_WORDS + r"\p{N}" + _REST,): "qwen2",
}


def tokenizer_metadata(folder: Path, config: dict[str, Any]) -> dict[str, Any]:
    tokenizer = read_json(folder / "tokenizer.json")
    options = read_json(folder / "tokenizer_config.json", required=False)
    model = tokenizer["model"]
    if model.get("type", "BPE") != "BPE":
        raise RedkilnError(f"Cannot convert a {model['type']} tokenizer.", USE_A_GGUF)
    tokens, kinds = _token_table(tokenizer, options, config["vocab_size"])
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    values: dict[str, Any] = {"tokens": tokens, "token_type": kinds}
    if model.get("byte_fallback"):
        values |= {"model": "llama", "scores": _merge_scores(tokens, merges)}
        values["add_space_prefix"] = options.get("add_prefix_space") is not False
    else:
        values |= {"model": "gpt2", "pre": _splitter_name(tokenizer), "merges": [" ".join(pair) for pair in merges]}
        values |= _normalisation(tokenizer)
    values["add_bos_token"] = bool(options.get("add_bos_token", _prepends_token(tokenizer)))
    values |= _special_ids(tokens, options, config, read_json(folder / "generation_config.json", required=False))
    metadata = {f"tokenizer.ggml.{key}": value for key, value in values.items()}
    if template := _chat_template(folder, options):
        metadata["tokenizer.chat_template"] = template
    return metadata


def _token_table(tokenizer: dict[str, Any], options: dict[str, Any], size: int) -> tuple[list[str], list[int]]:
    entries = {index: (text, TokenType.NORMAL) for text, index in tokenizer["model"]["vocab"].items()}
    if tokenizer["model"].get("byte_fallback"):
        entries |= {i: (text, TokenType.BYTE) for i, (text, _) in entries.items() if re.fullmatch("<0x..>", text)}
    # Some checkpoints list their later tokens in tokenizer_config.json alone.
    configured = [added | {"id": int(index)} for index, added in options.get("added_tokens_decoder", {}).items()]
    for added in (*configured, *tokenizer.get("added_tokens", ())):
        entries[added["id"]] = (added["content"], TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED)
    if max(entries) >= size:
        raise RedkilnError(f"The tokenizer has {max(entries) + 1:,} tokens, but the model only {size:,}.")
    table = [entries.get(index, (f"[PAD{index}]", TokenType.UNUSED)) for index in range(size)]
    return [text for text, _ in table], [int(kind) for _, kind in table]


def _merge_scores(tokens: list[str], merges: list[list[str]]) -> list[float]:
    """SentencePiece merges the best-scoring pair first, so an earlier merge gets a higher score."""
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
    return [-float(ranks.get(text, len(merges))) for text in tokens]


def _splitter_name(tokenizer: dict[str, Any]) -> str:
    splitter = tokenizer.get("pre_tokenizer") or {"type": "none"}
    steps = tuple(
        step.get("pattern", {}).get("Regex", step["type"])
        for step in splitter.get("pretokenizers", [splitter])
        if step.get("use_regex", True)
    )
    if steps not in _SPLITTERS:
        raise RedkilnError(
            "This checkpoint splits text in a way that redkiln cannot convert; a guess would garble prompts.",
            USE_A_GGUF,
        )
    return _SPLITTERS[steps]


def _normalisation(tokenizer: dict[str, Any]) -> dict[str, bool]:
    normaliser = tokenizer.get("normalizer") or {"normalizers": []}
    steps = {step["type"] for step in normaliser.get("normalizers", [normaliser])}
    if others := steps - {"NFC"}:
        raise RedkilnError(f"Cannot convert a tokenizer that normalises text with {min(others)}.", USE_A_GGUF)
    return {"normalizer.nfc": True} if steps else {}


def _prepends_token(tokenizer: dict[str, Any]) -> bool:
    processor = tokenizer.get("post_processor") or {}
    return any("SpecialToken" in step.get("single", [{}])[0] for step in processor.get("processors", [processor]))


def _special_ids(tokens: list[str], options: dict[str, Any], *configs: dict[str, Any]) -> dict[str, int]:
    def declared(role: str) -> list[int]:
        token = options.get(f"{role}_token")
        text = token["content"] if isinstance(token, dict) else token
        found = [tokens.index(text)] if text in tokens else []
        for config in configs:
            ids = config.get(f"{role}_token_id")
            found += ids if isinstance(ids, list) else [ids] if isinstance(ids, int) else []
        return [index for index in dict.fromkeys(found) if 0 <= index < len(tokens)]

    # GGUF has three slots for tokens that end a turn.
    slots = {"bos": ["bos"], "unk": ["unknown"], "eos": ["eos", "eot", "eom"]}
    return {
        f"{slot}_token_id": token
        for role, names in slots.items()
        for slot, token in zip(names, declared(role), strict=False)
    }


def _chat_template(folder: Path, options: dict[str, Any]) -> str | None:
    if (separate := folder / "chat_template.jinja").exists():
        return read_text(separate)
    template = options.get("chat_template")
    if isinstance(template, list):
        return next((entry["template"] for entry in template if entry["name"] == "default"), None)
    return template
