"""Runs a group's workers as Ray actors, and watches them."""

import asyncio
import contextlib
import inspect
import logging
import os
import queue
import socket
import threading
import time
import uuid
from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Any

import ray
from ray.core.generated.gcs_pb2 import ActorTableData  # type: ignore[attr-defined]

from rl_config import ConfigError
from rl_config.support.endpoints import is_loopback
from rl_controller.dispatch import Call
from rl_controller.failure import Health, WorkerError
from rl_controller.fused import role_classes
from rl_controller.future import POLL_SECONDS
from rl_controller.ray import head, wire
from rl_controller.ray.environment import given_runtime_env, passed_on, with_drivers_variables
from rl_controller.ray.host import HOST, AsyncHost, Failure, Host, Request
from rl_controller.ray.pool import RayResourcePool
from rl_controller.ray.reply import RayReply
from rl_controller.signing import TOKEN, drivers_token
from rl_controller.worker import ClassWithInitArgs

log = logging.getLogger(__name__)

_CLOSE_SECONDS = 3
_CAUSE_SECONDS = 2
"""How long an error that looks like an effect waits for its cause to be reported."""
_LOOKS_PER_SECOND = 250
"""Of all groups' watchers together, since each of a thousand replicas may be a group. A report wakes one at once."""
_HOST: Any = ray.remote(Host)
# Every call in flight counts towards the limit, and one held back by it could be the one that the others wait for.
_ASYNC_HOST: Any = ray.remote(max_concurrency=1_000_000)(AsyncHost)  # type: ignore[call-overload]
_slots_lock = threading.Lock()


class RayExecutor:
    remote = True

    def __init__(
        self,
        pool: RayResourcePool,
        cls_with_init: ClassWithInitArgs,
        health: Health,
        *,
        name: str | None,
        timeout: float,
    ) -> None:
        runtime_env = given_runtime_env(cls_with_init.options, pool.use_gpu)
        self._classes, self._health = role_classes(cls_with_init), health
        self._title = "+".join(role for role in self._classes if role) or cls_with_init.cls.__name__
        self._slots = list(pool._reserve())
        self._connection = self._slots[0].connection
        self._sent = [0] * len(self._slots)
        self._open: dict[RayReply, None] = {}
        self._sending = threading.RLock()
        self._reports = queue.SimpleQueue[tuple[int, RayReply, Any] | None]()
        self._stopping, self._stopped = False, threading.Event()
        self._closing = self.abandoned = False
        self.actors: list[Any] = []
        prefix = name or f"{self._title}-{uuid.uuid4().hex[:8]}"
        self.names = [f"{prefix}-{rank}" for rank in range(len(self._slots))]
        with _slots_lock:
            if full := next((slot for slot in self._slots if slot.users >= slot.room), None):
                raise ConfigError(f"a device of the pool already holds its max_colocate_count={full.room} groups")
            for slot in self._slots:
                slot.users += 1
        self._connection.cleanups[self] = self.shutdown
        threading.Thread(target=self._watch, name=f"rl-watch-{self._title}", daemon=True).start()
        try:
            self._start(pool, cls_with_init, runtime_env, timeout)
        except BaseException:
            self._stop()
            raise

    def _start(
        self, pool: RayResourcePool, cls_with_init: ClassWithInitArgs, runtime_env: dict[str, Any], timeout: float
    ) -> None:
        self.master_address: str = self._slots[0].node["NodeManagerAddress"]
        machines = [(slot.node["NodeManagerHostname"], slot.node["NodeManagerAddress"]) for slot in self._slots]
        here = {hostname for hostname, _ in machines} == {socket.gethostname()}
        runtime_env = with_drivers_variables(runtime_env, here)
        methods = [m for cls in self._classes.values() for _, m in inspect.getmembers(cls, inspect.isroutine)]
        host = _ASYNC_HOST if any(map(inspect.iscoroutinefunction, methods)) else _HOST
        with self._connection.held():
            for rank, slot in enumerate(self._slots):
                placed = host.options(
                    **slot.options(), name=self.names[rank], runtime_env=runtime_env, enable_task_events=False
                )
                self.actors.append(placed.remote(f"{self._title} {rank}"))
        everyone, deadline = range(len(self.actors)), time.monotonic() + timeout

        def set_up(method: str, calls: dict[int, Call]) -> list[Any]:
            reply = self.submit(HOST, method, calls)
            if not reply.ends_by(deadline):
                raise WorkerError(f"the processes of {self._title} did not start within {timeout} s")
            return reply.values()

        self.master_port = str(*set_up("reserve_port", {0: Call((self.master_address,), {})}))
        shared = passed_on() if self._connection.is_private else {}
        shared |= head.LOOPBACK if is_loopback(self.master_address) else {}
        shared |= runtime_env["env_vars"] | {"MASTER_ADDR": self.master_address, "MASTER_PORT": self.master_port}
        shared |= {"WORLD_SIZE": str(len(everyone)), TOKEN: drivers_token()}
        neighbours, calls = Counter(machines), {}
        for rank, local, size in zip(everyone, pool.local_rank_list(), pool.local_world_size_list(), strict=True):
            variables = shared | {"RANK": str(rank), "LOCAL_RANK": str(local), "LOCAL_WORLD_SIZE": str(size)}
            calls[rank] = Call((variables, neighbours[machines[rank]], os.getcwd() if here else None), {})
        set_up("prepare", calls)
        files = None
        if here and is_loopback(self.master_address):
            files = os.path.join(self._connection.node.get_session_dir_path(), f"meeting-{uuid.uuid4().hex}")
        set_up("meet", dict.fromkeys(everyone, Call((files,), {})))
        self.submit(HOST, "build", dict.fromkeys(everyone, Call((cls_with_init,), {}))).values()

    def submit(self, role: str | None, method: str, calls: Mapping[int, Call], keep: bool = False) -> RayReply:
        self._health.check()
        if self._stopping or not self._connection.is_open():
            raise RuntimeError(f"cannot call {self._title}.{method}: the group or its Ray is shut down")
        if role != HOST and not hasattr(self._classes[role], method):
            raise AttributeError(f"{self._classes[role].__name__} has no method {method!r}")
        messages = wire.pack_calls(list(calls.values()))
        reply = RayReply(self._connection, role, method, list(calls))
        # Two threads must not reach the ranks in different orders.
        with self._sending:
            self._open[reply] = None
            try:
                for rank, message in zip(calls, messages, strict=True):
                    send = self.actors[rank].call.options(num_returns=2) if keep else self.actors[rank].call
                    answer = send.remote(*Request(self._sent[rank], role, method, keep, message).encode())
                    reply.numbers[rank] = self._sent[rank]
                    self._sent[rank] += 1
                    if keep:
                        answer, reference = answer
                        reply.references.append(reference)
                    answer._on_completed(partial(self._receive, reply, rank, answer))
            except BaseException as error:
                self._health.fail(method, WorkerError(f"{self._title}.{method} reached only some ranks: {error!r}"))
                raise
        if self._stopping:
            self._end_calls()
        return reply

    async def run_async(self, role: str | None, method: str, calls: Mapping[int, Call]) -> list[Any]:
        reply = self.submit(role, method, calls)
        try:
            await asyncio.wrap_future(reply.outcome)
        except asyncio.CancelledError:
            # The group may have failed or been shut down meanwhile.
            with contextlib.suppress(Exception):
                self.submit(HOST, "cancel", {rank: Call((number,), {}) for rank, number in reply.numbers.items()})
            raise
        if any(answer is None for answer in reply.answers.values()):
            raise asyncio.CancelledError(f"{method} was cancelled in the worker")
        return reply.values()

    def snapshot(self, value: Any) -> Any:
        return wire.unpack(wire.pack(value))

    def shutdown(self) -> None:
        self._closing = True
        try:
            if not (self._stopping or self._health.failure) and self._connection.is_open():
                reply = self.submit(None, "close", dict.fromkeys(range(len(self.actors)), Call((), {})))
                if not reply.ends_by(time.monotonic() + _CLOSE_SECONDS):
                    log.info("%s did not close within %d s, and is killed.", self._title, _CLOSE_SECONDS)
        finally:
            self._stop()

    def _stop(self) -> None:
        self._stopping = True
        self._reports.put(None)
        # The watcher does the killing, so that a cluster that has stopped answering can't hang the caller.
        self._stopped.wait(_CLOSE_SECONDS)

    def _receive(self, reply: RayReply, rank: int, reference: Any, answer: Any) -> None:
        # This runs on a thread of Ray's, which must not wait for Ray. Ray aborts if `reference` is dropped before.
        if isinstance(answer, Failure | BaseException):
            self._reports.put((rank, reply, answer))
            return
        reply.answers[rank] = answer
        if len(reply.answers) == len(reply.ranks):
            self._open.pop(reply, None)
            reply.end()

    def _watch(self) -> None:
        """Find the first cause of a failure, and end the processes after that or when told to."""
        suspect: tuple[float, str, WorkerError] | None = None
        try:
            while not (self._stopping or self._health.failure) and self._connection.is_open():
                if loss := self._slots[0].loss:
                    self._health.fail("", WorkerError(loss))
                if self.abandoned and not self._closing and not self._open:
                    self._closing = True
                    threading.Thread(target=self.shutdown, daemon=True).start()
                pause = max(POLL_SECONDS, len(self._connection.cleanups) / _LOOKS_PER_SECOND)
                try:
                    report = self._reports.get(timeout=pause)
                except queue.Empty:
                    report = self._find_death()
                if report:
                    rank, reply, problem = report
                    error = self._explain(rank, reply, problem)
                    secondary = isinstance(problem, Failure) and problem.secondary
                    if self._closing:
                        # Nobody is left to raise it to, and the other ranks may still be closing.
                        if isinstance(problem, Failure) and not secondary:
                            log.warning("%s", error)
                        if reply.method == "close":
                            self._receive(reply, rank, None, None)
                        else:
                            reply.end(error)
                        continue
                    if not secondary:
                        self._health.fail(reply.method, error)
                    suspect = suspect or (time.monotonic() + _CAUSE_SECONDS, reply.method, error)
                if suspect and time.monotonic() > suspect[0]:
                    self._health.fail(*suspect[1:])
        finally:
            self._stopping = True
            self._kill()

    def _find_death(self) -> tuple[int, RayReply, Any] | None:
        with self._connection.held() as is_open:
            for rank, actor in enumerate(self.actors if is_open else ()):
                # A call that is under way will report the death itself, with the reason.
                if actor._get_local_state() == ActorTableData.DEAD and not self._is_busy(rank):
                    return rank, RayReply(self._connection, None, "", [rank]), None
        return None

    def _is_busy(self, rank: int) -> bool:
        return any(rank in reply.ranks and rank not in reply.answers for reply in list(self._open))

    def _explain(self, rank: int, reply: RayReply, problem: Failure | BaseException | None) -> WorkerError:
        if reply.role in (HOST, None):
            who = f"{self._title}.{'__init__' if reply.role else reply.method}".rstrip(".")
        else:
            who = f"{self._classes[reply.role].__name__}.{reply.method} (role {reply.role})"
        if not isinstance(problem, Failure):
            return WorkerError(f"{who}: rank {rank} died. {problem or 'It was not running a call.'}", rank)
        error = WorkerError(f"{who} failed on rank {rank}:\n{problem.traceback.rstrip()}", rank)
        with contextlib.suppress(Exception):
            error.__cause__ = wire.unpack(problem.error) if problem.error else None
        return error

    def _kill(self) -> None:
        self._end_calls()
        try:
            with self._connection.held() as is_open:
                if is_open:
                    for actor in self.actors:
                        ray.kill(actor)
        finally:
            with _slots_lock:
                for slot in self._slots:
                    slot.users -= 1
            self._connection.last_worker_ended = time.monotonic()
            self._connection.cleanups.pop(self, None)
            self._stopped.set()

    def _end_calls(self) -> None:
        for reply in list(self._open):
            self._open.pop(reply, None)
            try:
                self._health.check()
                raise RuntimeError(f"{self._title} was shut down during a call to {reply.method}")
            except Exception as error:
                reply.end(error)
