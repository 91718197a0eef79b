"""The model's tokenizer, for both engines: llama.cpp with only the vocabulary loaded."""

import ctypes
import unicodedata
from collections.abc import Collection
from pathlib import Path

from redkiln.engine.api.tokenizer import SpecialToken
from redkiln.engine.backends.llamacpp.library import llama, load_model
from redkiln.engine.backends.llamacpp.long_runs import cut_long_runs


class Tokenizer:
    def __init__(self, path: Path, also_ending: Collection[int] = ()) -> None:
        """`also_ending` are end-of-turn tokens that llama.cpp does not know of."""
        self._also_ending = frozenset(also_ending)
        parameters = llama.llama_model_default_params()
        parameters.vocab_only = True
        parameters.n_gpu_layers = 0
        self._model = load_model(path, parameters)
        self._vocabulary = llama.llama_model_get_vocab(self._model)
        self.size: int = llama.llama_vocab_n_tokens(self._vocabulary)
        self.bos: int = llama.llama_vocab_bos(self._vocabulary)
        self.eos: int = llama.llama_vocab_eos(self._vocabulary)
        self.adds_bos: bool = self.bos >= 0 and llama.llama_vocab_get_add_bos(self._vocabulary)
        template = llama.llama_model_chat_template(self._model, None)
        self.chat_template: str | None = template.decode(errors="replace") if template else None
        flag = ctypes.create_string_buffer(8)
        llama.llama_model_meta_val_str(self._model, b"tokenizer.ggml.normalizer.nfc", flag, len(flag))
        self._composes = flag.value == b"true"  # llama.cpp itself leaves this normalisation out
        self._splits_by_regex = llama.llama_vocab_type(self._vocabulary) == llama.LLAMA_VOCAB_TYPE_BPE
        self.specials = self._find_specials()
        infill = llama.llama_vocab_fim_pre, llama.llama_vocab_fim_suf, llama.llama_vocab_fim_mid
        markers: tuple[int, ...] = tuple(find(self._vocabulary) for find in infill)
        self.infill_tokens = markers if min(markers) >= 0 else ()

    def close(self) -> None:
        llama.llama_model_free(self._model)

    def encode(self, text: str, parse_special: bool = False) -> list[int]:
        text = unicodedata.normalize("NFC", text) if self._composes else text
        parts = cut_long_runs(text) if self._splits_by_regex else [text]
        return [token for part in parts for token in self._tokenise(part.encode(errors="replace"), parse_special)]

    def _tokenise(self, data: bytes, parse_special: bool) -> list[int]:
        # At worst a byte becomes three tokens: a space, spelled as U+2581 in byte tokens.
        ids = (llama.llama_token * (3 * len(data) + 8))()
        count = llama.llama_tokenize(self._vocabulary, data, len(data), ids, len(ids), False, parse_special)
        return list(ids[:count])

    def piece(self, token: int) -> bytes:
        """The bytes that `token` adds to a reply, which may be part of a character."""
        buffer = ctypes.create_string_buffer(64)
        while (size := llama.llama_token_to_piece(self._vocabulary, token, buffer, len(buffer), 0, True)) < 0:
            buffer = ctypes.create_string_buffer(-size)
        return buffer.raw[:size]

    def spelling(self, token: int) -> str:
        return llama.llama_vocab_get_text(self._vocabulary, token).decode(errors="replace") if token >= 0 else ""

    def ends_turn(self, token: int) -> bool:
        return token in self._also_ending or bool(llama.llama_vocab_is_eog(self._vocabulary, token))

    def _find_specials(self) -> dict[str, SpecialToken]:
        control = llama.LLAMA_TOKEN_ATTR_CONTROL | llama.LLAMA_TOKEN_ATTR_UNKNOWN
        specials = {}
        for token in range(self.size):
            flags = llama.llama_vocab_get_attr(self._vocabulary, token)
            if not flags & (control | llama.LLAMA_TOKEN_ATTR_USER_DEFINED):
                continue
            # Some vocabularies list runs of spaces or single characters as user-defined: those are ordinary text.
            if len((text := self.spelling(token)).strip()) > 1:
                specials[text] = SpecialToken(
                    token,
                    always_parsed=not flags & control,
                    strips_left=bool(flags & llama.LLAMA_TOKEN_ATTR_LSTRIP),
                    strips_right=bool(flags & llama.LLAMA_TOKEN_ATTR_RSTRIP),
                )
        return specials
