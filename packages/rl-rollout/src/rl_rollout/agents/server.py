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
Handler = Callable[[Json], Coroutine[Any, Any, Json]]
"""Takes a request, and raises at once if it is refused. Its result has `message`, `finish_reason` and `usage`."""

MODEL = "policy"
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
        try:
            reply = asyncio.create_task(handler(body := await request.json()))
        except Exception as error:  # The request may have any shape, and the chat template may raise anything.
            text = str(error) if isinstance(error, ValueError) else f"Malformed request: {error!r}"
            return JSONResponse(_error(text), 400, _HEADERS)
        kind = "text/event-stream" if body.get("stream") else "application/json"
        return StreamingResponse(_body(reply, body), headers=_HEADERS, media_type=kind)


async def _body(reply: asyncio.Task[Json], request: Json) -> AsyncIterator[str]:
    stream = request.get("stream")
    try:
        while (await asyncio.wait([reply], timeout=_HEARTBEAT_SECONDS))[1]:
            yield ":\n\n" if stream else " "
    finally:
        reply.cancel()
    parts = [_error("The episode has ended.")] if reply.cancelled() else _parts(reply.result(), request)
    events = [*map(json.dumps, parts), "[DONE]"]
    yield "".join(f"data: {event}\n\n" for event in events) if stream else events[0]


def _parts(reply: Json, request: Json) -> list[Json]:
    head = {"id": f"chatcmpl-{secrets.token_hex(8)}", "created": int(time.time()), "model": request.get("model", MODEL)}
    message, usage = dict(reply["message"]), reply["usage"]
    for index, call in enumerate(message.pop("tool_calls", [])):
        function = {**call["function"], "arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False)}
        place = {"index": index} if request.get("stream") else {}
        message.setdefault("tool_calls", []).append({**call, **place, "function": function})
    end = {"index": 0, "finish_reason": reply["finish_reason"]}
    if not request.get("stream"):
        return [{**head, "object": "chat.completion", "choices": [{**end, "message": message}], "usage": usage}]
    chunks: list[Json] = [{"choices": [{**end, "finish_reason": None, "delta": message}]}]
    chunks.append({"choices": [{**end, "delta": {}}]})
    if (request.get("stream_options") or {}).get("include_usage"):
        chunks.append({"choices": [], "usage": usage})
    return [{**head, "object": "chat.completion.chunk", **chunk} for chunk in chunks]


def _error(text: str) -> Json:
    return {"error": {"message": text, "type": "invalid_request_error"}}
