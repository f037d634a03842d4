"""The driver's connection to Ray."""

import atexit
import concurrent.futures
import contextlib
import logging
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from ipaddress import ip_address
from typing import Any, Self
from unittest.mock import patch

import ray
from ray._private import ray_constants, services
from ray._private import worker as driver
from ray._private.ray_logging import global_worker_stdstream_dispatcher as output
from ray._raylet import GcsClient  # type: ignore[attr-defined]
from ray.exceptions import AuthenticationError

from rl_config import ConfigError
from rl_config.support.endpoints import is_loopback
from rl_config.support.host import total_memory, usable_cpus
from rl_controller.future import wait_for
from rl_controller.ray import head

_JOIN_SECONDS = 20
_START_SECONDS = 120
_OUTPUT_SECONDS = 0.5
"""How long Ray may take to bring a worker's last lines to the driver."""
_WORKER_BYTES = 512 * 2**20
"""About what a process needs that has imported torch."""
_TOKEN_ADVICE = (
    "Ray refuses this token, or found none. Give the one that `ray get-auth-token` prints on the head. Ray takes the "
    "first of RAY_AUTH_TOKEN, the file in RAY_AUTH_TOKEN_PATH and ~/.ray/auth_token. If the cluster was started with "
    "RAY_AUTH_MODE=disabled, set that here too."
)

_lock = threading.RLock()
_current: "Connection | None" = None


@dataclass(frozen=True)
class Node:
    """A node's resources as Ray counts them. On a Ray of our own, `cpus` is how many workers memory could hold."""

    cpus: int
    gpus: int


class Connection:
    """One `ray.init`, whoever made it, and what has to end before it does."""

    def __init__(self, *, is_private: bool) -> None:
        self.is_private = is_private
        self.cleanups: dict[object, Callable[[], None]] = {}
        self.last_worker_ended = 0.0
        self.closing = contextlib.ExitStack()
        self.node: Any = driver.global_worker.node
        atexit.register(self.close)

    def is_open(self) -> bool:
        return self.node is driver.global_worker.node

    @contextlib.contextmanager
    def held(self) -> Iterator[bool]:
        """Yields whether the connection is open, and keeps it so during the block.

        After `ray.shutdown`, any of Ray's functions would start a new Ray.
        """
        with driver._connect_or_shutdown_lock:
            yield self.is_open()

    def close(self) -> None:
        atexit.unregister(self.close)
        with self.closing:
            for cleanup in reversed(list(self.cleanups.values())):
                cleanup()
            time.sleep(max(0, self.last_worker_ended + _OUTPUT_SECONDS - time.monotonic()))


class Session:
    """What `start_ray` returns. Leaving its `with` block ends only what that call started."""

    def __init__(self, connection: Connection, *, opened: bool) -> None:
        self.connection, self._opened = connection, opened

    @property
    def own(self) -> bool:
        """Whether this Ray is a private one, started by `start_ray`."""
        return self.connection.is_private

    @property
    def nodes(self) -> list[Node]:
        resources = [node["Resources"] for node in live_nodes()]
        return [Node(int(node.get("CPU", 0)), int(node.get("GPU", 0))) for node in resources]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._opened:
            self.connection.close()


def start_ray(address: str | None = None) -> Session:
    """Use the Ray that this process is connected to, or join `address` or `RAY_ADDRESS`, or start a private one."""
    global _current
    with _lock:
        if ray.is_initialized():
            if _current is None or not _current.is_open():
                _current = Connection(is_private=False)
            return Session(_current, opened=False)
        if _current is not None:
            _current.close()
        address = address or os.environ.get("RAY_ADDRESS") or "local"
        with contextlib.ExitStack() as stack:
            is_private = address == "local"
            if is_private:
                stop = stack.enter_context(contextlib.ExitStack())
                address = stop.enter_context(_private_ray())
            stack.enter_context(_workers_output_only())
            _join(address, is_private)
            _current = connection = Connection(is_private=is_private)
            if is_private:
                # ray.shutdown() calls this, and its callers expect it to end a Ray that was started for them.
                connection.node.kill_all_processes = lambda **_: stop.close()
            stack.callback(lambda: ray.shutdown() if connection.is_open() else None)
            connection.closing = stack.pop_all()
        return Session(connection, opened=True)


def live_nodes() -> list[dict[str, Any]]:
    nodes = [node for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
    return sorted(nodes, key=lambda node: (_numeric(node["NodeManagerAddress"]), node["NodeID"]))


def _numeric(host: str) -> bytes:
    try:
        return ip_address(host).packed
    except ValueError:
        return host.encode()


@contextlib.contextmanager
def _private_ray() -> Iterator[str]:
    head.ensure_token()
    cpus = max(usable_cpus(), total_memory() // _WORKER_BYTES, 8)
    command = [sys.executable, "-P", head.__file__, str(cpus)]
    pipe = subprocess.PIPE
    with (
        tempfile.TemporaryFile("w+") as errors,
        subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=errors, text=True, start_new_session=True) as process,
    ):
        assert process.stdin
        assert process.stdout
        try:
            if not (address := process.stdout.readline().strip()):
                errors.seek(0)
                raise RuntimeError(f"Ray did not start:\n{errors.read()}")
            yield address
        finally:
            # Closing the pipe would not be noticed while a forked child of the driver holds it too.
            with contextlib.suppress(OSError):
                os.write(process.stdin.fileno(), b"\n")
            process.wait()


def _join(address: str, is_private: bool) -> None:
    seconds = _START_SECONDS if is_private else _JOIN_SECONDS
    problem = f"cannot join the Ray cluster at {address}"
    if "://" in address:
        raise ConfigError(f"{problem}: give HOST:PORT and run on one of its nodes. Ray Client is not supported.")
    try:
        found = services.get_ray_address_from_environment(address, None) if address == "auto" else address
        host, _, port = found.rpartition(":")
        if not (host := host.strip("[]")) or not port.isdigit():
            raise ConnectionError("an address has the form HOST:PORT")
        socket.create_connection((host, int(port)), timeout=5).close()
    except (OSError, OverflowError) as error:
        advice = "Check the address, and that `ray start --head` has run there."
        raise ConfigError(f"{problem}: {str(error).rstrip('.')}. {advice}") from None

    deadline = time.monotonic() + seconds

    def check() -> None:
        if time.monotonic() > deadline:
            raise ConfigError(f"{problem}: no answer in {seconds} s. Is this machine one of its nodes?")

    def in_time(work: Callable[[], object]) -> None:
        done = concurrent.futures.Future[None]()

        def run() -> None:
            try:
                work()
                done.set_result(None)
            except AuthenticationError:
                done.set_exception(ConfigError(f"{problem}: {_TOKEN_ADVICE}"))
            except Exception as error:
                done.set_exception(ConfigError(f"{problem}: {error}"))

        # On the main thread, ray.init would replace the driver's SIGTERM handler.
        threading.Thread(target=run, name="rl-ray-init", daemon=True).start()
        wait_for(done, check)

    if not is_private:
        with _no_native_errors():
            in_time(lambda: GcsClient(address=found))
    with (
        patch.multiple(
            ray_constants,
            # Ray would swap a loopback address for the machine's outside one, which it finds by routing to 8.8.8.8.
            ENABLE_RAY_CLUSTER=ray_constants.ENABLE_RAY_CLUSTER and not is_loopback(host),
            RAY_ENABLE_UV_RUN_RUNTIME_ENV=False,
            RAY_DISABLE_FAILURE_SIGNAL_HANDLER=True,
            NUM_REDIS_GET_RETRIES=1,
        ),
        # Ray points this at its own debugger.
        head.environment({"PYTHONBREAKPOINT": os.environ.get("PYTHONBREAKPOINT", "")}),
    ):
        in_time(lambda: ray.init(found, logging_level=logging.ERROR))


@contextlib.contextmanager
def _no_native_errors() -> Iterator[None]:
    """Ray's C++ prints why it can't connect, and then raises the same."""
    stderr = os.dup(2)
    try:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)


@contextlib.contextmanager
def _workers_output_only() -> Iterator[None]:
    """Ray's own printer mixes in its chatter, on stdout, and holds back lines that several ranks print."""

    def show(data: dict[str, Any]) -> None:
        if str(data["pid"]).isdigit():
            prefix = f"[{data['actor_name'] or data['pid']}] "
            with contextlib.suppress(OSError, ValueError):
                stream = sys.stderr if data["is_err"] else sys.stdout
                stream.write("".join(f"{prefix}{line}\n" for line in data["lines"]))
                stream.flush()

    output.add_handler(__name__, show)
    try:
        with patch.multiple(driver, _worker_logs_enabled=False):
            yield
    finally:
        output.remove_handler(__name__)
