"""The plain order of a data set."""

import random
from array import array


class Epochs:
    """`count` rows, one epoch after another. With `shuffle`, each epoch has its own seeded order."""

    def __init__(self, count: int, seed: int, shuffle: bool) -> None:
        self._count, self._seed, self._shuffle = count, seed, shuffle
        self._epoch: int | None = None
        self._order = array("I")

    def row_at(self, place: int) -> int:
        epoch, index = divmod(place, self._count)
        if not self._shuffle:
            return index
        if epoch != self._epoch:
            self._order = array("I", random.Random(f"{self._seed} {epoch}").sample(range(self._count), self._count))
            self._epoch = epoch
        return self._order[index]
