"""How long a tier should take, from one short run and the model's shape."""

from dataclasses import dataclass

from redkiln.app.rates.tiers import CLEAN_RUNS, GENERATED_TOKENS
from redkiln.engine.api.events import Finished
from redkiln.engine.memory.traffic import Traffic

# Attention reaches less of a machine's peak than the matrix products do.
_ATTENTION_COST_ON_GPU, _ATTENTION_COST_ON_CPU = 1.5, 4.0


@dataclass(frozen=True)
class Forecast:
    traffic: Traffic
    cache_bytes_per_token: float
    on_gpu: bool
    known: Finished

    def tier_s(self, prompt_tokens: int) -> float:
        known = self.known
        prefill_tps = (
            (known.prefill_tps or 1) * self._prefill_work(known.prompt_tokens) / self._prefill_work(prompt_tokens)
        )
        decode_tps = (known.decode_tps or 1) * self._decode_work(known.prompt_tokens) / self._decode_work(prompt_tokens)
        return CLEAN_RUNS * (prompt_tokens / prefill_tps + GENERATED_TOKENS / decode_tps)

    @property
    def _attention_cost(self) -> float:
        return _ATTENTION_COST_ON_GPU if self.on_gpu else _ATTENTION_COST_ON_CPU

    def _prefill_work(self, tokens: int) -> float:
        return self.traffic.operations + self._attention_cost * self.traffic.attention_operations * tokens / 2 + 1

    def _decode_work(self, tokens: int) -> float:
        return self.traffic.weight_bytes + self._attention_cost * self.cache_bytes_per_token * tokens + 1
