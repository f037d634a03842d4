"""Hand calls to workers, and replace the workers that get stuck or die."""

import asyncio
import itertools
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import cloudpickle

from rl_config import ConfigError
from rl_config.support.event_loop import LoopThread
from rl_config.support.process import IMPORT_SECONDS, ChildProcess, import_path, located
from rl_reward.conventions import Convention
from rl_reward.protocol import Outcome, Request, failure, over_limit
from rl_reward.records import Score
from rl_reward.silence import Silence
from rl_reward.sources import Source
from rl_reward.tasks import together
from rl_reward.tracebacks import OUR_FOLDER

_POLL_SECONDS = 0.1
_ASYNC_CALLS_PER_WORKER = 256
# A function is given up on when it loses this many calls in a row: one that has never answered, and one that has.
_LOSSES_AT_FIRST, _LOSSES_LATER = 6, 32


@dataclass
class _Call:
    request: Request
    future: asyncio.Future[Outcome]
    shares: bool
    # It was in a worker that was lost, perhaps through its fault. Running it alone settles that.
    suspect: bool = False
    sent_at: float = 0.0


@dataclass
class _Record:
    """How a function has fared since its last answer."""

    silence: Silence
    losses: int = 0
    first_loss_at: float = 0.0


@dataclass
class _Worker:
    process: ChildProcess
    calls: dict[int, _Call] = field(default_factory=dict)
    busy: asyncio.Event = field(default_factory=asyncio.Event)
    busy_since: float | None = None
    retiring: bool = False

    def has_room(self, call: _Call) -> bool:
        if self.retiring or len(self.calls) >= _ASYNC_CALLS_PER_WORKER:
            return False
        return not self.calls or (call.shares and next(iter(self.calls.values())).shares)


class Pool:
    def __init__(self, sources: Sequence[Source], size: int, limit_seconds: float) -> None:
        self._sources = sources
        self._limit = limit_seconds
        self._records = [_Record(Silence(f"Reward `{source.label}`")) for source in sources]
        self._import_path = import_path()
        self._ids = itertools.count(1)
        self._workers: list[_Worker] = []
        self._exclusive: deque[_Call] = deque()
        self._shared: deque[_Call] = deque()
        self._demand = asyncio.Event()
        self._started: list[Future[list[Convention]]] = [Future() for _ in range(size)]
        self._background = LoopThread("rl-reward", self._supervise)
        try:
            self.conventions = self._background.submit(self._first_loads()).result()
        except BaseException:
            self.close()
            raise

    async def call(self, function: int, arguments: dict[str, Any], samples: int) -> Outcome:
        try:
            request = Request(next(self._ids), function, samples, cloudpickle.dumps(arguments))
        except Exception as error:
            return Score(None, error=f"needs a value that can't be sent to a worker process: {error}")
        return await self._background.run(self._outcome(request))

    def close(self) -> None:
        self._background.close()

    async def _first_loads(self) -> list[Convention]:
        for future in self._started:
            conventions = await asyncio.wrap_future(future)
        return conventions

    async def _outcome(self, request: Request) -> Outcome:
        self._enqueue(call := _Call(request, asyncio.Future(), self.conventions[request.function].is_async))
        with self._records[request.function].silence.waiting():
            return await call.future

    async def _supervise(self) -> None:
        await together(*map(self._keep_worker, self._started))

    async def _keep_worker(self, started: Future[list[Convention]]) -> None:
        while True:
            try:
                was_used = await self._run_worker(started)
            except (ConfigError, OSError) as error:
                if not started.done():
                    started.set_exception(error)
                was_used = False
                for queue in (self._exclusive, self._shared):
                    while queue and not self._workers:
                        problem = f"has no worker, because a new one didn't start: {error}"
                        _settle(queue.popleft(), Score(None, error=problem))
            # Workers that fail without being given work would otherwise be restarted in a busy loop.
            if not was_used:
                self._demand.clear()
                await self._demand.wait()

    async def _run_worker(self, started: Future[list[Convention]]) -> bool:
        """One worker's whole life. Returns whether it was given any call."""
        worker = _Worker(ChildProcess("rl_reward.worker", self._import_path))
        try:
            conventions = await self._load(worker.process)
            if not started.done():
                started.set_result(conventions)
            await self._recover(worker, stuck=await self._serve(worker))
            return worker.busy_since is not None
        finally:
            worker.process.kill()
            worker.process.release()

    async def _load(self, process: ChildProcess) -> list[Convention]:
        await process.connect()
        process.send((self._sources, self._limit))
        try:
            async with asyncio.timeout(IMPORT_SECONDS):
                loaded: list[Convention] | str | None = await process.receive()
        except TimeoutError:
            problem = f"took more than {IMPORT_SECONDS:g} s"
        else:
            if isinstance(loaded, str):
                raise ConfigError(loaded)
            if loaded is not None:
                return loaded
            problem = f"ended the worker process ({process.kill()})"
        labels = ", ".join(f"`{source.label}`" for source in self._sources)
        raise ConfigError(located(f"Importing the rewards ({labels}) {problem}", await process.stack(OUR_FOLDER)))

    async def _serve(self, worker: _Worker) -> bool:
        """Give the worker calls for as long as it is of use. Returns whether it got stuck."""
        self._workers.append(worker)
        self._dispatch()
        tasks = [asyncio.create_task(self._collect(worker)), asyncio.create_task(self._watch(worker))]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            return any(task.result() for task in done)
        finally:
            self._workers.remove(worker)
            for task in tasks:
                task.cancel()

    async def _collect(self, worker: _Worker) -> bool:
        while (worker.calls or not worker.retiring) and (reply := await worker.process.receive()):
            call = worker.calls.pop(reply.id)
            if reply.abandoned and isinstance(reply.outcome, Score):
                self._lose(call, reply.outcome)
            else:
                record = self._records[call.request.function]
                record.losses = 0
                record.silence.answered()
                _settle(call, reply.outcome)
            worker.retiring |= reply.abandoned
            if not worker.calls:
                worker.busy.clear()
            self._dispatch()
        return False

    async def _watch(self, worker: _Worker) -> bool:
        overdue_since = None
        # The socket stays open after a crash if a reward has forked, so the process is checked too.
        while not worker.process.has_exited():
            await worker.busy.wait()
            since = max(worker.process.status()[1], worker.busy_since or 0)
            # The second look leaves time to read a reply that arrived while this thread was kept from running.
            if since == overdue_since:
                return True
            overdue_since = since if time.monotonic() - since > self._limit else None
            await asyncio.sleep(_POLL_SECONDS)
        return False

    async def _recover(self, worker: _Worker, *, stuck: bool) -> None:
        """Fail the call that cost us the worker, and run the others again."""
        culprit = worker.calls.get(worker.process.status()[0])
        problem = over_limit(self._limit) if stuck else f"ended its worker process ({worker.process.kill()})"
        problem = located(problem, await worker.process.stack(OUR_FOLDER))
        # A crash can come from another call's thread, so holding the main thread proves nothing in a shared worker.
        proven = stuck or len(worker.calls) == 1
        for call in worker.calls.values():
            if call.suspect or (call is culprit and proven):
                self._lose(call, failure(problem))
                continue
            if culprit is None or call is culprit:
                call.suspect, call.shares = True, False
            self._enqueue(call)

    def _lose(self, call: _Call, outcome: Score) -> None:
        """Fail a call that hung or crashed. If its function does nothing else, end the calls that wait for it too."""
        _settle(call, outcome)
        function = call.request.function
        record = self._records[function]
        if not record.silence.answers:
            record.silence.warn("lost", str(outcome.error))
        if not record.losses:
            record.first_loss_at = time.monotonic()
        record.losses += 1
        # Calls that ran side by side may have met the same passing trouble.
        persists = call.sent_at > record.first_loss_at
        hopeless = persists and record.losses >= (_LOSSES_LATER if record.silence.answers else _LOSSES_AT_FIRST)
        given_up = Score(
            None, error=f"wasn't called, since {record.losses} calls in a row failed. The last {outcome.error}"
        )
        for queue in (self._exclusive, self._shared):
            # Neighbours in the queue are samples of one prompt, which tend to hang alike.
            queue.rotate(len(queue) // 3)
            for waiting in [queue.popleft() for _ in range(len(queue))]:
                if hopeless and waiting.request.function == function:
                    _settle(waiting, given_up)
                else:
                    queue.append(waiting)

    def _enqueue(self, call: _Call) -> None:
        (self._shared if call.shares else self._exclusive).append(call)
        self._demand.set()
        self._dispatch()

    def _dispatch(self) -> None:
        for queue in (self._exclusive, self._shared):
            while queue and (free := [worker for worker in self._workers if worker.has_room(queue[0])]):
                call = queue.popleft()
                if call.future.cancelled():
                    continue
                worker = min(free, key=lambda worker: len(worker.calls))
                if not worker.calls:
                    worker.busy_since = time.monotonic()
                    worker.busy.set()
                worker.calls[call.request.id], call.sent_at = call, time.monotonic()
                worker.process.send(call.request)


def _settle(call: _Call, outcome: Outcome) -> None:
    if not call.future.cancelled():
        call.future.set_result(outcome)
