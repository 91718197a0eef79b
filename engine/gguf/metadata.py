"""What a model's metadata says beside its shapes: Ollama's names for keys, and the tokens that it must never write."""

import re
from typing import Any

from redkiln.engine.gguf.header import SUPPRESS_TOKENS, Header

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
"""The chat template of a file that has none."""
_OLLAMA_NAMES = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.extrapolation_factor": "rope.scaling.yarn_ext_factor",
}
_SPECIAL_TOKEN = r"(bos|eos|eot|eom|unknown|seperator|padding|cls|mask|prefix|suffix|middle|fim_[a-z]+)"
_NOT_FOR_THE_NETWORK = (
    # Who made it, and from what.
    r"general\.(type|architecture|name|author|version|organization|finetune|basename|description|quantized_by)",
    r"general\.(size_label|parameter_count|url|doi|uuid|repo_url|tags|languages|datasets)",
    r"general\.(license|source|base_model|dataset)(\..+)?",
    r"(quantize\.imatrix|mradermacher)\..+",
    # How it is stored. `prec_a4` forbids 4-bit activations, which no kernel of ours has.
    r"general\.(alignment|file_type|quantization_version|tensor_extra\.(name|prec_a4))",
    r"split\.(no|count|tensors\.count)",
    # Sampling and the tokenizer, which both engines share.
    r"general\.sampling\.(sequence|top_[kp]|min_p|temp|xtc_[a-z]+|penalty_(last_n|repeat)|mirostat(_tau|_eta)?)",
    r"tokenizer\.(chat_templates?|chat_template\..+|huggingface\.json)",
    r"tokenizer\.ggml\.(model|pre|tokens|token_type|token_type_count|scores|merges|precompiled_charsmap)",
    r"tokenizer\.ggml\.(add_space_prefix|remove_extra_whitespaces|clean_spaces|dna_auto_tags|suppress_tokens)",
    r"tokenizer\.ggml\.(normalizer\.(nfc|lowercase|strip_accents)|metaspace\.prepend_scheme)",
    rf"tokenizer\.ggml\.({_SPECIAL_TOKEN}_token_ids?|add_({_SPECIAL_TOKEN}|sep)_token)",
)
_IS_NOT_FOR_THE_NETWORK = re.compile("|".join(_NOT_FOR_THE_NETWORK))


def network_keys(header: Header) -> dict[str, Any]:
    """Every key that is not known to leave the logits alone, under llama.cpp's name for it."""
    theirs = {f"{header.architecture}.{name}" for name in _OLLAMA_NAMES}
    kept = {key: value for key, value in header.metadata.items() if not _IS_NOT_FOR_THE_NETWORK.fullmatch(key)}
    return {key: value for key, value in kept.items() if key not in theirs} | renamed_from_ollama(header)


def renamed_from_ollama(header: Header) -> dict[str, float]:
    """llama.cpp does not know Ollama's names, and would take its own defaults for these values."""
    return {
        f"{header.architecture}.{usual}": float(value)
        for theirs, usual in _OLLAMA_NAMES.items()
        if isinstance(value := header.hyperparameter(theirs), int | float) and header.hyperparameter(usual) is None
    }


def suppressed_tokens(header: Header, vocabulary_size: int) -> list[int]:
    """Such as the markers of images and sound, which a model can come to write but must not."""
    listed = header.metadata.get(SUPPRESS_TOKENS)
    return [token for token in listed if token in range(vocabulary_size)] if isinstance(listed, list) else []
