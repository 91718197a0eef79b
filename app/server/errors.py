"""A refusal or a failure, as each dialect spells it."""

from typing import Any

import msgspec
from starlette.responses import Response

from redkiln.engine.api.errors import PromptTooLong
from redkiln.engine.common.errors import EngineFailure, RedkilnError, from_os_error

Json = dict[str, Any]
_RETRY_AFTER_S = 5
_KINDS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.message, self.code, self.param = status, message, code, param
        self.kind = _KINDS.get(status, "invalid_request_error")

    def for_openai(self) -> Json:
        return {"error": {"message": self.message, "type": self.kind, "param": self.param, "code": self.code}}

    def for_anthropic(self) -> Json:
        return {"type": "error", "error": {"type": self.kind, "message": self.message}}

    def response(self, path: str) -> Response:
        body = self.for_anthropic() if "/messages" in path else self.for_openai()
        headers = {"Retry-After": str(_RETRY_AFTER_S)} if self.status in (429, 503) else {}
        return json_response(body, self.status, headers)


class ContextExceeded(ApiError):
    """Agents know it by the vendors' own words, and then compact their conversation."""

    def __init__(self, tokens: int, context: int) -> None:
        message = (
            f"This model's maximum context length is {context} tokens. However, your messages resulted in {tokens} "
            "tokens. Shorten them, or start the server with --set context=N."
        )
        super().__init__(400, message, "context_length_exceeded", "messages")
        self._tokens, self._context = tokens, context

    def for_openai(self) -> Json:
        return {"error": super().for_openai()["error"] | {"n_prompt_tokens": self._tokens, "n_ctx": self._context}}

    def for_anthropic(self) -> Json:
        # One token of the context is the least that a reply needs.
        message = f"prompt is too long: {self._tokens} tokens > {self._context - 1} maximum"
        return {"type": "error", "error": {"type": self.kind, "message": message}}


def refused(field: str, why: str) -> ApiError:
    return ApiError(400, f"`{field}` {why}", "unsupported_value", field)


def as_api_error(error: Exception, status: int = 400) -> ApiError:
    """`status` is for an expected failure that is not the engine's."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, PromptTooLong):
        return ContextExceeded(error.prompt_tokens, error.context)
    if isinstance(error, OSError):
        error, status = from_os_error(error), 503
    if isinstance(error, RedkilnError):
        return ApiError(503 if isinstance(error, EngineFailure) else status, f"{error.cause} {error.fix}".strip())
    return ApiError(500, f"The server failed: {type(error).__name__}: {error!a:.200}. Please report this.")


def json_response(body: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(body), status, headers, "application/json")
