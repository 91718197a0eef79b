"""The architectures that the Triton engine runs. Each reads a header's keys, and says which parts its layers have."""

from collections.abc import Callable

from redkiln.engine.models import (
    deepseek2,
    gemma3,
    gemma4,
    gpt_oss,
    granitemoe,
    llama,
    mistral3,
    qwen3moe,
    qwen3next,
    qwen4exp,
    qwen35,
    qwen35moe,
)
from redkiln.engine.models.keys import Keys
from redkiln.engine.models.spec import ModelSpec

ARCHITECTURES: dict[str, Callable[[Keys], ModelSpec]] = {
    "llama": llama.describe,
    "qwen2": llama.describe,
    "qwen3": llama.describe,
    "qwen3moe": qwen3moe.describe,
    "qwen35": qwen35.describe,
    "qwen35moe": qwen35moe.describe,
    "gpt-oss": gpt_oss.describe,
    "gemma3": gemma3.describe,
    "gemma4": gemma4.describe,
    "granitemoe": granitemoe.describe,
    "mistral3": mistral3.describe,
    "qwen3next": qwen3next.describe,
    "qwen4exp": qwen4exp.describe,
    "deepseek2": deepseek2.describe,
}
