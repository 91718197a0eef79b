"""Gives each request the cached sequence that saves it most. Those that are not in use wait in RAM."""

import psutil

from redkiln.engine.api.backend import Model
from redkiln.engine.common.units import GIB
from redkiln.engine.generation.sequence import Sequence, shared_prefix
from redkiln.engine.text.prompt import Prompt

_MOST_SEQUENCES = 16
_USUAL_BUDGET, _SHARE_OF_FREE_RAM = 8 * GIB, 3
_WORTH_RESTORING = 16
"""A parked sequence is copied back for a sixteenth of its tokens or more. Fewer are as quickly read again."""


class Scheduler:
    """One request decodes at a time: for one person, cached conversations matter more than batching."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._settled: dict[Sequence, int] = {}
        """The least recently used first, each with the part of its last prompt that a next turn repeats."""
        self._scratch = Sequence(model, looks_up=False)
        """Timed text runs on past its end and loops, which would flatter lookup."""

    def sequence_for(self, prompt: Prompt) -> Sequence:
        """On the device. It holds a start of the prompt, and perhaps more that the caller rewinds."""
        shared = {one: shared_prefix(one.tokens, prompt.token_ids) for one in self._settled}
        # A next turn or a regenerate goes on in place. Any other request leaves the conversation as it was.
        goes_on = {one: count >= min(self._settled[one], len(one.tokens)) for one, count in shared.items()}
        useful = [
            one
            for one, count in shared.items()
            if count and (goes_on[one] or one.is_resident or one.reachable(count) * _WORTH_RESTORING >= len(one.tokens))
        ]
        best = max(useful, key=lambda one: (one.reachable(shared[one]), goes_on[one], one.is_resident), default=None)
        sequence = best or Sequence(self.model)
        if best and not goes_on[best] and best.parked_bytes <= self._budget():
            self._make_room(sparing=best)
            sequence = best.fork()
        self._switch_to(sequence)
        self._settled[sequence] = len(prompt.token_ids) if prompt.settled is None else prompt.settled
        return sequence

    def scratch(self) -> Sequence:
        """On the device, for measurements. It keeps its tokens only until a conversation needs the place."""
        self._switch_to(self._scratch)
        return self._scratch

    def _switch_to(self, sequence: Sequence) -> None:
        self._settled.pop(sequence, None)
        if not sequence.is_resident:
            self._scratch.reset()
            self._make_room()
            sequence.activate()
        self._make_room()

    def _make_room(self, sparing: Sequence | None = None) -> None:
        """Forget the least recently used, until the rest fit in RAM once they are all parked."""
        sizes = {one: one.parked_bytes for one in self._settled if one.tokens}
        budget = self._budget()
        too_large = [one for one, size in sizes.items() if size > budget]
        for one in dict.fromkeys([*too_large, *sizes]):
            if one is not sparing and (sum(sizes.values()) > budget or len(sizes) >= _MOST_SEQUENCES):
                one.reset()
                del sizes[one]
        self._settled = {one: self._settled[one] for one in sizes}

    def _budget(self) -> int:
        settings, plan = self.model.settings, self.model.loaded.memory_plan
        if settings.cache_ram:
            return settings.cache_ram
        parked = sum(one.parked_bytes for one in self._settled if not one.is_resident)
        limits = [_USUAL_BUDGET, (psutil.virtual_memory().available + parked) // _SHARE_OF_FREE_RAM]
        if settings.ram_budget and plan:
            limits.append(settings.ram_budget - plan.host - (0 if settings.gpu_layers else plan.total))
        return min(limits)
