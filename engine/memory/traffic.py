"""What one token costs a model, worked out from its header."""

import math
from dataclasses import dataclass

from redkiln.engine.gguf.header import Header


@dataclass(frozen=True)
class Traffic:
    weight_bytes: int
    """Read for each token: of a mixture's experts only the chosen ones, and of an embedding only if it is tied."""
    operations: int
    """Multiplications by the layers' weights for each token."""
    attention_operations: int
    """Further multiplications for each token that comes before."""


def token_traffic(header: Header) -> Traffic:
    tensors = {name: one for part in (header, *header.further_parts()) for name, one in part.tensors.items()}
    experts, used = header.hyperparameter("expert_count"), header.hyperparameter("expert_used_count")
    expert_share = used / experts if isinstance(experts, int) and isinstance(used, int) and experts else 1
    head = "output.weight" if "output.weight" in tensors else "token_embd.weight"
    shares = {name: expert_share if "_exps" in name else 1 for name in tensors if name.startswith("blk.")}
    attention_outputs = (one for name, one in tensors.items() if name.endswith(".attn_output.weight"))
    return Traffic(
        weight_bytes=int(
            sum((tensors[name].size or 0) * share for name, share in (shares | {head: 1}).items() if name in tensors)
        ),
        operations=int(sum(math.prod(tensors[name].shape) * share for name, share in shares.items())),
        attention_operations=sum(2 * one.shape[-1] for one in attention_outputs),
    )
