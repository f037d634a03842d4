"""An OpenAI-compatible chat server on loopback, with an address of its own for each episode."""

import asyncio
import concurrent.futures
import contextlib
import json
import resource
import secrets
import socket
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from typing import Any

from rl_config.support.event_loop import LoopThread

Json = dict[str, Any]
Emit = Callable[[Json], None]
Handler = Callable[[Json, Emit], Coroutine[Any, Any, Json]]
"""Takes a request, and raises at once if it is refused. Its result has `message`, `finish_reason` and `usage`.

For a stream it may emit deltas of the message first. The result's message is then the rest.
"""

MODEL = "policy"
_ENDED = "The episode has ended."
# Clients give up on a silent server, and training may hold a reply back for minutes.
_HEARTBEAT_SECONDS = 3.0
# Idle connections would stay open until the agent's client is collected, after its event loop has closed.
_HEADERS = {"connection": "close"}


class ChatServer:
    """It has a thread of its own, on which the handlers run."""

    def __init__(self) -> None:
        import uvicorn
        from starlette.applications import Starlette
        from starlette.routing import Route

        # Each waiting request takes a file descriptor.
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        self._handlers: dict[str, Handler] = {}
        listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._port = listener.getsockname()[1]
        app = Starlette(routes=[Route("/{key}/v1/{path:path}", self._answer, methods=["GET", "POST"])])
        config = uvicorn.Config(app, ws="none", lifespan="off", log_config=None, log_level="error", backlog=4096)
        self._server = uvicorn.Server(config)
        self._thread = LoopThread("rl-chat-server")
        self._served = self._thread.submit(self._server.serve([listener]))

    @contextlib.contextmanager
    def serving(self, handler: Handler) -> Iterator[str]:
        """The base URL at which `handler` answers inside."""
        self._handlers[key := secrets.token_hex(16)] = handler
        try:
            yield f"http://127.0.0.1:{self._port}/{key}/v1"
        finally:
            del self._handlers[key]

    def close(self) -> None:
        self._server.should_exit = self._server.force_exit = True
        concurrent.futures.wait([self._served], timeout=10)
        self._thread.close()

    async def _answer(self, request: Any) -> Any:
        from starlette.responses import JSONResponse, StreamingResponse

        handler, path = self._handlers.get(request.path_params["key"]), request.path_params["path"]
        if handler and path == "models":
            models = [{"id": MODEL, "object": "model", "created": 0, "owned_by": "rl-stack"}]
            return JSONResponse({"object": "list", "data": models}, headers=_HEADERS)
        if not handler or path != "chat/completions":
            text = (
                f"Only chat/completions and models are served, not {path}." if handler else "No episode has this URL."
            )
            return JSONResponse(_error(text), 404, _HEADERS)
        deltas: asyncio.Queue[Json | None] = asyncio.Queue()
        try:
            reply = asyncio.create_task(handler(body := await request.json(), deltas.put_nowait))
        except Exception as error:  # The request may have any shape, and the chat template may raise anything.
            text = str(error) if isinstance(error, ValueError) else f"Malformed request: {error!r}"
            return JSONResponse(_error(text), 400, _HEADERS)
        if body.get("stream"):
            return StreamingResponse(_events(reply, deltas, body), headers=_HEADERS, media_type="text/event-stream")
        return StreamingResponse(_completion(reply, body), headers=_HEADERS, media_type="application/json")


async def _completion(reply: asyncio.Task[Json], request: Json) -> AsyncIterator[str]:
    try:
        while (await asyncio.wait([reply], timeout=_HEARTBEAT_SECONDS))[1]:
            yield " "
    finally:
        reply.cancel()
    if reply.cancelled():
        yield json.dumps(_error(_ENDED))
        return
    result = reply.result()
    choice = {"index": 0, "finish_reason": result["finish_reason"], "message": _on_the_wire(result["message"], False)}
    yield json.dumps(_head(request, "chat.completion") | {"choices": [choice], "usage": result["usage"]})


async def _events(reply: asyncio.Task[Json], deltas: asyncio.Queue[Json | None], request: Json) -> AsyncIterator[str]:
    head, role = _head(request, "chat.completion.chunk"), {"role": "assistant"}

    def chunk(delta: Json, finish_reason: str | None = None) -> str:
        return _event(head | {"choices": [{"index": 0, "finish_reason": finish_reason, "delta": delta}]})

    reply.add_done_callback(lambda _: deltas.put_nowait(None))
    try:
        while True:
            try:
                delta = await asyncio.wait_for(deltas.get(), _HEARTBEAT_SECONDS)
            except TimeoutError:
                yield ":\n\n"
                continue
            if delta is None:
                break
            # Clients join the texts of all deltas, so only the first has the role.
            yield chunk(role | delta)
            role = {}
    finally:
        reply.cancel()
    if reply.cancelled():
        yield _event(_error(_ENDED))
    else:
        result = reply.result()
        rest = {field: value for field, value in _on_the_wire(result["message"], True).items() if field != "role"}
        yield chunk(role | rest) + chunk({}, result["finish_reason"])
        if (request.get("stream_options") or {}).get("include_usage"):
            yield _event(head | {"choices": [], "usage": result["usage"]})
    yield "data: [DONE]\n\n"


def _head(request: Json, kind: str) -> Json:
    identifier, model = f"chatcmpl-{secrets.token_hex(8)}", request.get("model", MODEL)
    return {"id": identifier, "object": kind, "created": int(time.time()), "model": model}


def _on_the_wire(message: Json, stream: bool) -> Json:
    """There a call's arguments are JSON text, and in a stream each call has its index."""
    calls = []
    for index, call in enumerate(message.get("tool_calls", [])):
        function = call["function"] | {"arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False)}
        calls.append(call | {"function": function} | ({"index": index} if stream else {}))
    return message | {"tool_calls": calls} if calls else message


def _event(data: Json) -> str:
    return f"data: {json.dumps(data)}\n\n"


def _error(text: str) -> Json:
    return {"error": {"message": text, "type": "invalid_request_error"}}
