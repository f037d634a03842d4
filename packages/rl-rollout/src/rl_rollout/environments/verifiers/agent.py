"""The agent that plays the tasks of verifiers' task sets against our endpoint."""

import asyncio
import atexit
import contextvars
import json
import os
import re
import statistics
from collections.abc import Mapping
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Any

import verifiers.v1 as vf

from rl_config.support.task_sets import PREFIX, TASK_COLUMN, TaskSetSource
from rl_rollout.environments.verifiers.guards import REFUSALS
from rl_rollout.environments.verifiers.tasks import load_environment, rebuilt_task
from rl_rollout.hosts.calls import wait
from rl_rollout.hosts.failure import Failure, Outage

_CLOSE_SECONDS = 3.0
# verifiers keeps an error as text: where it was raised, its type, and its message.
_SERVER_ERROR = re.compile(r"[^:]*: \w*(ConnectionError|ConnectionRefusedError|ConnectError|RateLimitError):")
_NOT_THE_POLICYS = ("ToolsetError", "InterceptionError", "SandboxError", "TunnelError")


class VerifiersAgent:
    def __init__(self, sources: list[TaskSetSource], max_turns: int) -> None:
        # The request after the last turn gets an empty reply, which marks the episode as truncated.
        self._environments = {
            key: load_environment(source, f"{PREFIX}{source.name}", max_turns + 1)
            for key, source in {source.key: source for source in sources}.items()
        }
        self._serving: dict[str, asyncio.Task[None]] = {}
        # A file's tool servers are started as `python -m NAME`, in another folder.
        folders = [str(Path(source.name).absolute().parent) for source in sources if source.name.endswith(".py")]
        if folders:
            os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), *folders]))

    def __call__(self, row: Mapping[str, Any], url: str) -> Any:
        """On the host's shared event loop, since episodes share what an environment has started."""
        stored = json.loads(row.get(TASK_COLUMN) or "{}")
        if stored.get("source") not in self._environments:
            raise Outage("The row isn't from a task set that data.train or data.val names.")
        return wait(self._play(stored["source"], stored["data"], url))

    async def _play(self, key: str, data: dict[str, Any], url: str) -> dict[str, float]:
        environment = self._environments[key]
        await self._serve(key)
        task = rebuilt_task(environment.taskset, data)
        # With the default variable, the user's key for Prime would be read and sent along.
        client = vf.EvalClientConfig(base_url=url, api_key_var="RL_STACK_NO_KEY")
        refusals: list[str] = []
        REFUSALS.set(refusals)
        episode = await environment.run_episode(task, vf.ModelContext(model="policy", client=client))
        if refusals:
            raise Outage(refusals[0])
        if not episode.ok:
            raise _error_of(episode)
        for trace in episode.traces:
            # verifiers counts a reward that it has stopped waiting for as 0.
            if trace.stop_condition == "scoring_timeout":
                raise Failure("Its rewards took longer than the task's `timeout.scoring`.")
        return _scores(episode.traces)

    async def _serve(self, key: str) -> None:
        if key not in self._serving:
            # In a context of its own, or shared tool servers would be killed with the episode that started them.
            self._serving[key] = asyncio.create_task(_start(self._environments[key]), context=contextvars.Context())
        try:
            await asyncio.shield(self._serving[key])
        except Exception as error:
            self._serving.pop(key, None)
            raise Outage(f"The task set's servers didn't start: {error}") from None


async def _start(environment: Any) -> None:
    stack = AsyncExitStack()
    await stack.enter_async_context(environment.serving())
    atexit.register(_stop, stack, asyncio.get_running_loop())
    # A shared relay would keep a client for each episode's URL until the run ends. Now each episode has its own.
    environment._interception = None


def _stop(stack: AsyncExitStack, loop: asyncio.AbstractEventLoop) -> None:
    with suppress(TimeoutError):
        if loop.is_running():
            asyncio.run_coroutine_threadsafe(stack.aclose(), loop).result(_CLOSE_SECONDS)
        else:
            loop.run_until_complete(asyncio.wait_for(stack.aclose(), _CLOSE_SECONDS))


def _error_of(episode: Any) -> Exception:
    error = episode.last_error or next(trace.last_error for trace in episode.traces if not trace.ok)
    if _SERVER_ERROR.match(error.message):
        return ConnectionError(error.message)
    return Failure(f"{error.type}: {error.message}", outage=error.type in _NOT_THE_POLICYS)


def _scores(traces: list[Any]) -> dict[str, float]:
    """The reward as `score`, and its parts and the task's metrics by name. Each is the mean over the agent's runs."""
    values: dict[str, list[float]] = {}
    for trace in traces:
        parts = {name: reward.score for name, reward in trace.rewards.items() if reward is not None}
        for name, value in {**trace.metrics, **parts, "score": trace.reward}.items():
            if value is not None:
                values.setdefault(name, []).append(value)
    return {name: statistics.fmean(found) for name, found in values.items()}
