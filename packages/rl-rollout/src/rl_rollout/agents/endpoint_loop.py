"""Episodes that the user's agent runs, against our chat server."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any

from rl_config import RolloutConfig
from rl_rollout.agent import Rollout, Task
from rl_rollout.agents.endpoint_episode import EndpointEpisode
from rl_rollout.agents.hosted import Attempt, HostedLoop, portable
from rl_rollout.agents.outages import ServerWatch
from rl_rollout.agents.server import ChatServer
from rl_rollout.base import Sampler
from rl_rollout.environments.agent_program import AgentProgram, AgentResult
from rl_rollout.environments.libraries import TaskSets
from rl_rollout.hosts.failure import Failure
from rl_rollout.hosts.pool import Session
from rl_rollout.template import ChatTemplate

# Building a client takes CPU time. If thousands did so at once, each would seem silent.
_STARTING_AT_ONCE = 64
_STARTING_SECONDS = 1.0


class EndpointLoop(HostedLoop):
    """`agent` is the setting's text, the function, or the task sets that verifiers plays."""

    def __init__(
        self,
        config: RolloutConfig,
        template: ChatTemplate,
        context: int | None,
        agent: str | Callable[..., Any] | TaskSets,
    ) -> None:
        super().__init__(config, template, context, "rollout.agent")
        self._server: ChatServer | None = None
        self._starting = asyncio.Semaphore(_STARTING_AT_ONCE)
        self._agents_server = ServerWatch(self._key, config.tool_timeout_seconds)
        agent = portable(agent, self._key)
        self.start_hosts(AgentProgram(agent), [agent])

    async def play(self, sampler: Sampler, task: Task, attempt: Attempt) -> Rollout:
        self._server = self._server or ChatServer()
        async with attempt.hosts.session(task.row, stateful=True, alone=attempt.alone) as session:
            with contextlib.ExitStack() as stack:
                episode = EndpointEpisode(self, sampler, task, stack)
                url = stack.enter_context(self._server.serving(episode.accept))
                stack.callback(episode.end)
                try:
                    return episode.rollout(await self._result(episode, session, url, attempt))
                except Failure as failure:
                    return episode.rollout(AgentResult(None, {}, failure))

    def close(self) -> None:
        server, self._server, self._starting = self._server, None, asyncio.Semaphore(_STARTING_AT_ONCE)
        try:
            super().close()
        finally:
            if server:
                server.close()

    async def _result(self, episode: EndpointEpisode, session: Session, url: str, attempt: Attempt) -> AgentResult:
        """Runs the agent to its end. An error of the sampler is raised, whatever the agent makes of it."""
        with contextlib.ExitStack() as stack:
            async with self._starting:
                running = asyncio.create_task(session.call("run", url, idle_seconds=episode.idle_seconds))
                stack.callback(_discard, running)
                await _first_of(running, episode.called, timeout=_STARTING_SECONDS)
            await _first_of(running, episode.called)
            if episode.called.done():
                with self._agents_server.open_episode():
                    await _first_of(running, episode.broken)
                    if not episode.broken.done():
                        await episode.finish_streams()
            if episode.broken.done():
                raise episode.broken.result()
        try:
            result: AgentResult = running.result()
        except Failure as failure:
            self._agents_server.check(failure, attempt.refusals, acted=episode.called.done())
            raise
        self._agents_server.answered()
        return result


async def _first_of(*futures: asyncio.Future[Any], timeout: float | None = None) -> None:
    if not any(future.done() for future in futures):
        await asyncio.wait(futures, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)


def _discard(task: asyncio.Task[Any]) -> None:
    """Cancels a task, or keeps asyncio from logging an error of it that nobody may read."""
    if not task.cancel() and not task.cancelled():
        task.exception()
