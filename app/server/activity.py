"""What is shown of the latest requests: figures only, and never a word of a prompt or a reply."""

import time
from dataclasses import dataclass, field

from redkiln.app.common.display import one_line, rate
from redkiln.engine.api.events import Event, Finished, Fragment, Progress

COLUMNS = ("Time", "Client", "Route", "State", "Prompt", "Cached", "Prefill", "Reply", "Decode")
_ENDINGS = {"max_tokens": "at its limit", "context_full": "context full", "cancelled": "cancelled"}


@dataclass
class Served:
    client: str
    route: str
    model: str = ""
    state: str = "waiting"
    started: float = field(default_factory=time.time)
    generated_tokens: int = 0
    decode_tps: float | None = None
    finished: Finished | None = None

    def note(self, event: Event) -> None:
        if isinstance(event, Progress):
            self.state = f"reading {event.done / event.total:.0%}" if is_reading(event) else "loading"
        elif isinstance(event, Fragment | Finished):
            self.state, self.generated_tokens, self.decode_tps = "writing", event.generated_tokens, event.decode_tps
        if isinstance(event, Finished):
            self.state, self.finished = _ENDINGS.get(event.stop_reason, "done"), event

    def cells(self) -> tuple[str, ...]:
        prompt = ("", "", "")
        if done := self.finished:
            share = done.cached_tokens / max(done.prompt_tokens, 1)
            prompt = f"{done.prompt_tokens:,}", f"{int(100 * share)}%", rate(done.prefill_tps)
        reply = (f"{self.generated_tokens:,}", rate(self.decode_tps)) if self.generated_tokens else ("", "")
        at = time.strftime("%H:%M:%S", time.localtime(self.started))
        return at, self.client, self.route, self.state, *prompt, *reply


def is_reading(event: Event) -> bool:
    """Whether the engine has accepted the prompt."""
    return isinstance(event, Progress) and event.unit == "tokens" and event.total > 0


def client_name(user_agent: str) -> str:
    return one_line(user_agent.partition("/")[0])[:16] or "unnamed"
