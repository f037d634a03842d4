"""Checks the hosts of a pool before its workers start, and notices when one of them, or a link, is lost."""

import concurrent.futures
import logging
import socket
import threading
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, Self

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rl_config import ConfigError
from rl_controller.ray import probe
from rl_controller.ray.pool import RayResourcePool

log = logging.getLogger(__name__)

_START_SECONDS = 30
"""The least time that a host gets for its first answers."""
_CONNECT_SECONDS = 3
_NAMED = 3
"""How many hosts a message names."""
ray.cloudpickle.register_pickle_by_value(probe)  # type: ignore[no-untyped-call]
_PROBE: Any = ray.remote(num_cpus=0, max_restarts=-1)(probe.Probe)


class HostWatch:
    """Fails every group on the pool once a host, or a link between two, has been silent for `timeout_seconds`.

    Ray notices only a host that its head can't reach. Ranks that can't reach each other would wait for half an hour.
    Here a small process on each host connects to every other's Ray, which opens no port and doesn't depend on how
    long the workers compute. For a pool that lies all on this machine, it does nothing.
    """

    def __init__(self, pool: RayResourcePool, timeout_seconds: float) -> None:
        self._slots, self._timeout = list(pool._reserve()), timeout_seconds
        self._connection, self._closed = self._slots[0].connection, threading.Event()
        nodes = {slot.node["NodeID"]: slot.node for slot in self._slots}
        if all(node["NodeManagerHostname"] == socket.gethostname() for node in nodes.values()):
            nodes = {}
        self._names = {key: f"{n['NodeManagerHostname']} ({n['NodeManagerAddress']})" for key, n in nodes.items()}
        self._by_address = {(n["NodeManagerAddress"], n["NodeManagerPort"]): key for key, n in nodes.items()}
        self._probes = {
            key: _PROBE.options(scheduling_strategy=NodeAffinitySchedulingStrategy(key, soft=False)).remote()
            for key in nodes
        }

    def __enter__(self) -> Self:
        """Refuses hosts that can't all reach each other."""
        if self._probes:
            try:
                self._ask_or_refuse("missing", dict.fromkeys(self._probes, ([],)))
                if self._silences() and (silences := self._silences()):
                    raise ConfigError(f"{_listed(silences)}. Every node must reach every other.")
            except BaseException:
                self.__exit__()
                raise
            threading.Thread(target=self._watch, name="rl-watch-hosts", daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._closed.set()
        with self._connection.held() as is_open:
            for actor in self._probes.values() if is_open else ():
                ray.kill(actor)

    def check_packages(self, distributions: Sequence[str]) -> None:
        """Refuses a host that has other versions than this process of those that this process has."""
        if not self._probes:
            return
        here = probe.Probe().versions(list(distributions))
        hosts_by_fault = defaultdict(list)
        for key, there in self._ask_or_refuse("versions", dict.fromkeys(self._probes, (list(here),))).items():
            faults = [
                f"{name} is {there.get(name, 'missing')} there and {version} here"
                for name, version in here.items()
                if there.get(name) != version
            ]
            if faults:
                hosts_by_fault["; ".join(faults)].append(self._names[key])
        if hosts_by_fault:
            found = " ".join(f"On {_listed(hosts)}, {fault}." for fault, hosts in hosts_by_fault.items())
            raise ConfigError(f"Every node needs the same packages. {found}")

    def unseen(self, paths: Mapping[str, Sequence[int]]) -> dict[str, str]:
        """For each path that isn't there for all of its devices, the hosts that don't see it, as text."""
        asked: dict[str, list[str]] = {key: [] for key in self._probes}
        for path, devices in paths.items():
            for key in asked.keys() & {self._slots[device].node["NodeID"] for device in devices}:
                asked[key].append(path)
        hosts_by_path = defaultdict(list)
        for key, missing in self._ask_or_refuse("missing", {key: (own,) for key, own in asked.items()}).items():
            for path in missing:
                hosts_by_path[path].append(self._names[key])
        return {path: _listed(hosts) for path, hosts in hosts_by_path.items()}

    def loss(self) -> str | None:
        """What has been lost, or is silent just now. A worker often fails of it before the timeout is over."""
        if known := self._slots[0].loss:
            return known
        silences = self._silences()
        return f"{_listed(silences)}." if silences else None

    def _watch(self) -> None:
        since: dict[str, float] = {}
        while not self._closed.wait(min(self._timeout / 10, 5)):
            began, was_whole = time.monotonic(), not since
            since = {silence: since.get(silence, began) for silence in self._silences()}
            if self._closed.is_set():
                return
            if lost := [silence for silence, start in since.items() if time.monotonic() - start >= self._timeout]:
                for slot in self._slots:
                    slot.loss = f"For {self._timeout:g} s (cluster.timeout_seconds): {_listed(lost)}."
                return
            if since and was_whole:
                log.warning("%s. After %g s of that, it counts as lost.", _listed(list(since)), self._timeout)

    def _silences(self) -> list[str]:
        """Each host that doesn't answer, and each broken link between those that do."""
        question = list(self._by_address), _CONNECT_SECONDS
        answers = self._ask("unreachable", dict.fromkeys(self._probes, question), _CONNECT_SECONDS + 2)
        silences = [f"{name} doesn't answer" for key, name in self._names.items() if key not in answers]
        for key, addresses in answers.items():
            for peer in map(self._by_address.__getitem__, addresses):
                if peer in answers:
                    one, other = sorted([self._names[key], self._names[peer]])
                    silences.append(f"{one} and {other} can't reach each other")
        return list(dict.fromkeys(silences))

    def _ask_or_refuse(self, method: str, arguments: Mapping[str, tuple[Any, ...]]) -> dict[str, Any]:
        seconds = max(self._timeout, _START_SECONDS)
        answers = self._ask(method, arguments, seconds)
        if silent := [self._names[key] for key in arguments if key not in answers]:
            raise ConfigError(f"No answer within {seconds:g} s (cluster.timeout_seconds) from {_listed(silent)}.")
        return answers

    def _ask(self, method: str, arguments: Mapping[str, tuple[Any, ...]], seconds: float) -> dict[str, Any]:
        """The answers that come in time, by host."""
        with self._connection.held() as is_open:
            if not is_open:
                return {}
            calls = {key: getattr(self._probes[key], method).remote(*own).future() for key, own in arguments.items()}
        done, _ = concurrent.futures.wait(calls.values(), seconds)
        return {key: call.result() for key, call in calls.items() if call in done and not call.exception()}


def _listed(items: Sequence[str]) -> str:
    more = f" and {len(items) - _NAMED} more" if len(items) > _NAMED else ""
    return ", ".join(items[:_NAMED]) + more
