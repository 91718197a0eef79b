"""The addresses that the server answers."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from redkiln.app.server.activity import Served, client_name
from redkiln.app.server.answering import Answer, Service, state_of
from redkiln.app.server.dialects.chat import read_chat
from redkiln.app.server.dialects.completions import read_completion
from redkiln.app.server.dialects.messages import read_count, read_messages
from redkiln.app.server.dialects.responses import read_response
from redkiln.app.server.dialects.writer import Order
from redkiln.app.server.errors import ApiError, as_api_error, json_response
from redkiln.engine.common.errors import quoted
from redkiln.engine.common.units import MIB, size

LARGEST_BODY = 32 * MIB
_READERS = {
    "/chat/completions": ("chat", read_chat),
    "/completions": ("completions", read_completion),
    "/responses": ("responses", read_response),
    "/messages": ("messages", read_messages),
    "/messages/count_tokens": ("count", read_count),
}
Handler = Callable[[Service, Request], Awaitable[Response]]


def build_app(service: Service) -> Starlette:
    def routes(path: str, handler: Handler, method: str = "GET") -> list[Route]:
        async def endpoint(request: Request) -> Response:
            try:
                return await handler(service, request)
            except Exception as error:
                return as_api_error(error).response(path)

        # People give a client the address with /v1 or without it.
        return [Route(prefix + path, endpoint, methods=[method]) for prefix in ("/v1", "")]

    table = [*routes("/health", _health), *routes("/props", _props), *routes("/models", _models)]
    table += [*routes("/models/{name:path}", _model), *routes("/", _health)]
    for path, (title, read) in _READERS.items():
        table += routes(path, partial(_generate, title, read), "POST")
    return Starlette(routes=table, exception_handlers={HTTPException: _no_such_route})


async def _generate(title: str, read: Callable[[bytes], Order], service: Service, request: Request) -> Response:
    agent = request.headers.get("user-agent", "")
    service.requests.append(served := Served(client_name(agent), title))
    try:
        order = read(await _body(request))
        model = await asyncio.to_thread(service.models.find, order.model)
        if refusal := service.refusal():
            raise refusal
        # On loopback all clients have one address, so a program is told from another by its name.
        return Answer(service, order, model, f"{request.client and request.client.host} {agent}", served)
    except Exception as error:
        failure = ApiError(400, "The body is nested too deeply.") if isinstance(error, RecursionError) else error
        served.state = state_of(failure := as_api_error(failure))
        service.report(served)
        raise failure from error


async def _body(request: Request) -> bytes:
    too_large = ApiError(413, f"The request is too large: the limit is {size(LARGEST_BODY)}.", "request_too_large")
    if int(request.headers.get("content-length", 0)) > LARGEST_BODY:
        raise too_large
    body = bytearray()
    try:
        async for piece in request.stream():
            body += piece
            if len(body) > LARGEST_BODY:
                raise too_large
    except ClientDisconnect as error:
        raise ApiError(400, "The request was cut off.") from error
    return bytes(body)


async def _health(service: Service, _request: Request) -> Response:
    if refusal := service.refusal():
        raise refusal
    return json_response({"status": "ok"})


async def _models(service: Service, _request: Request) -> Response:
    listing = await asyncio.to_thread(service.models.listing)
    return json_response({"object": "list", "data": listing, "has_more": False})


async def _model(service: Service, request: Request) -> Response:
    model = await asyncio.to_thread(service.models.find, request.path_params["name"])
    return json_response(service.models.described(model.name, model.path))


async def _props(service: Service, request: Request) -> Response:
    """llama-server's. The context depends on the memory that is free, so only a load settles it."""
    model = await asyncio.to_thread(service.models.find, request.query_params.get("model", ""))
    if not (context := service.models.context_of(model.path)):
        raise service.refusal() or ApiError(
            503, f"{model.name} has not been loaded yet. A request for it loads it.", "unloaded"
        )
    sees = await asyncio.to_thread(service.models.session_for(model).may_see)
    return json_response(
        {
            "default_generation_settings": {"n_ctx": context},
            "total_slots": 1,
            "model_alias": model.name,
            "model_path": model.name,
            "modalities": {"vision": sees, "audio": False},
            "chat_template_caps": dict.fromkeys(
                ("supports_tools", "supports_tool_calls", "supports_parallel_tool_calls", "supports_system_role"), True
            ),
        }
    )


async def _no_such_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    path, known = request.scope["path"], ", ".join(f"/v1{path}" for path in _READERS)
    message = f"There is no {request.method} {quoted(path)}. This server takes POST at {known}."
    response = ApiError(error.status_code, message).response(path)
    response.headers.update(error.headers or {})
    return response
