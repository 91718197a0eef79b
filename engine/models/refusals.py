"""Why the Triton engine does not take a model."""

from redkiln.engine.common.errors import EngineFailure, RedkilnError


class Unsupported(RedkilnError):
    def __init__(self, lack: str, fix: str = "Use --set engine=llamacpp, or engine=auto.") -> None:
        super().__init__(f"The Triton engine {lack}.", fix)
        self.lack = lack


class FailedSelfCheck(Unsupported, EngineFailure):
    pass
