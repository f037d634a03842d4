"""Chooses which of several equal replicas serves a request."""

import contextlib
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence


class Router[R]:
    """Requests with one key share a replica while any of them is in progress. Others go to the least loaded."""

    def __init__(self, replicas: Sequence[R]) -> None:
        self._replicas = replicas
        self._loads = [0] * len(replicas)
        self._homes: dict[Hashable, int] = {}
        self._users: Counter[Hashable] = Counter()

    @contextlib.contextmanager
    def route(self, key: Hashable) -> Iterator[R]:
        """The replica for a request, which counts as its load until the block ends."""
        index = self._homes.setdefault(key, self._loads.index(min(self._loads)))
        self._loads[index] += 1
        self._users[key] += 1
        try:
            yield self._replicas[index]
        finally:
            self._loads[index] -= 1
            self._users[key] -= 1
            if not self._users[key]:
                del self._users[key], self._homes[key]
