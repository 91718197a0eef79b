"""The jobs that are about a prompt: a chat's reply, a raw completion, and a count of tokens."""

import threading
from dataclasses import replace
from functools import cache

from redkiln.engine.api.errors import PromptTooLong
from redkiln.engine.api.messages import Completion, Message, Request
from redkiln.engine.api.tokenizer import Vocabulary
from redkiln.engine.common.errors import RedkilnError, no_room_for
from redkiln.engine.generation.constraints import Constraints, GrammarConstraint
from redkiln.engine.generation.reply import stream_reply
from redkiln.engine.generation.scheduler import Scheduler
from redkiln.engine.text.prompt import Prompt, PromptBuilder
from redkiln.engine.text.window import Fitted, never_dropped, turns_to_drop, without_oldest
from redkiln.engine.worker.messages import Counted
from redkiln.engine.worker.serving import Send

_QUICKLY_TOKENISED = 1_000_000
"""Characters. Up to here a prompt that is too long is refused with its exact number of tokens."""
_RETYPED_TOKENS = 32


class Replies:
    def __init__(self, scheduler: Scheduler, tokenizer: Vocabulary, prompts: PromptBuilder) -> None:
        self._scheduler, self._tokenizer, self._prompts = scheduler, tokenizer, prompts
        self._constraints = Constraints(prompts.encoder, scheduler.model.vocabulary_size)

    @property
    def _context(self) -> int:
        return self._scheduler.model.context

    def count(self, job: Request | Completion) -> Counted:
        prompt = self._chat_prompt(job)[0] if isinstance(job, Request) else self._raw_prompt(job)
        return Counted(len(prompt.token_ids), self._context)

    def chat(self, job: Request, send: Send, cancel: threading.Event) -> None:
        prompt, dropped = self._chat_prompt(job)
        self._check_room(prompt)
        assert prompt.form
        named, constraint = job.named_tool, None
        must_call = job.tool_choice == "required" or bool(named)
        is_forced = must_call or job.constraint is not None
        form = replace(prompt.form, is_forced=is_forced, parallel=job.parallel_calls and not named)
        if is_forced:
            schema, tools = None if must_call else job.constraint, [named] if named else form.tools
            constraint = self._constraints.for_reply(form, schema, tools)
        if dropped is not None:
            send(Fitted(len(prompt.token_ids), self._context, dropped))
        self._reply(replace(prompt, form=form), job, constraint, send, cancel)

    def complete(self, job: Completion, send: Send, cancel: threading.Event) -> None:
        self._check_room(prompt := self._raw_prompt(job))
        constraint = None if job.constraint is None else self._constraints.for_reply(None, job.constraint, ())
        self._reply(prompt, job, constraint, send, cancel)

    def _reply(
        self,
        prompt: Prompt,
        job: Request | Completion,
        constraint: GrammarConstraint | None,
        send: Send,
        cancel: threading.Event,
    ) -> None:
        sequence = self._scheduler.sequence_for(prompt)
        for event in stream_reply(
            sequence, self._tokenizer, prompt, job.sampling, cancel, False, constraint, job.logprobs
        ):
            send(event)

    def _chat_prompt(self, job: Request) -> tuple[Prompt, int | None]:
        tools = () if job.tool_choice == "none" else job.tools

        @cache
        def built(*turns: Message) -> Prompt:
            return self._prompts.build(turns, job.reasoning, tools, job.begun)

        context, dropped = self._context, job.dropped_turns
        least = job.messages if dropped is None else never_dropped(job.messages)
        characters = sum(
            len(turn.text) + len(turn.reasoning) + sum(len(call.arguments) for call in turn.tool_calls)
            for turn in least
        )
        if characters > _QUICKLY_TOKENISED and self._prompts.far_exceeds(least, job.reasoning, context, tools):
            raise self._far_too_long(characters)
        if dropped is not None:
            dropped = turns_to_drop(
                job.messages, dropped, lambda turns: len(built(*turns).token_ids), context, job.sampling.max_tokens
            )
        return built(*without_oldest(job.messages, dropped or 0)), dropped

    def _raw_prompt(self, job: Completion) -> Prompt:
        if isinstance(job.prompt, str):
            text = job.prompt + (job.suffix or "")
            if len(text) > _QUICKLY_TOKENISED and self._prompts.text_far_exceeds(text, self._context):
                raise self._far_too_long(len(text))
            is_plain = job.suffix is None
            token_ids = (
                self._prompts.encoder.encode(text) if is_plain else self._prompts.infill(job.prompt, job.suffix or "")
            )
        else:
            token_ids, size = list(job.prompt), self._scheduler.model.vocabulary_size
            if strangers := [token for token in token_ids if not 0 <= token < size]:
                raise RedkilnError(f"The prompt has the token {strangers[0]}, but this model's are 0 to {size - 1}.")
        # An editor's next completion differs just before its cursor. It then reuses this sequence, and evicts no chat.
        cursor = len(token_ids) if job.suffix is None else token_ids.index(self._tokenizer.infill_tokens[1])
        return Prompt(token_ids, settled=max(cursor - _RETYPED_TOKENS, 0))

    def _check_room(self, prompt: Prompt) -> None:
        if not prompt.token_ids:
            raise RedkilnError("The prompt is empty.", "Give the model some text to go on from.")
        if len(prompt.token_ids) >= self._context:
            raise PromptTooLong(len(prompt.token_ids), self._context)

    def _far_too_long(self, characters: int) -> PromptTooLong:
        return PromptTooLong(2 * self._context, self._context, no_room_for(f"{characters:,} characters", self._context))
