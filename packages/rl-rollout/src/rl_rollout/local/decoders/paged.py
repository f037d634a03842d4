"""The scheduler of the fast path: which rows run, and on which pages and states."""

import heapq
from collections import deque
from dataclasses import dataclass, field

import numpy as np

from rl_controller import Routes
from rl_rollout.local.decoders.runner import Drawn, Runner
from rl_rollout.local.layout import Burst, Segment
from rl_rollout.local.pages import KeptTurns, Prompts, Turn, pages_for
from rl_rollout.local.pools import SCRATCH
from rl_rollout.local.routes import CachedRoutes, Noted
from rl_rollout.local.rows import Row, Waiting
from rl_rollout.local.seats import Integers, Sample, Seats, Ticket
from rl_rollout.local.tables import Tables

# A row enters only if all can then draw this many more tokens, so that it isn't set aside at once.
_HEADROOM = 64


@dataclass
class _Entry:
    """What the device must do for the rows that enter, in this order."""

    new_states: list[int] = field(default_factory=list)
    prompts: list[Segment] = field(default_factory=list)
    starts: list[tuple[int, int]] = field(default_factory=list)
    """Copies of states, from a prompt's to a row's."""
    histories: list[Segment] = field(default_factory=list)
    snapshots: list[tuple[int, int]] = field(default_factory=list)


class PagedDecoder:
    """Rows take pages as they grow. When none are left, kept turns give way, and then the newest rows.

    A row that is set aside keeps its seat, with its tokens and its uniform numbers. Later it is read again and goes on.
    The host starts a burst of steps before it looks at the one before, so the device never waits for it.

    Steps may so run past a row's end, and a recurrent state can't be wound back. So where they can, a row that a later
    turn may extend keeps a snapshot of the state with which it entered, and that turn goes on from there.
    """

    def __init__(self, runner: Runner, seats: Seats, max_bytes: int) -> None:
        self.seats = seats
        self._runner, self._cache = runner, runner.cache
        self._memory, self._tables = self._cache.new_memory(max_bytes), Tables(len(self._cache.spans))
        self._prompts = Prompts(self._memory)
        self._kept = KeptTurns(self._memory, self._prompts)
        self._takes_snapshots = bool(self._cache.states) and (runner.burst_steps > 1 or runner.bursts_ahead > 0)
        # By seat: how many of the row's own tokens its snapshot has read, and the state.
        self._snapshots: dict[int, tuple[int, int]] = {}
        # A heap of serials and seats, so that the oldest comes back first.
        self._set_aside: list[tuple[int, int]] = []
        self._started: deque[tuple[Ticket, Drawn, list[Noted]]] = deque()
        self._cached_routes = CachedRoutes()
        # By seat: the routes that a row had when it was set aside. Reading it again may give others.
        self._earlier_routes: dict[int, Routes] = {}
        self._prepared = False

    @property
    def keeps(self) -> bool:
        return bool(self._kept)

    def advance(self, waiting: Waiting) -> tuple[int, list[Sample]]:
        entry = self._admit(waiting)
        if not self._prepared and self.seats:
            self._runner.prepare(len(self.seats), int(self.seats.limits.max()))
            self._prepared = True
        self._cache.reserve()
        self._cache.clear_states(entry.new_states)
        self._runner.read(entry.prompts)
        self._cache.copy_states(entry.starts)
        self._runner.read(entry.histories)
        self._cache.copy_states(entry.snapshots)
        ahead = self._runner.bursts_ahead if self._start_burst() else 0
        if len(self._started) <= ahead:
            return 0, []
        ticket, drawn, noted = self._started.popleft()
        tokens, logprobs = drawn.result()
        self._cached_routes.write(noted)
        over = self.seats.record(ticket, tokens, logprobs)
        return len(tokens), [self._finish(seat, stopped) for seat, stopped in over.items()]

    def drop(self, seat: int) -> Sample:
        routes = self._take_routes(seat)
        if seat in self._tables.prompts:
            self._free(seat)
        else:
            self._set_aside.remove((self.seats.serials[seat], seat))
            heapq.heapify(self._set_aside)
        return self.seats.leave(seat, routes=routes)

    def _admit(self, waiting: Waiting) -> _Entry:
        """Lets rows in while they fit, first those set aside."""
        entry, memory = _Entry(), self._memory
        promised: int | None = None
        while row := self.seats.rows[self._set_aside[0][1]] if self._set_aside else waiting.first():
            if not self._set_aside and len(self.seats) >= self._runner.max_rows:
                break
            if promised is None:
                promised = int(self._tables.missing(self._tables.unfinished(), _HEADROOM).sum()) * memory.page_bytes
            drawn = int(self.seats.counts[self._set_aside[0][1]]) if self._set_aside else 0
            length = len(row.history) + drawn
            growth = (pages_for(length + min(row.limit - drawn, _HEADROOM)) - pages_for(length)) * memory.page_bytes
            states = 2 if self._takes_snapshots and row.continues else 1
            needed = pages_for(length) * memory.page_bytes + growth + states * memory.state_bytes
            shared = 0
            if row.prompt not in self._prompts:
                shared = pages_for(len(row.prompt) - 1) * memory.page_bytes + memory.state_bytes
            if promised + needed + shared > memory.available + self._kept.bytes:
                self._prompts.close_idle(spared=row.prompt)
            if promised + needed + shared > memory.available + self._kept.bytes and self._tables.prompts:
                break
            if self._set_aside:
                _, seat = heapq.heappop(self._set_aside)
            else:
                waiting.remove(row)
                seat = self.seats.take(row)
            self._make_room(shared)
            self._enter(seat, row, entry)
            promised += growth
        self._prompts.close_idle(spared=row.prompt if row else None)
        return entry

    def _enter(self, seat: int, row: Row, entry: _Entry) -> None:
        memory, is_new = self._memory, row.prompt not in self._prompts
        prompt, known = self._prompts.use(row.prompt)
        if is_new:
            entry.new_states.append(prompt.state)
        if known < prompt.length:
            entry.prompts.append(Segment(row.prompt[known:-1], known, prompt, prompt.state))

        own_ids = np.concatenate([(row.prompt[-1], *row.history), self.seats.ids(seat)])
        read, pages, state = self._kept.take(prompt, row.history)
        missing = pages_for(len(own_ids) - 1) - len(pages)
        self._make_room(missing * memory.page_bytes)
        pages += memory.take(missing)
        if not read:
            state = self._new_state()
            entry.starts.append((prompt.state, state))
        if len(read) < len(own_ids) - 1:
            entry.histories.append(Segment(own_ids[len(read) : -1], len(read), prompt, state, pages))
        if self._takes_snapshots and row.continues and len(own_ids) > 1:
            self._snapshots[seat] = len(own_ids) - 1, (snapshot := self._new_state())
            entry.snapshots.append((state, snapshot))
        self._tables.add(seat, prompt, pages, state, own_ids, row.limit - self.seats.counts[seat])

    def _new_state(self) -> int:
        self._make_room(self._memory.state_bytes)
        return self._memory.take_state()

    def _make_room(self, size: int) -> bool:
        """Whether this many bytes are available, once kept turns have given way as far as needed."""
        while size > max(self._memory.available, 0) and self._kept:
            self._kept.forget_oldest()
            self._prompts.close_idle()
        return size <= max(self._memory.available, 0)

    def _start_burst(self) -> bool:
        seats, tables = self._rows_with_pages(), self._tables
        if not len(seats):
            return False
        remaining, inputs = tables.remaining[seats], tables.inputs[seats]
        steps = np.minimum(remaining, self._runner.burst_steps)
        step = np.arange(steps.max())[:, None]
        draws = self.seats.draws(seats, self.seats.limits[seats] - remaining + step)
        states = np.where(step < steps, tables.states[seats], SCRATCH)
        burst = Burst(tables.advance(seats, steps), seats, states, inputs, self.seats.settings[seats], draws)
        self._cache.reserve()
        drawn = self._runner.decode(burst)
        self._started.append((self.seats.ticket(seats, steps), drawn, self._runner.take_noted()))
        return True

    def _rows_with_pages(self) -> Integers:
        """Gives the rows their pages for a burst, and returns their seats. None, if the host must catch up first."""
        while True:
            seats = self._tables.unfinished()
            self._let_go(seats)
            missing = self._tables.missing(seats, self._runner.burst_steps)
            wanted = int(missing.sum()) * self._memory.page_bytes
            if wanted > self._memory.available:
                self._prompts.close_idle()
            if self._make_room(wanted) or len(self._tables.prompts) == 1:
                self._tables.extend(seats, missing, self._memory.take(int(missing.sum())))
                return seats
            if self._started:
                return seats[:0]
            newest = int(seats[self.seats.serials[seats].argmax()])
            if (routes := self._take_routes(newest)) is not None:
                self._earlier_routes[newest] = routes
            self._free(newest)
            heapq.heappush(self._set_aside, (self.seats.serials[newest], newest))

    def _let_go(self, seats: Integers) -> None:
        """Frees these rows' pages behind each window, but none that a later turn could still need."""
        for index, span in enumerate(self._cache.spans):
            if span.size:
                # A row may have ended in the steps that the host has yet to see.
                lengths = np.maximum(self._tables.lengths - len(self._started) * self._runner.burst_steps, 0)
                for seat, (length, _) in self._snapshots.items():
                    lengths[seat] = min(lengths[seat], length)
                self._memory.pools[index].release(self._tables.newly_behind(seats, lengths[seats], index, span))

    def _take_routes(self, seat: int) -> Routes | None:
        """Those that a row has asked for, up to the token before the last that the host has seen it draw."""
        row, drawn = self.seats.rows[seat], int(self.seats.counts[seat])
        earlier = self._earlier_routes.pop(seat, None)
        if row.routes_from is None or not drawn or seat not in self._tables.prompts:
            return earlier
        start = row.routes_from + (0 if earlier is None else len(earlier))
        later = self._cached_routes.read(
            self._tables.slots(seat, start, len(row.prompt) + len(row.history) + drawn - 1)
        )
        return later if earlier is None else np.concatenate([earlier, later])

    def _free(self, seat: int) -> None:
        prompt, pages, state = self._tables.remove(seat)
        self._memory.give_back(pages)
        self._memory.give_back_state(state)
        self._memory.give_back_state(self._snapshots.pop(seat, (0, SCRATCH))[1])
        self._prompts.release(prompt)

    def _finish(self, seat: int, stopped: bool) -> Sample:
        """Steps that are still running may write to the row's pages and state. Whatever reuses them runs later."""
        sample = self.seats.leave(seat, stopped, self._take_routes(seat))
        if not sample.row.continues:
            self._free(seat)
            return sample
        # The model has yet to read the last token.
        read = (sample.row.prompt[-1], *sample.row.history, *sample.ids[:-1].tolist())
        ran_past = self._tables.lengths[seat] > len(read)
        prompt, pages, state = self._tables.remove(seat)
        length, spare = self._snapshots.pop(seat, (0, SCRATCH))
        if ran_past and self._cache.states:
            read, state, spare = read[:length], spare, state
        needed = pages_for(len(read))
        self._kept.put(prompt, Turn(read, pages[:needed], state))
        self._memory.give_back(pages[needed:])
        self._memory.give_back_state(spare)
        return sample
