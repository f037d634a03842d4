"""What a worker and its parent say to each other.

The parent sends `(sources, time limit)` and gets the functions' conventions, or a message on why they don't load.
After that it sends lists of `Request`, and gets lists with a `Reply` for each, in any order. Quick calls go many to
a list, since a message costs the parent more than they do.

The worker's status is the id of the call that holds its main thread (0 for none), and the time of the last change.
"""

from typing import NamedTuple

from rl_reward.records import Score

# A score for each sample of a call, or one without a reward that says what became of the whole call.
type Outcome = list[Score] | Score

LIST_SECONDS = 0.02
"""How long a worker goes on with a list of calls. It hands back the rest, so that they needn't wait for a slow one."""


class Request(NamedTuple):
    id: int
    function: int
    samples: int
    # Pickled apart, so that a row which doesn't unpickle fails only its own call.
    arguments: bytes


class Reply(NamedTuple):
    id: int
    # None for a call that is handed back.
    outcome: Outcome | None
    # An abandoned call may have left threads or processes running, which only replacing the worker ends.
    abandoned: bool = False
    # How long it took, if it never waited.
    seconds: float | None = None


def failure(problem: str) -> Score:
    return Score(None, error=problem, failed=True)


def over_limit(seconds: float) -> str:
    return f"exceeded the time limit of {seconds:g} s (reward.timeout_seconds)"
