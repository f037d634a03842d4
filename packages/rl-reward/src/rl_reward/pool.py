"""Hand calls to workers, and replace the workers that get stuck or die."""

import asyncio
import itertools
import pickle
import time
from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import cloudpickle

from rl_config import ConfigError
from rl_config.support.event_loop import LoopThread
from rl_config.support.process import IMPORT_SECONDS, ChildProcess, import_path, located
from rl_reward.conventions import Convention
from rl_reward.protocol import LIST_SECONDS, Outcome, Reply, Request, failure, over_limit
from rl_reward.records import Score
from rl_reward.silence import Silence
from rl_reward.sources import Source
from rl_reward.tasks import together
from rl_reward.tracebacks import OUR_FOLDER

_POLL_SECONDS = 0.1
_ASYNC_CALLS_PER_WORKER = 256
_LONGEST_LIST = 256
_PLAIN = {str, int, float, bool, type(None)}
# A function is given up on when it loses this many calls in a row: one that has never answered, and one that has.
_LOSSES_AT_FIRST, _LOSSES_LATER = 6, 32


@dataclass
class _Wave:
    """Calls that were made together, and whose caller waits for them all."""

    size: int
    outcomes: dict[int, Outcome]
    """By the id of the request."""
    ended: asyncio.Future[None]


@dataclass
class _Call:
    request: Request
    wave: _Wave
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
    list_length: int = 1
    """How many of its calls a worker is likely to finish in `LIST_SECONDS`."""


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

    async def call(self, function: int, calls: Iterable[dict[str, Any]], samples: int = 1) -> list[Outcome]:
        """The outcome of each call, given its arguments. Each is about this many `samples`."""
        numbers, requests, outcomes = [], [], dict[int, Outcome]()
        for arguments in calls:
            numbers.append(number := next(self._ids))
            try:
                requests.append(Request(number, function, samples, _pickled(arguments)))
            except Exception as error:
                outcomes[number] = Score(None, error=f"needs a value that can't be sent to a worker process: {error}")
        if requests:
            outcomes |= await self._background.run(self._outcomes(function, requests))
        return [outcomes[number] for number in numbers]

    def close(self) -> None:
        self._background.close()

    async def _first_loads(self) -> list[Convention]:
        for future in self._started:
            conventions = await asyncio.wrap_future(future)
        return conventions

    async def _outcomes(self, function: int, requests: list[Request]) -> dict[int, Outcome]:
        wave, shares = _Wave(len(requests), {}, asyncio.Future()), self.conventions[function].is_async
        self._enqueue([_Call(request, wave, shares) for request in requests])
        with self._records[function].silence.waiting():
            await wave.ended
        return wave.outcomes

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
        while (worker.calls or not worker.retiring) and (replies := await worker.process.receive()):
            self._take(worker, replies)
            if not worker.calls:
                worker.busy.clear()
            self._dispatch()
        return False

    def _take(self, worker: _Worker, replies: list[Reply]) -> None:
        """The replies of one message, which are those of one function."""
        record, handed_back, seconds = self._records[worker.calls[replies[0].id].request.function], [], 0.0
        for reply in replies:
            call = worker.calls.pop(reply.id)
            worker.retiring |= reply.abandoned
            if reply.outcome is None:
                handed_back.append(call)
            elif reply.abandoned and isinstance(reply.outcome, Score):
                self._lose(call, reply.outcome)
            else:
                record.losses = 0
                record.silence.answered()
                seconds += LIST_SECONDS if reply.seconds is None else reply.seconds
                _settle(call, reply.outcome)
        self._exclusive.extendleft(reversed(handed_back))
        if handed_back:
            self._demand.set()
        # Half of what would fit, so that few are handed back.
        fitting = (len(replies) - len(handed_back)) * LIST_SECONDS / 2 / seconds if seconds else 1
        record.list_length = min(max(int(fitting), 1), _LONGEST_LIST)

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
            self._enqueue([call])

    def _lose(self, call: _Call, outcome: Score) -> None:
        """Fail a call that hung or crashed. If its function does nothing else, end the calls that wait for it too."""
        _settle(call, outcome)
        function = call.request.function
        record = self._records[function]
        if not record.silence.answers:
            record.silence.warn("lost", str(outcome.error))
        if not record.losses:
            record.first_loss_at = time.monotonic()
        record.losses, record.list_length = record.losses + 1, 1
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

    def _enqueue(self, calls: list[_Call]) -> None:
        for call in calls:
            (self._shared if call.shares else self._exclusive).append(call)
        self._demand.set()
        self._dispatch()

    def _dispatch(self) -> None:
        for queue in (self._exclusive, self._shared):
            while queue and (free := [worker for worker in self._workers if worker.has_room(queue[0])]):
                calls = [call for call in self._next_list(queue) if not call.wave.ended.cancelled()]
                if not calls:
                    continue
                worker, now = min(free, key=lambda worker: len(worker.calls)), time.monotonic()
                if not worker.calls:
                    worker.busy_since = now
                    worker.busy.set()
                for call in calls:
                    worker.calls[call.request.id], call.sent_at = call, now
                worker.process.send([call.request for call in calls])

    def _next_list(self, queue: deque[_Call]) -> list[_Call]:
        """The next call, and those after it that may go with it. It leaves each other worker as many."""
        calls = [first := queue.popleft()]
        if not first.shares and not first.suspect:
            function = first.request.function
            most = min(self._records[function].list_length, 1 + len(queue) // len(self._workers))
            while len(calls) < most and queue[0].request.function == function and not queue[0].suspect:
                calls.append(queue.popleft())
        return calls


def _pickled(arguments: dict[str, Any]) -> bytes:
    """cloudpickle takes several times as long to start, and texts and numbers don't need it."""
    pickler = pickle if _PLAIN.issuperset(map(type, arguments.values())) else cloudpickle
    pickled: bytes = pickler.dumps(arguments)
    return pickled


def _settle(call: _Call, outcome: Outcome) -> None:
    wave = call.wave
    wave.outcomes[call.request.id] = outcome
    if len(wave.outcomes) == wave.size and not wave.ended.cancelled():
        wave.ended.set_result(None)
