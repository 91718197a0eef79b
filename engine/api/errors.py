"""The refusals that a client of the engine has to tell from all others, since it can change its prompt."""

from redkiln.engine.common.errors import RedkilnError, too_long


class PromptTooLong(RedkilnError):
    def __init__(self, prompt_tokens: int, context: int, wording: RedkilnError | None = None) -> None:
        """Of a huge prompt, `prompt_tokens` is only as many as were counted."""
        wording = wording or too_long(prompt_tokens, context)
        super().__init__(wording.cause, wording.fix)
        self.prompt_tokens, self.context = prompt_tokens, context


class NoVision(RedkilnError):
    """The model cannot read images, or not as it is set up. Text still works."""
