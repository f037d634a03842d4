"""The scheduler of the fast path: which rows run, and on which pages."""

import heapq
from collections import deque

import numpy as np

from rl_rollout.local.decoders.runner import Drawn, Runner
from rl_rollout.local.layout import Burst, Segment
from rl_rollout.local.pages import KeptTurns, Pages, Prompts, pages_for
from rl_rollout.local.rows import Row, Waiting
from rl_rollout.local.seats import Integers, Sample, Seats, Ticket
from rl_rollout.local.tables import Tables

# A row enters only if all can then draw this many more tokens, so that it isn't set aside at once.
_HEADROOM = 64


class PagedDecoder:
    """Rows take pages as they grow. When none are left, kept turns give way, and then the newest rows.

    A row that is set aside keeps its seat, with its tokens and its uniform numbers. Later it is read again and goes on.
    The host starts a burst of steps before it looks at the one before, so the device never waits for it.
    """

    def __init__(self, runner: Runner, seats: Seats, max_pages: int) -> None:
        self.seats = seats
        self._runner, self._pages, self._tables = runner, Pages(max_pages), Tables()
        self._prompts = Prompts(self._pages)
        self._kept = KeptTurns(self._pages, self._prompts)
        # A heap of serials and seats, so that the oldest comes back first.
        self._set_aside: list[tuple[int, int]] = []
        self._started: deque[tuple[Ticket, Drawn]] = deque()
        self._prepared = False

    @property
    def keeps(self) -> bool:
        return bool(self._kept)

    def advance(self, waiting: Waiting) -> tuple[int, list[Sample]]:
        segments = self._admit(waiting)
        if not self._prepared and self.seats:
            self._runner.prepare(len(self.seats), int(self.seats.limits.max()))
            self._prepared = True
        if segments:
            self._runner.cache.reserve(self._pages.count, self._pages.limit)
            self._runner.read(segments)
        ahead = self._runner.bursts_ahead if self._start_burst() else 0
        if len(self._started) <= ahead:
            return 0, []
        ticket, drawn = self._started.popleft()
        tokens, logprobs = drawn.result()
        over = self.seats.record(ticket, tokens, logprobs)
        return len(tokens), [self._finish(seat, stopped) for seat, stopped in over.items()]

    def drop(self, seat: int) -> None:
        if seat in self._tables.prompts:
            self._free(seat)
        else:
            self._set_aside.remove((self.seats.serials[seat], seat))
            heapq.heapify(self._set_aside)
        self.seats.leave(seat)

    def _admit(self, waiting: Waiting) -> list[Segment]:
        """Lets rows in while they fit, first those set aside. Returns what the model must read for them."""
        segments: list[Segment] = []
        promised: int | None = None
        while row := self.seats.rows[self._set_aside[0][1]] if self._set_aside else waiting.first():
            if not self._set_aside and len(self.seats) >= self._runner.max_rows:
                break
            if promised is None:
                promised = int(self._tables.missing(self._tables.unfinished(), _HEADROOM).sum())
            drawn = int(self.seats.counts[self._set_aside[0][1]]) if self._set_aside else 0
            length = len(row.history) + drawn
            own = pages_for(length + min(row.limit - drawn, _HEADROOM))
            shared = 0 if row.prompt in self._prompts else pages_for(len(row.prompt) - 1)
            if promised + own + shared > self._pages.available + self._kept.page_count:
                self._prompts.close_idle(spared=row.prompt)
            if promised + own + shared > self._pages.available + self._kept.page_count and self._tables.prompts:
                break
            if self._set_aside:
                _, seat = heapq.heappop(self._set_aside)
            else:
                waiting.remove(row)
                seat = self.seats.take(row)
            self._make_room(shared)
            segments += self._enter(seat, row)
            promised += own - pages_for(length)
        self._prompts.close_idle(spared=row.prompt if row else None)
        return segments

    def _enter(self, seat: int, row: Row) -> list[Segment]:
        segments = []
        prompt, known = self._prompts.use(row.prompt)
        if known < prompt.length:
            segments.append(Segment(row.prompt[known:-1], known, prompt))
        own_ids = np.concatenate([(row.prompt[-1], *row.history), self.seats.ids(seat)])
        known, pages = self._kept.take(prompt, row.history)
        missing = pages_for(len(own_ids) - 1) - len(pages)
        self._make_room(missing)
        pages += self._pages.take(missing)
        if known < len(own_ids) - 1:
            segments.append(Segment(own_ids[known:-1], known, prompt, pages))
        self._tables.add(seat, prompt, pages, own_ids, row.limit - self.seats.counts[seat])
        return segments

    def _make_room(self, pages: int) -> bool:
        while pages > max(self._pages.available, 0) and self._kept:
            self._kept.forget_oldest()
            self._prompts.close_idle()
        return pages <= max(self._pages.available, 0)

    def _start_burst(self) -> bool:
        seats, tables = self._rows_with_pages(), self._tables
        if not len(seats):
            return False
        remaining, inputs = tables.remaining[seats], tables.inputs[seats]
        steps = np.minimum(remaining, self._runner.burst_steps)
        draws = self.seats.draws(seats, self.seats.limits[seats] - remaining + np.arange(steps.max())[:, None])
        burst = Burst(tables.advance(seats, steps), seats, inputs, self.seats.settings[seats], draws)
        self._runner.cache.reserve(self._pages.count, self._pages.limit)
        self._started.append((self.seats.ticket(seats, steps), self._runner.decode(burst)))
        return True

    def _rows_with_pages(self) -> Integers:
        """Gives the rows their pages for a burst, and returns their seats. None, if the host must catch up first."""
        while True:
            seats = self._tables.unfinished()
            missing = self._tables.missing(seats, self._runner.burst_steps)
            wanted = int(missing.sum())
            if wanted > self._pages.available:
                self._prompts.close_idle()
            if self._make_room(wanted) or len(self._tables.prompts) == 1:
                self._tables.extend(seats, missing, self._pages.take(wanted))
                return seats
            if self._started:
                return seats[:0]
            newest = int(seats[self.seats.serials[seats].argmax()])
            self._free(newest)
            heapq.heappush(self._set_aside, (self.seats.serials[newest], newest))

    def _free(self, seat: int) -> None:
        prompt, pages = self._tables.remove(seat)
        self._pages.give_back(pages)
        self._prompts.release(prompt)

    def _finish(self, seat: int, stopped: bool) -> Sample:
        """Steps that are still running may write to the row's pages. Whatever reuses them runs after those."""
        sample = self.seats.leave(seat, stopped)
        if not sample.row.continues:
            self._free(seat)
            return sample
        # The model has yet to read the last token.
        read = (*sample.row.history, *sample.ids[:-1].tolist())
        prompt, pages = self._tables.remove(seat)
        needed = pages_for(1 + len(read))
        self._kept.put(prompt, read, pages[:needed])
        self._pages.give_back(pages[needed:])
        return sample
