"""What the samples in progress have drawn, in arrays with a line for each, so that no Python runs for a token."""

import itertools
import random
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rl_controller import Routes
from rl_rollout.local.endings import MAY_STOP, STOPS, Endings
from rl_rollout.local.rows import Row

Integers = NDArray[np.integer[Any]]


def grown[T: np.generic](array: NDArray[T], *shape: int) -> NDArray[T]:
    """The array, or if its first axes are shorter than `shape`, a larger one that starts with it and ends in zeros."""
    sizes = [max(wanted, 2 * now) if wanted > now else now for now, wanted in zip(array.shape, shape, strict=False)]
    if sizes == list(array.shape[: len(shape)]):
        return array
    larger = np.zeros((*sizes, *array.shape[len(shape) :]), array.dtype)
    larger[tuple(map(slice, array.shape))] = array
    return larger


class Sample(NamedTuple):
    """A row that has left its seat, with what it drew."""

    row: Row
    ids: NDArray[np.int64]
    logprobs: NDArray[np.float32]
    stopped: bool
    routes: Routes | None = None


class Ticket(NamedTuple):
    """The rows for which some steps were started. A row may leave, and another take its seat, before they end."""

    seats: Integers
    serials: Integers
    steps: Integers
    """How many of the steps count for each row."""


class Seats:
    """A row keeps its seat, which is its line in every array, from its first token to its last.

    Attributes:
        counts: How many tokens each has drawn.
        limits: How many it may draw.
        settings: Its temperature, top-p, top-k and min-p.
        serials: When it took the seat, counted from 1. A free seat has 0.
    """

    def __init__(self, endings: Endings) -> None:
        self.rows: dict[int, Row] = {}
        self.seat_of: dict[Row, int] = {}
        self.counts, self.limits, self.serials, self._ending = (np.zeros(0, np.int64) for _ in range(4))
        self.settings = np.zeros((0, 4), np.float64)
        self._ids, self._logprobs = np.zeros((0, 0), np.int64), np.zeros((0, 0), np.float32)
        self._draws = np.zeros((0, 0), np.float64)
        self._endings, self._free, self._serial = endings, list[int](), itertools.count(1)

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, row: Row) -> int:
        seat, params = self._free.pop() if self._free else len(self.rows), row.params
        if seat >= len(self.counts) or row.limit > self._ids.shape[1]:
            self._grow(seat + 1, row.limit)
        self.rows[seat], self.seat_of[row] = row, seat
        self.counts[seat], self.limits[seat], self.serials[seat] = 0, row.limit, next(self._serial)
        self.settings[seat] = params.temperature, params.top_p, params.top_k, params.min_p
        self._ending[seat] = self._endings.number_of(params)
        self._draws[seat, : row.limit] = np.fromiter(iter(random.Random(row.seed).random, None), np.float64, row.limit)
        return seat

    def leave(self, seat: int, stopped: bool = False, routes: Routes | None = None) -> Sample:
        row, count = self.rows.pop(seat), self.counts[seat]
        del self.seat_of[row]
        self.serials[seat] = 0
        self._free.append(seat)
        return Sample(row, self.ids(seat).copy(), self._logprobs[seat, :count].copy(), stopped, routes)

    def ids(self, seat: int) -> NDArray[np.int64]:
        return self._ids[seat, : self.counts[seat]]

    def draws(self, seats: Integers, places: Integers) -> NDArray[np.float64]:
        """The uniform numbers that decide these rows' tokens at these places. They depend on a row's seed alone."""
        draws: NDArray[np.float64] = self._draws[seats, np.minimum(places, self.limits[seats] - 1)]
        return draws

    def ticket(self, seats: Integers, steps: Integers) -> Ticket:
        return Ticket(seats, self.serials[seats], steps)

    def record(self, ticket: Ticket, tokens: Integers, logprobs: NDArray[np.float32]) -> dict[int, bool]:
        """Adds what was drawn, as [steps, rows]. Returns the seats of rows that are over, and whether each stopped."""
        present = self.serials[ticket.seats] == ticket.serials
        seats, steps = ticket.seats[present], ticket.steps[present]
        tokens, logprobs, before = tokens[:, present], logprobs[:, present], self.counts[seats]
        step = np.arange(len(tokens))[:, None]
        marks = self._endings.marks[self._ending[seats], tokens]
        stops = (marks == STOPS) & (step < steps)
        stopped = stops.any(0)
        taken = np.where(stopped, stops.argmax(0) + 1, steps)
        real = step < taken
        if not np.isfinite(logprobs[real]).all():
            raise FloatingPointError("The model's logits are not finite. Its weights may have diverged.")
        places = np.broadcast_to(seats, real.shape)[real], (before + step)[real]
        self._ids[places], self._logprobs[places] = tokens[real], logprobs[real]
        self.counts[seats] += taken
        for column in np.flatnonzero(((marks == MAY_STOP) & real).any(0)):
            seat = seats[column]
            length = self._endings.stop_length(self.rows[seat], self.ids(seat), before[column])
            if length is not None:
                self.counts[seat], stopped[column] = length, True
        over = stopped | (self.counts[seats] == self.limits[seats])
        return dict(zip(seats[over].tolist(), stopped[over].tolist(), strict=True))

    def _grow(self, seats: int, tokens: int) -> None:
        self.counts, self.limits = grown(self.counts, seats), grown(self.limits, seats)
        self.serials, self._ending = grown(self.serials, seats), grown(self._ending, seats)
        self.settings = grown(self.settings, seats)
        self._ids, self._logprobs = grown(self._ids, seats, tokens), grown(self._logprobs, seats, tokens)
        self._draws = grown(self._draws, seats, tokens)
