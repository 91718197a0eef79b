"""What conversion accepts. Light to import, so that it can be asked before the weights are downloaded."""

from typing import Any

from redkiln.engine.errors import RedkilnError

USE_A_GGUF = "Look for a GGUF of this model."
QUANTS = (
    *("F32", "F16", "BF16", "Q8_0", "Q6_K", "Q5_K_M", "Q5_K_S", "Q5_1", "Q5_0"),
    *("Q4_K_M", "Q4_K_S", "Q4_1", "Q4_0", "Q3_K_L", "Q3_K_M", "Q3_K_S", "Q2_K", "IQ4_NL", "IQ4_XS"),
)


def check_convertible(config: dict[str, Any]) -> None:
    """`config` is the checkpoint's config.json."""
    if (kind := config.get("model_type")) not in ("llama", "mistral"):
        raise RedkilnError(f"redkiln converts Llama-family checkpoints, and this one is {kind!r}.", USE_A_GGUF)
    for key, plain in (("quantization_config", None), ("sliding_window", None), ("hidden_act", "silu")):
        if config.get(key, plain) != plain:
            raise RedkilnError(f"Cannot convert a checkpoint with {key} = {config[key]!r}.", USE_A_GGUF)
