"""How a layout's runs of tokens are spread over the programs of the attention kernel."""

from typing import NamedTuple

import numpy as np

from rl_rollout.local.layout import Readers
from rl_rollout.local.seats import Integers

_MOST_SHARES = 16
# A shorter share costs more to merge than it saves.
_SHORTEST_SHARE = 128


class Spread(NamedTuple):
    """The size of a launch, which is the same for every layout of at most so many tokens and runs."""

    programs: int
    most_shares: int
    run_tokens: int
    busy_programs: int
    """So many keep the device busy."""

    @classmethod
    def of(cls, tokens: int, runs: int, run_tokens: int, busy_programs: int) -> "Spread":
        fewest = -(-tokens // run_tokens)
        programs = max(min(fewest + runs, tokens), busy_programs)
        return cls(programs, min(max(busy_programs // fewest, 1), _MOST_SHARES), run_tokens, busy_programs)

    def runs(self, readers: Readers, table_start: int) -> tuple[Integers, int]:
        """`Work.runs` and `Work.shares`, for tables that lie one after the other from `table_start`."""
        pieces = -(-readers.counts // self.run_tokens)
        reader = np.repeat(np.arange(len(pieces)), pieces)
        before = (np.arange(len(reader)) - (pieces.cumsum() - pieces)[reader]) * self.run_tokens
        runs = np.zeros((self.programs, 3), np.int32)
        runs[: len(reader), 0] = (readers.counts.cumsum() - readers.counts)[reader] + before
        runs[: len(reader), 1] = np.minimum(readers.counts[reader] - before, self.run_tokens)
        runs[: len(reader), 2] = table_start + reader * readers.tables.shape[1]
        longest = int((readers.seen - readers.skipped).max())
        shares = min(self.busy_programs // len(reader), longest // _SHORTEST_SHARE, self.most_shares)
        return runs, max(shares, 1)
