"""What may go wrong in the user's code, in a form that travels from a host to the run."""

from collections.abc import Iterator
from typing import Literal

from rl_config.support.code import summary

_OURS = ("rl_rollout.", "rl_config.", "asyncio.", "concurrent.")
_MOST_CHARACTERS = 10_000
# The errors of requests, httpx, aiohttp, websockets and openai don't derive from Python's own.
_CONNECTION_ERRORS = ("ConnectionError", "ConnectError", "ConnectTimeout", "ConnectionClosed", "RemoteProtocolError")
_FULL_STATUSES = (429, 503)

type ServerState = Literal["down", "full"]


class Outage(Exception):
    """Raised by a tool, an environment or an agent for a fault that isn't the policy's. The episode is unscored."""


class Failure(Exception):
    """The user's code raised, hung or crashed. Its text is fit for the model; `detail` also says where."""

    def __init__(self, text: str, detail: str | None = None, *, fatal: bool = False, outage: bool = False) -> None:
        super().__init__(text)
        self.detail = detail or text
        self.fatal = fatal or outage
        """Whether it ends the episode, also where the model would otherwise be told and go on."""
        self.outage = outage
        """Whether it says nothing of the policy."""
        self.server: ServerState | None = None
        """Set if the code raised because a server didn't take its request."""

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        if isinstance(error, Failure):
            return error
        trace = error.__traceback__
        while trace and trace.tb_frame.f_globals.get("__name__", "").startswith(_OURS):
            trace = trace.tb_next
        try:
            text, detail = f"{type(error).__name__}: {error}", summary(error.with_traceback(trace))
        except Exception:  # Its `__str__` is the user's code too.
            text = detail = type(error).__name__
        failure = cls(text[:_MOST_CHARACTERS], detail[:_MOST_CHARACTERS], outage=isinstance(error, Outage))
        for cause in _causes(error):
            if state := _server_state(cause):
                failure.server = state
                url = _attribute(cause, "request", "url") or _attribute(cause, "url")
                if url and str(url) not in failure.detail:
                    failure.detail += f" ({url})"
                break
        return failure


def _causes(error: object) -> Iterator[BaseException]:
    """The error and those that it was raised from. urllib keeps the socket's error as `reason`."""
    seen: set[int] = set()
    while isinstance(error, BaseException) and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or _attribute(error, "reason")


def _server_state(error: BaseException) -> ServerState | None:
    for status in (_attribute(error, "response", "status_code"), _attribute(error, "status")):
        if isinstance(status, int) and status in _FULL_STATUSES:
            return "full"
    # A broken pipe mostly leads to a child process, which the model's move may have ended.
    if isinstance(error, BrokenPipeError):
        return None
    return "down" if any(kind.__name__.endswith(_CONNECTION_ERRORS) for kind in type(error).__mro__) else None


def _attribute(value: object, *names: str) -> object:
    try:
        for name in names:
            value = getattr(value, name)
    except Exception:  # httpx raises RuntimeError for an error without a request.
        return None
    return value
