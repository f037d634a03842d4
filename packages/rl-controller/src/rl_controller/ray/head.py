"""Starts Ray's processes so that they contact nothing but loopback.

Run as a script, it is the parent of a private Ray. That keeps Ray out of the driver's process group and environment,
and leaves someone to clean up after a driver that is killed. It avoids this package, which would import torch.
"""

import contextlib
import ctypes
import os
import secrets
import shutil
import signal
import site
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from unittest.mock import patch

import ray
from ray._private import ray_constants
from ray._private.accelerators import tpu
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "VLLM_HOST_IP": "127.0.0.1"}
"""What keeps the workers' own traffic on this machine."""

_ONE_MACHINE = LOOPBACK | {"NCCL_SOCKET_IFNAME": "lo", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # A cluster that ray.init did not start reports even that reporting is off. This is no address.
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_num_workers_soft_limit": "0",
    "RAY_enable_metrics_collection": "0",
}


@contextlib.contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
    """Unlike `patch.dict`, it leaves alone what others set meanwhile."""
    before = {name: os.environ.get(name) for name in values}
    try:
        os.environ.update(values)
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name, None)
            if value is not None:
                os.environ[name] = value


def ensure_token() -> None:
    """Ray's processes admit only those who share a token. Without the user's, Ray would write one into their home."""
    if not AuthenticationTokenLoader.instance().has_token(ignore_auth_mode=True):
        # It stays set, because Ray remembers a token for the life of the process.
        os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
        AuthenticationTokenLoader.instance().reset_cache()


def quiet_variables(home: Path) -> dict[str, str]:
    """The variables with which a node contacts nothing but its cluster. It makes `home`, for Ray's processes."""
    home.mkdir(exist_ok=True)
    # Without this file, the head asks the cloud metadata services where it is.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return _QUIET | {"HOME": str(home), "PYTHONUSERBASE": site.getuserbase()}


@contextlib.contextmanager
def isolated(folder: str) -> Iterator[None]:
    """Nodes started inside this block stay on loopback, and keep their files in `folder`."""
    ensure_token()
    paths = {"RAY_TMPDIR": folder}
    if (token := Path.home() / ".ray" / "auth_token").exists():
        paths["RAY_AUTH_TOKEN_PATH"] = os.environ.get("RAY_AUTH_TOKEN_PATH", str(token))
    with (
        environment(_ONE_MACHINE | quiet_variables(Path(folder, "home")) | paths),
        # Ray reads its variables into constants on import, which may be long past.
        patch.multiple(ray_constants, ENABLE_RAY_CLUSTER=False, RAY_ENABLE_UV_RUN_RUNTIME_ENV=False),
        # With the dashboard off, that server's only job is the usage report. It is also the slowest part to start.
        patch.multiple(Node, start_api_server=lambda *_, **__: None),
        # Of the accelerators, only a TPU makes Ray ask a metadata service.
        patch.multiple(tpu, _get_tpu_metadata=lambda *_, **__: None),
    ):
        yield


def private_folder() -> str:
    # Ray puts sockets about 70 characters below it, and the path of a socket may have only 107.
    return tempfile.mkdtemp(prefix="rl-ray-", dir=None if len(tempfile.gettempdir()) <= 12 else "/tmp")


def _serve(cpus: int) -> None:
    """Print the address of a new Ray, and keep it until stdin has input or ends."""
    if sys.platform == "linux":
        set_child_subreaper = 36
        ctypes.CDLL(None).prctl(set_child_subreaper, 1, 0, 0, 0)
    # Ray's processes must not hold the pipes, whose ends tell each side that the other has gone.
    lifeline, answer = os.dup(0), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    folder = private_folder()

    def end(code: int) -> None:
        import psutil  # Ray brings its own copy.

        while children := psutil.Process().children(recursive=True):
            for child in children:
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.kill()
            with contextlib.suppress(ChildProcessError):
                os.wait()
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(code)

    def watch() -> None:
        os.read(lifeline, 1)
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    signal.signal(signal.SIGTERM, lambda *_: end(0))
    threading.Thread(target=watch, daemon=True).start()
    try:
        with isolated(folder):
            settings = RayParams(num_cpus=cpus, include_dashboard=False, no_monitor=True)
            node = Node(settings, head=True, shutdown_at_exit=False, ray_init_cluster=True)
        print(node.gcs_address, file=answer, flush=True)
        while True:
            os.wait()  # Orphaned workers become children of this process.
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)
    finally:
        end(1)


if __name__ == "__main__":
    ray.logger.setLevel("ERROR")
    _serve(int(sys.argv[1]))
