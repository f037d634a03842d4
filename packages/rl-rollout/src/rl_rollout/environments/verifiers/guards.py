"""Keeps verifiers on this machine, and keeps it from running a model's code.

By default it rents a sandbox, opens a tunnel to it, gives the model a shell and asks a hosted judge. Its runtime for
this machine runs any command bare. What can be seen beforehand is refused then, and the rest when it is tried.
"""

import functools
import inspect
import os
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from typing import Any, NoReturn
from urllib.parse import urlsplit

import httpx
from verifiers.v1 import runtimes
from verifiers.v1.clients import base as base_client
from verifiers.v1.clients import eval as relay_client
from verifiers.v1.configs import client as client_configs
from verifiers.v1.mcp import launch

from rl_config import ConfigError
from rl_config.support.endpoints import takes_proxy

REFUSALS: ContextVar[list[str]] = ContextVar("refusals")
"""Those of the current episode. A task may catch the error, and give a reward that means nothing."""

_NO_RUNTIME = "That needs one of verifiers' containers, which aren't supported, and a model's code is never run bare."


def check_task(task: Any) -> None:
    """Raises `ConfigError` if the task is known to need a runtime or the hosted judge."""
    data = task.data
    if task.NEEDS_CONTAINER or data.image or data.skills or data.network_block or "*" not in data.network_allow:
        raise ConfigError(f"The task asks for an image, skills, a network policy or a container. {_NO_RUNTIME}")
    for client in _clients(task.config):
        _check_endpoint(client)
    scorers = [*task.hooks("reward"), *task.hooks("metric"), *(one.score for one in task.plugged_judges())]
    for scorer in scorers:
        runtime = inspect.signature(scorer).parameters.get("runtime")
        if runtime and runtime.default is runtime.empty:
            raise ConfigError(f"`{scorer.__name__}` takes a `runtime` to run commands in. {_NO_RUNTIME}")
    check_toolsets(task.toolsets(task.config))


def check_toolsets(toolsets: list[Any]) -> None:
    for toolset in toolsets:
        config = toolset.config
        if not config.url and (getattr(config, "colocated", False) or config.runtime.type != "subprocess"):
            raise ConfigError(f"The tools of {type(toolset).__name__} ask for a runtime. {_NO_RUNTIME}")


@functools.cache
def install_guards() -> None:
    """From now on, in this process, verifiers' runtimes run only tool servers, and its hosted judge is refused."""
    base_client.build_async_httpx = relay_client.build_async_httpx = _checked_client
    runtimes._runtime_cls = lambda _: _NoRuntime
    launch.provision_runtime = _tool_server_runtime


def _checked_client(config: Any) -> httpx.AsyncClient:
    """The client through which verifiers reaches any model, be it a judge or the policy."""
    _check_endpoint(config)
    return httpx.AsyncClient(
        timeout=httpx.Timeout(**config.timeout.model_dump()),
        limits=base_client.DEFAULT_LIMITS,
        verify=_certificates(),
        trust_env=takes_proxy(urlsplit(config.base_url).hostname or ""),
    )


# Each episode has a client, and loading certificates would take longer than a short episode.
_certificates = functools.cache(httpx.create_ssl_context)


class _NoRuntime(runtimes.Runtime):  # type: ignore[misc]
    """Stands in for each kind of runtime. It is local, so no tunnel is opened to it."""

    def __init__(self, _: Any, name: str | None = None) -> None:
        super().__init__(name)
        self.config, self.info = runtimes.SubprocessConfig(), runtimes.SubprocessRuntimeInfo()

    async def start(self) -> None:
        """It has nothing to start."""

    async def alive(self) -> bool:
        return True

    async def run(self, *_: Any, **__: Any) -> NoReturn:
        _refuse(f"The task tried to use commands or files in its runtime. {_NO_RUNTIME}")

    write = _read = open_process = run_background = run


@asynccontextmanager
async def _tool_server_runtime(config: Any) -> AsyncIterator[Any]:
    if config.type != "subprocess":
        _refuse(f"A tool server asks for the runtime `{config.type}`. {_NO_RUNTIME}")
    runtime = runtimes.SubprocessRuntime(config)
    try:
        await runtime.start()
        yield runtime
    finally:
        # It ends the server, and then removes its folder in a thread. None can start while Python exits.
        with suppress(RuntimeError):
            await runtime.stop()
        runtime.cleanup()


def _check_endpoint(config: Any) -> None:
    host = urlsplit(config.base_url).hostname or ""
    allowed = urlsplit(os.environ.get("PRIME_INFERENCE_URL", "")).hostname
    if host.endswith(client_configs.PRIME_INFERENCE_HOST) and host != allowed:
        _refuse(
            f"A judge would send the model's replies to {host}, verifiers' default. "
            "Give it another `base_url`, or name its address in the environment variable PRIME_INFERENCE_URL."
        )


def _clients(value: Any) -> Iterator[Any]:
    """The settings of each endpoint in a config."""
    if isinstance(value, client_configs.BaseClientConfig):
        yield value
    elif isinstance(value, list) or hasattr(type(value), "model_fields"):
        for item in value if isinstance(value, list) else vars(value).values():
            yield from _clients(item)


def _refuse(reason: str) -> NoReturn:
    REFUSALS.get([]).append(reason)
    raise ConfigError(reason)
