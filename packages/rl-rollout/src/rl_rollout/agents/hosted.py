"""The base of the loops whose episodes call the user's code, which runs in host processes."""

import asyncio
import contextlib
import sys
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from rl_config import ConfigError, RolloutConfig
from rl_config.support.code import load_object
from rl_config.support.pickling import dumps, home_of, is_importable
from rl_rollout.agent import Rollout, Task
from rl_rollout.agents.chat import ChatLoop
from rl_rollout.agents.outages import Refusals, TryAgain
from rl_rollout.agents.transcript import rollout_of
from rl_rollout.base import Sampler
from rl_rollout.hosts.failure import Failure
from rl_rollout.hosts.pool import HostLost, HostPool, NeedsMainThread
from rl_rollout.hosts.protocol import Program
from rl_rollout.template import ChatTemplate

# An episode runs alone once it has lost so many hosts, and is given up once it has lost so many.
_LOSSES_TO_RUN_ALONE, _MOST_LOSSES = 2, 5


@dataclass
class Attempt:
    """How an episode is to be tried, after what its earlier tries met."""

    hosts: HostPool
    alone: bool
    lost_hosts: int = 0
    refusals: Refusals = field(default_factory=Refusals)


class HostedLoop(ChatLoop, ABC):
    """A subclass calls `start_hosts` with its program, and defines `play`."""

    def __init__(self, config: RolloutConfig, template: ChatTemplate, context: int | None, key: str) -> None:
        super().__init__(template, key)
        self.config, self.context = config, context
        self._hosts: HostPool | None = None
        self._slots = self._new_slots()
        self._needs_main_thread = False

    def start_hosts(self, program: Program, objects: Iterable[Any]) -> Any:
        """Loads and checks the user's code in a host, and returns its description. `objects` are the user's in it."""
        factories = [one for entry in objects for one in (entry.values() if isinstance(entry, Mapping) else [entry])]
        try:
            self._program = dumps(program, [home_of(one) for one in factories if callable(one)])
        except Exception as error:
            raise ConfigError(
                f"{self._key} can't be sent to a host process: {error}. Create connections and locks inside it, or "
                "define it in a file and name that as `file.py:name`."
            ) from None
        with self.closing_on_error():
            return self._pool().describe()

    @contextlib.contextmanager
    def closing_on_error(self) -> Iterator[None]:
        """For a constructor's checks, after which nobody could call `close`."""
        try:
            yield
        except BaseException:
            self.close()
            raise

    @abstractmethod
    async def play(self, sampler: Sampler, task: Task, attempt: Attempt) -> Rollout:
        """One try at an episode. It may raise `HostLost`, `NeedsMainThread` or `TryAgain`."""

    async def run(self, sampler: Sampler, task: Task) -> Rollout:
        """Each try has the task's seed, so the same weights write the same turns again."""
        async with self._slots:
            attempt = Attempt(self._pool(), alone=self._needs_main_thread)
            while attempt.lost_hosts < _MOST_LOSSES:
                try:
                    return await self.play(sampler, task, attempt)
                except NeedsMainThread:
                    attempt.alone = self._needs_main_thread = True
                except HostLost as lost:
                    attempt.lost_hosts += 1
                    attempt.alone |= lost.suspect or attempt.lost_hosts >= _LOSSES_TO_RUN_ALONE
                except TryAgain as delay:
                    await asyncio.sleep(delay.seconds)
        return rollout_of([], [], self._key, Failure(f"Its host process was lost {_MOST_LOSSES} times.", outage=True))

    def close(self) -> None:
        self._slots, self._hosts = self._new_slots(), None
        self._close_hosts()

    async def aclose(self) -> None:
        await asyncio.to_thread(self.close)

    def _pool(self) -> HostPool:
        if self._hosts is None:
            config = self.config
            pool = HostPool(self._program, self._key, config.tool_timeout_seconds, config.max_concurrent_episodes)
            self._hosts, self._close_hosts = pool, weakref.finalize(self, pool.close)
        return self._hosts

    def _new_slots(self) -> contextlib.AbstractAsyncContextManager[Any]:
        most = self.config.max_concurrent_episodes
        return asyncio.Semaphore(most) if most else contextlib.nullcontext()


def portable(entry: Any, what: str) -> Any:
    """An entry as a host can load it: the object itself, if its module lives only here, as `__main__` does."""
    if not isinstance(entry, str):
        return entry
    where, _, name = entry.rpartition(":")
    if not (module := sys.modules.get(where)) or is_importable(module):
        return entry
    found = getattr(module, name, None)
    return found if isinstance(found, Mapping) else load_object(entry, what)
