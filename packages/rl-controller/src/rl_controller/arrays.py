"""The numbers that a sample has for each token, which stay arrays from the sampler to the batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

Routes = NDArray[Any]
"""The experts that tokens took, as [tokens, layers with experts, chosen]: uint8, or with over 256 int16."""


class PerToken[T]:
    """A dataclass field that takes a list or an array, and reads as a list.

    Users' code gets real lists, which tokenizers, `+` and JSON all take. Our own code asks `array_of` instead, so that
    no Python object is made for each token. Once the field is read, the list replaces the array, and may be changed.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, record: object, owner: type | None = None) -> list[T]:
        if record is None:
            raise AttributeError(self._name)  # This tells `dataclass` that the field has no default.
        stored = vars(record)
        if isinstance(stored[self._name], np.ndarray):
            stored[self._name] = stored[self._name].tolist()
        values: list[T] = stored[self._name]
        return values

    def __set__(self, record: object, values: Sequence[T] | NDArray[Any]) -> None:
        vars(record)[self._name] = values


def array_of(record: object, field: str, dtype: DTypeLike) -> NDArray[Any]:
    """A `PerToken` field as an array, which is not to be changed."""
    return np.asarray(record.__dict__[field], dtype)
