"""What a worker and its parent share: messages on a socket, and a status file.

The parent sends `(sources, time limit)` and gets the functions' conventions, or a message on why they don't load.
After that, each `Request` is answered by a `Reply`, in any order.

The status file tells the parent about a worker that can't answer. It starts with the id of the call that holds the
main thread (0 for none) and the time of the last change. faulthandler appends the stack on a crash or on `DUMP_STACK`.
"""

import pickle
import signal
import struct
from typing import Any, NamedTuple

from rl_reward.records import Score

LENGTH = struct.Struct("Q")
STATUS = struct.Struct("Qd")
DUMP_STACK = signal.SIGUSR2

# A score for each sample of a call, or one without a reward that says what became of the whole call.
type Outcome = list[Score] | Score


class Request(NamedTuple):
    id: int
    function: int
    samples: int
    # Pickled apart, so that a row which doesn't unpickle fails only its own call.
    arguments: bytes


class Reply(NamedTuple):
    id: int
    outcome: Outcome
    # An abandoned call may have left threads or processes running, which only replacing the worker ends.
    abandoned: bool


def frame(message: Any) -> bytes:
    body = pickle.dumps(message)
    return LENGTH.pack(len(body)) + body


def failure(problem: str) -> Score:
    return Score(None, error=problem, failed=True)


def over_limit(seconds: float) -> str:
    return f"exceeded the time limit of {seconds:g} s (reward.timeout_seconds)"
