"""The Ray actor that one rank's worker lives in."""

import asyncio
import concurrent.futures
import contextlib
import inspect
import os
import pickle
import queue
import threading
import traceback
from collections import Counter
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple

import ray
import torch
from ray._private import worker as ray_worker
from ray.exceptions import RayError
from torch.distributed import PrefixStore, Store  # type: ignore[attr-defined]

from rl_config.support.host import usable_cpus
from rl_config.support.imports import quick_imports
from rl_config.support.threads import sharing_cores
from rl_controller.compat import wrap_rendezvous
from rl_controller.failure import tells_of_lost_peer
from rl_controller.meeting import join_meeting, reserve_port, serve_store
from rl_controller.ray import wire
from rl_controller.remote import Remote, describe
from rl_controller.signing import sign_object_collectives
from rl_controller.worker import ClassWithInitArgs, Worker

HOST = "<host>"
"""The role under which the host's own methods are called."""


def interface_of(address: str) -> str | None:
    import psutil  # Ray brings its own copy.

    interfaces = psutil.net_if_addrs()
    for name, entries in interfaces.items():
        if any(entry.address == address for entry in entries):
            return name
    return None


class Request(NamedTuple):
    """One call for one rank."""

    number: int
    """How many went to this rank before."""
    role: str | None
    method: str
    keep: bool
    message: wire.Message

    def encode(self) -> tuple[Any, ...]:
        # Ray takes long over each argument, and least over bytes.
        return (pickle.dumps(self[:]),) if isinstance(self.message, bytes) else (pickle.dumps(self[:-1]), self.message)

    @classmethod
    def decode(cls, fields: bytes, *parcel: wire.Parcel) -> "Request":
        return cls._make(pickle.loads(fields) + parcel)


class Failure(NamedTuple):
    """What a call returns in place of a result."""

    traceback: str
    error: wire.Message | None
    secondary: bool
    """Whether it looks like the effect of another failure."""

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        # The frames up to the host's last say nothing about the worker.
        frames = frame = error.__traceback__
        while frame and frame.tb_next:
            if frame.tb_frame.f_code.co_filename == __file__:
                frames = frame.tb_next
            frame = frame.tb_next
        packed = None
        with contextlib.suppress(Exception):
            packed = wire.pack(error, copy=True)
        secondary = isinstance(error, torch.distributed.DistError) or tells_of_lost_peer(error)
        return cls("".join(traceback.format_exception(type(error), error, frames)), packed, secondary)

    def answer(self, keep: bool) -> Any:
        # ray.get raises a RayError that it finds in the place of a result.
        return (self, Remote(RayError, self.traceback)) if keep else self


class Host:
    """Runs calls on the process's main thread, in the order Ray delivers them, which is the order they were made."""

    _copies_results = False

    def __init__(self, name: str) -> None:
        self._name = name
        self._worker = Worker()
        self._failure: Failure | None = None
        self._server: Store | None = None

    def __repr__(self) -> str:
        # Ray labels the process's output with this.
        return self._name

    def call(self, *encoded: Any) -> Any:
        """The packed result; or with `keep`, a packed description of it and something that unpickles as it."""
        return self._run(Request.decode(*encoded))

    def _run(self, request: Request) -> Any:
        try:
            return self._refusal(request.keep) or self._answer(self._invoke(request), request.keep)
        except BaseException as error:
            return self._fail(error, request.keep)

    def _method(self, request: Request) -> Any:
        if request.role == HOST:
            return getattr(self, request.method)
        return self._worker._role_method(request.role, request.method)

    def _invoke(self, request: Request) -> Any:
        # The worker's class arrives here, and with it the libraries that it imports.
        with quick_imports() if (request.role, request.method) == (HOST, "build") else contextlib.nullcontext():
            args, kwargs = wire.unpack(request.message, only_reader=True)
        return self._method(request)(*args, **kwargs)

    def _answer(self, result: Any, keep: bool) -> Any:
        packed = wire.pack(result, copy=self._copies_results)
        return (wire.pack(describe(result), copy=True), Remote(wire.unpack, packed)) if keep else packed

    def _fail(self, error: BaseException, keep: bool) -> Any:
        failure = Failure.of(error)
        self._failure = self._failure or failure._replace(secondary=True)
        return failure.answer(keep)

    def _refusal(self, keep: bool) -> Any:
        # A later call could pair up with the collective that the peers are still waiting in.
        return self._failure.answer(keep) if self._failure else None

    def reserve_port(self, address: str) -> int:
        """Where the group's ranks will meet."""
        self._port = reserve_port(address)
        return int(self._port.getsockname()[1])

    def prepare(self, variables: dict[str, str], neighbours: int, folder: str | None) -> None:
        """Set up the process before anything of the user's is imported. `neighbours` includes this rank."""
        threads = max(1, usable_cpus() // neighbours)
        gpus = ",".join(map(str, ray.get_gpu_ids()))
        os.environ.update(variables, OMP_NUM_THREADS=str(threads), CUDA_VISIBLE_DEVICES=gpus)
        # Left to itself gloo offers the address of the host's name, which on many systems is a loopback one.
        # NCCL would take the first interface that it finds, which may face the internet.
        if interface := interface_of(ray_worker.global_worker.node_ip_address):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
        # NCCL's diagnostic service takes commands from anyone on the machine.
        os.environ.setdefault("NCCL_RAS_ENABLE", "0")
        sign_object_collectives()
        torch.set_num_threads(threads)
        if not gpus:
            # For as long as this process lives.
            self._sharing = sharing_cores(threads)
            self._sharing.__enter__()
        if folder:
            os.chdir(folder)
        if gpus and torch.cuda.is_available():
            # Until CUDA is in use, a DeviceMesh would select the device numbered LOCAL_RANK, and only 0 is visible.
            torch.cuda.init()

    def meet(self, files: str | None) -> None:
        """Have `init_process_group` meet at MASTER_ADDR alone, or in files whose names start with `files`.

        Left to itself, it listens on every interface. And even for a loopback address it asks DNS for its peers' names.
        """
        ours, meetings = int(os.environ["MASTER_PORT"]), Counter[int]()

        def create(usual: Any, host: str, port: int, rank: int, size: int, timeout: timedelta, *more: Any) -> Any:
            if port != ours:
                return usual(host, port, rank, size, timeout, *more)
            meetings[size] += 1
            name = f"{size}-{meetings[size]}"
            if files:
                return join_meeting({"file": f"{files}-{name}", "size": size}, timeout)
            if os.environ["RANK"] == "0" and self._server is None:
                self._server = serve_store(self._port, timeout)
            return PrefixStore(name, join_meeting({"host": os.environ["MASTER_ADDR"], "port": port}, timeout))

        wrap_rendezvous(create)

    def build(self, cls_with_init: ClassWithInitArgs) -> None:
        self._worker = cls_with_init.build(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))


class AsyncHost(Host):
    """The host of a worker that has `async def` methods.

    One thread runs the worker's event loop, and stops it for each plain call. So, as inline, the worker's code never
    runs on two threads. Ray's own loop only passes calls on; it may deliver them out of order, hence their numbers.
    """

    _copies_results = True

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._next = 0
        self._early: dict[int, Callable[[], None]] = {}
        self._plain = queue.SimpleQueue[Callable[[], None]]()
        self._tasks: dict[int, asyncio.Task[Any]] = {}
        self._loop = asyncio.new_event_loop()
        # Fetching an argument blocks the worker's thread, not the loop that Ray warns about.
        ray_worker.blocking_get_inside_async_warned = True
        threading.Thread(target=self._work, name="worker", daemon=True).start()

    async def call(self, *encoded: Any) -> Any:
        request, answer = Request.decode(*encoded), concurrent.futures.Future[Any]()
        self._early[request.number] = partial(self._begin, request, answer)
        while self._next in self._early:
            self._loop.call_soon_threadsafe(self._early.pop(self._next))
            self._next += 1
        return await asyncio.wrap_future(answer)

    def cancel(self, number: int) -> None:
        if task := self._tasks.get(number):
            task.cancel()

    def _begin(self, request: Request, answer: concurrent.futures.Future[Any]) -> None:
        keep = request.keep

        async def run() -> None:
            try:
                answer.set_result(self._refusal(keep) or self._answer(await self._invoke(request), keep))
            except asyncio.CancelledError:
                raise
            except BaseException as error:
                answer.set_result(self._fail(error, keep))

        def finish(task: asyncio.Task[Any]) -> None:
            del self._tasks[request.number]
            if task.cancelled():
                answer.set_result((None, Remote(RayError, f"{request.method} was cancelled")) if keep else None)

        is_async = False
        # Looking the method up again, as part of the call, reports whatever goes wrong here.
        with contextlib.suppress(Exception):
            is_async = inspect.iscoroutinefunction(self._method(request))
        if is_async:
            # Eager, so that it starts before a plain call that was made after it.
            self._tasks[request.number] = task = asyncio.Task(run(), loop=self._loop, eager_start=self._plain.empty())
            task.add_done_callback(finish)
        else:
            self._plain.put(lambda: answer.set_result(self._run(request)))
            self._loop.stop()

    def _work(self) -> None:
        try:
            while True:
                asyncio.set_event_loop(self._loop)
                self._loop.run_forever()
                while not self._plain.empty():
                    self._plain.get()()
        except BaseException:
            # A task of the worker's raised SystemExit. With this thread gone, every call would hang.
            traceback.print_exc()
            os._exit(1)
