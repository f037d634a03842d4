"""The environments of episodes, on their way to a reward function."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

from rl_config.support.pickling import pack, unpack


class Environments(Sequence[Any]):
    """Copies that are unpacked on first use, so that a function which ignores them can't fail for their sake."""

    def __init__(self, environments: Iterable[Any]) -> None:
        self._packed = [pack(environment) for environment in environments]

    def __len__(self) -> int:
        return len(self._packed)

    def __getitem__(self, index: Any) -> Any:
        return self._unpacked[index]

    @functools.cached_property
    def _unpacked(self) -> list[Any]:
        return [unpack(packed) for packed in self._packed]
