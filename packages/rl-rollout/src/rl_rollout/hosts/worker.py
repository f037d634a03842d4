"""The program that a host runs: load the user's code, then serve the calls of many sessions at once."""

import asyncio
import atexit
import functools
import os
import pickle
import queue
import resource
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from rl_config import ConfigError
from rl_config.support.child import Parent
from rl_config.support.code import summary
from rl_config.support.process import MACHINERY, descendants, kill_all
from rl_config.support.stand_ins import standing_in
from rl_rollout.hosts.alarms import notice_alarms
from rl_rollout.hosts.calls import CURRENT, RunningCall, shared_loop
from rl_rollout.hosts.children import Children, Process, follow_processes
from rl_rollout.hosts.failure import Failure
from rl_rollout.hosts.protocol import (
    EXIT_SECONDS,
    HEARTBEAT_SECONDS,
    INTERRUPT,
    OUR_FOLDER,
    Blocked,
    Call,
    Load,
    Loaded,
    Opening,
    Program,
    Reply,
    Started,
    Stop,
)

# How long a call has to end once it is stopped.
_STOP_SECONDS = 1.0

type _Jobs = queue.SimpleQueue[Callable[[], None] | None]


@dataclass
class _Session:
    opening: Opening
    jobs: _Jobs
    """Its calls share a thread, since objects such as database connections are tied to theirs."""
    state: Any = None
    call: RunningCall | None = None
    closing: bool = False
    children: Children = field(default_factory=Children)


class _Host:
    """One thread reads the messages. Calls run on a thread for each session, or if `exclusive` on the main thread."""

    def __init__(self, parent: Parent, program: Program, exclusive: bool) -> None:
        self._parent, self._program, self._exclusive = parent, program, exclusive
        self._main_jobs: _Jobs = queue.SimpleQueue()
        self._sessions: dict[int, _Session] = {}
        self._unanswered: dict[int, tuple[RunningCall, _Session]] = {}
        self._has_abandoned = False

    def serve(self) -> None:
        _spawn(self._beat)
        _spawn(self._read)
        _work(self._main_jobs)

    def _beat(self) -> None:
        while True:
            self._parent.set_status(0, time.monotonic())
            time.sleep(HEARTBEAT_SECONDS)

    def _read(self) -> None:
        try:
            while True:
                message = self._parent.receive()
                if not isinstance(message, Stop):
                    self._start(message)
                elif unanswered := self._unanswered.get(message.id):
                    _spawn(self._stop, *unanswered)
        except EOFError:
            self._shut_down()
        except BaseException:
            # Such as no more threads. With this one gone, every call would hang.
            traceback.print_exc()
            os._exit(1)

    def _start(self, message: Call) -> RunningCall:
        if message.opening:
            self._sessions[message.session] = _Session(message.opening, self._new_lane())
        session = self._sessions[message.session]
        session.call = call = RunningCall(message.id, session.children, exclusive=self._exclusive)
        session.closing = message.method == "close"
        self._unanswered[call.id] = call, session
        session.jobs.put(functools.partial(self._run, call, session, message))
        if session.closing and not self._exclusive:
            session.jobs.put(None)
        return call

    def _new_lane(self) -> _Jobs:
        if self._exclusive:
            return self._main_jobs
        jobs: _Jobs = queue.SimpleQueue()
        _spawn(_work, jobs)
        return jobs

    def _run(self, call: RunningCall, session: _Session, message: Call) -> None:
        def invoke() -> Any:
            if session.state is None:
                session.state = self._program.session(*pickle.loads(session.opening.arguments))
            return getattr(session.state, message.method)(*pickle.loads(message.arguments))

        self._send(Started(call.id, threading.get_native_id()))
        stack = ""
        try:
            reply = Reply(call.id, call.run(invoke))
        except BaseException as error:  # Also sys.exit().
            stack = _user_stack(traceback.walk_tb(error.__traceback__)) if call.stopped else ""
            reply = Reply(call.id, failure=Failure.of(error).with_traceback(None))
        if message.method == "close":
            session.state = None
            if session.opening.stateful:
                session.children.end()
            del self._sessions[message.session]
        stopped_at = stack if call.stopped else None
        self._answer(reply._replace(stopped_at=stopped_at, needs_main_thread=call.needs_main_thread))
        call.done.set()

    def _stop(self, call: RunningCall, session: _Session) -> None:
        call.stop()
        if call.done.wait(_STOP_SECONDS):
            return
        if call.on_shared_loop and not _turns(shared_loop().loop):
            self._send(self._blocker())
            return
        stack = _stack_of(call.thread)
        # An async agent that computes without awaiting would slow down every other episode.
        call.interrupt()
        self._has_abandoned = True
        if not session.closing and not self._exclusive:
            stuck, session.jobs = session.jobs, self._new_lane()
            stuck.put(None)
        self._answer(Reply(call.id, stopped_at=stack, abandoned=True))
        call.done.set()

    def _blocker(self) -> Blocked:
        task = asyncio.current_task(shared_loop().loop)
        call = task.get_context().get(CURRENT) if task else None
        return Blocked(call.id if call else None, _stack_of(shared_loop().thread_id))

    def _answer(self, reply: Reply) -> None:
        if self._unanswered.pop(reply.id, None):
            self._send(reply)

    def _send(self, message: Any) -> None:
        # Sessions are closed also if the run has died.
        with suppress(OSError):
            self._parent.send(message)

    def _shut_down(self) -> None:
        deadline = time.monotonic() + EXIT_SECONDS - 2
        for thread in [_spawn(self._close, *item) for item in list(self._sessions.items())]:
            thread.join(max(deadline - time.monotonic(), 0))
        self._main_jobs.put(None)
        if self._has_abandoned or self._sessions:
            # An ordinary exit would wait for the threads that such a call has started.
            time.sleep(_STOP_SECONDS / 2)
            _kill_descendants()
            os._exit(0)

    def _close(self, number: int, session: _Session) -> None:
        call = session.call
        assert call is not None
        if not session.closing:
            if not call.done.is_set():
                self._stop(call, session)
            call = self._start(Call(-number, number, "close", pickle.dumps(()), None))
        call.done.wait()


def _spawn(function: Callable[..., None], *arguments: Any) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def _work(jobs: _Jobs) -> None:
    for job in iter(jobs.get, None):
        job()


def _turns(loop: asyncio.AbstractEventLoop) -> bool:
    turned = threading.Event()
    loop.call_soon_threadsafe(turned.set)
    return turned.wait(_STOP_SECONDS)


def _stack_of(thread: int | None) -> str:
    frame = sys._current_frames().get(thread or 0)
    return _user_stack(reversed(list(traceback.walk_stack(frame)))) if frame else ""


def _user_stack(frames: Iterable[tuple[FrameType, int]]) -> str:
    """The frames from the user's first one on, outermost first."""
    lines: list[str] = []
    for frame, line in frames:
        file = frame.f_code.co_filename
        leads_there = not lines and frame.f_globals.get("__name__", "").startswith(("threading", "rl_config."))
        if not leads_there and not file.startswith((OUR_FOLDER, *MACHINERY)):
            lines.append(f'  File "{file}", line {line} in {frame.f_code.co_name}')
    return "\n".join(lines[:10])


def _kill_descendants() -> None:
    kill_all(descendants(os.getpid()))


def _adopt(process: Process) -> Children | None:
    call = CURRENT.get()
    return call.adopt(process) if call else None


def _on_interrupt(*_: object) -> None:
    if (call := CURRENT.get()) and call.exclusive:
        call.on_signal()


def _load(request: Load) -> tuple[Program, Any]:
    with standing_in():
        program: Program = pickle.loads(request.program)
    program.load()
    if not request.describe:
        return program, None
    children = Children()
    description = RunningCall(0, children, exclusive=False).run(program.describe)
    children.end()
    return program, description


def main(parent: Parent) -> None:
    # Registered first, so that it runs after the user's own handlers.
    atexit.register(_kill_descendants)
    # An episode may take several file descriptors.
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    follow_processes(_adopt)
    signal.signal(INTERRUPT, _on_interrupt)
    try:
        request: Load = parent.receive()
    except EOFError:
        return
    if not request.exclusive:
        notice_alarms()
    try:
        program, description = _load(request)
    except ConfigError as error:
        parent.send(Loaded(error=str(error)))
    except BaseException as error:
        parent.send(Loaded(error=f"{request.key} failed to load: {summary(error)}"))
    else:
        parent.set_status(0, time.monotonic())
        parent.send(Loaded(description))
        _Host(parent, program, request.exclusive).serve()
