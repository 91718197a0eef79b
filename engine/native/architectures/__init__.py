"""One file for each architecture: it reads a header's keys, and says which parts each layer has. None imports torch."""

from collections.abc import Callable

from redkiln.engine.native.architectures import gemma3, gpt_oss, llama, qwen3moe, qwen35, qwen35moe
from redkiln.engine.native.architectures.keys import Keys
from redkiln.engine.native.spec import ModelSpec

ARCHITECTURES: dict[str, Callable[[Keys], ModelSpec]] = {
    "llama": llama.describe,
    "qwen2": llama.describe,
    "qwen3": llama.describe,
    "qwen3moe": qwen3moe.describe,
    "qwen35": qwen35.describe,
    "qwen35moe": qwen35moe.describe,
    "gpt-oss": gpt_oss.describe,
    "gemma3": gemma3.describe,
}
