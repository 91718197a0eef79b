"""A model's own chat template. It runs in a child process, so that the limits on it bind nothing else."""

import atexit
import json
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.common.start import module_command
from redkiln.engine.common.units import MIB

_LONGEST_SOURCE = MIB // 2
# Each limit on a rendering has a fixed part, and one that grows with the conversation.
_SECONDS, _MESSAGES_IN_A_SECOND = 2, 200
_OUTPUT, _OUTPUT_FACTOR = MIB, 8
_MEMORY, _MEMORY_FACTOR = 256 * MIB, 64
_MARKUP_OF_A_MESSAGE = 100
_SECONDS_TO_COMPILE = 10
_PATIENCE_S = 20
"""Past a template's own time. The sandbox cannot look at its clock inside one long call of Python's."""


class TemplateOverrun(RedkilnError):
    """As against a template's own refusal, which another form of the conversation may avoid."""

    def __init__(self, deed: object) -> None:
        super().__init__(
            f"The model's chat template {deed}, which no sound one does.", "Use another file of the model."
        )


class _Renderer:
    """One child for all templates. It starts when first needed, and again if it has ended."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        atexit.register(self._end)

    def run(self, source: str, variables: Any, seconds: float, memory: int, output: int) -> tuple[str, str]:
        task = json.dumps([source, variables, seconds, memory, output]).encode() + b"\n"
        with self._lock:
            process, line = self._running(), b""
            assert process.stdin and process.stdout
            (deadline := threading.Timer(seconds + _PATIENCE_S, process.kill)).start()
            try:
                with suppress(OSError):
                    process.stdin.write(task)
                    process.stdin.flush()
                    # Python's start-up files may print a greeting.
                    line = next((one for one in process.stdout if one.startswith(b'["') and one.endswith(b"\n")), b"")
            finally:
                deadline.cancel()
                if not line:
                    self._end()
        kind, text = json.loads(line) if line else ("overrun", "hangs or crashes the process that runs it")
        if kind == "overrun":
            raise TemplateOverrun(text)
        return kind, text

    def _running(self) -> subprocess.Popen[bytes]:
        if not self._process or self._process.poll() is not None:
            self._end()
            self._process = subprocess.Popen(
                module_command("redkiln.engine.text.rendering"),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                start_new_session=sys.platform != "win32",  # Ctrl+C is for the parent
            )
        return self._process

    def _end(self) -> None:
        if self._process:
            with suppress(OSError), self._process as process:
                process.kill()
        self._process = None


_renderer = _Renderer()


class ChatTemplate:
    def __init__(self, source: str, bos_token: str, eos_token: str) -> None:
        self.source, self._tokens = source, {"bos_token": bos_token, "eos_token": eos_token}
        if len(source) > _LONGEST_SOURCE:
            raise TemplateOverrun(f"has over {_LONGEST_SOURCE:,} characters")
        kind, text = _renderer.run(source, None, _SECONDS_TO_COMPILE, _MEMORY, 0)
        if kind == "error":
            raise RedkilnError(f"The model's chat template cannot be read: {text}.")

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        opens_reply: bool = True,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        given = {**self._tokens, **(variables or {}), "messages": list(messages), "add_generation_prompt": opens_reply}
        length = len(json.dumps(given, ensure_ascii=False)) + _MARKUP_OF_A_MESSAGE * len(messages)
        # Gemma 4's template looks back from each message, so its time grows as the square.
        seconds = _SECONDS + (len(messages) / _MESSAGES_IN_A_SECOND) ** 2
        limits = seconds, _MEMORY + _MEMORY_FACTOR * length, _OUTPUT + _OUTPUT_FACTOR * length
        kind, text = _renderer.run(self.source, given, *limits)
        if kind == "error":
            raise RedkilnError(f"The model's chat template refused this conversation: {text}")
        return text
