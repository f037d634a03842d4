"""Runs each episode in the agent loop of its source."""

import asyncio
import contextlib

from rl_rollout import Rollout, Sampler, Task
from rl_trainer.data.rendering import PromptMaker
from rl_trainer.data.sources import configs_by_source


class SourceAgents:
    """`rollout.max_concurrent_episodes` holds for all loops together."""

    def __init__(self, maker: PromptMaker) -> None:
        self._agents = maker.agents
        rollouts = {name: config.rollout for name, config in configs_by_source(maker.config).items()}
        self._hosted = {name for name, each in rollouts.items() if each.tools or each.environment or each.agent}
        most = maker.config.rollout.max_concurrent_episodes
        self._slots = asyncio.Semaphore(most) if most else contextlib.nullcontext()

    async def run(self, source: str | None, sampler: Sampler, task: Task) -> Rollout:
        name = source if source in self._agents else None
        if name not in self._hosted:
            return await self._agents[name].run(sampler, task)
        async with self._slots:
            return await self._agents[name].run(sampler, task)

    async def aclose(self) -> None:
        async with contextlib.AsyncExitStack() as stack:
            for agent in self._agents.values():
                stack.push_async_callback(agent.aclose)
