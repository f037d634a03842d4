"""Routing replay: the experts of each token, between a batch's columns and the order of a pass."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from rl_controller import ROUTES, Batch, columns
from rl_engines.inputs import Inputs
from rl_engines.micro_batches import Sequence
from rl_engines.routers import Routers
from rl_engines.transfer import send


class Routing:
    """Replays the routes that a share has, or else records them."""

    def __init__(self, routers: Routers, batch: Batch, sequences: list[Sequence], place: torch.device) -> None:
        self.routers, self._sequences, self._place = routers, sequences, place
        self._shape = len(routers.forms), routers.chosen
        self._dtype = routers.dtype
        self._lengths = [s.prompt_length for s in sequences], [s.length - s.prompt_length for s in sequences]
        self._given = {name: batch[name] for name in ROUTES if name in batch and sequences}
        self.replays = bool(self._given)
        for name, lengths in zip(ROUTES, self._lengths, strict=True) if self.replays else ():
            routes = batch.flat(name)
            fits = (batch.lengths(name), routes.shape[1:], routes.dtype) == (lengths, self._shape, self._dtype)
            if not fits or (routes.numel() and int(routes.max()) >= routers.experts):
                raise ValueError(f"The column {name} was not recorded by this model for these tokens.")
        sizes = [] if self.replays else [sequence.length for sequence in sequences]
        self._recorded = torch.zeros(sum(sizes), *self._shape, dtype=self._dtype, device=place)
        self._by_row = self._recorded.split(sizes)

    @contextlib.contextmanager
    def of_pass(self, rows: list[int], inputs: Inputs, tokens: int) -> Iterator[Tensor]:
        """[tokens, layers, chosen] for a whole pass. To record, a rank fills in its part and leaves the rest 0.

        It sorts a token's experts, so that rows whose prompt took them in another order can still share it.
        """
        if not self.replays:
            yield (routes := torch.zeros(tokens, *self._shape, dtype=self._dtype, device=self._place))
            for row in rows:
                self._by_row[row].add_(routes[send(inputs.places[self._sequences[row]], self._place)])
            return
        # Padding goes to all experts in turn.
        spread = torch.arange(tokens * self.routers.chosen).view(tokens, 1, -1) % self.routers.experts
        routes = spread.to(self._dtype).repeat(1, self._shape[0], 1)
        for sequence in {self._sequences[row] for row in rows}:
            recorded = torch.frombuffer(bytearray(sequence.prompt_routes + sequence.response_routes), dtype=self._dtype)
            routes[inputs.places[sequence]] = recorded.view(-1, *self._shape)
        yield send(routes, self._place)

    def columns(self, groups: Iterable[dist.ProcessGroup]) -> dict[str, Tensor]:
        """Collective over `groups`, whose ranks each recorded other tokens or layers of this share."""
        if self.replays:
            return self._given
        for group in groups:
            if group.size() > 1 and self._recorded.numel():
                dist.all_reduce(self._recorded.view(torch.uint8), group=group)  # NCCL has no int16.
        routes = self._recorded.cpu()
        parts = routes.split([length for pair in zip(*self._lengths, strict=True) for length in pair])
        return {
            name: columns.pack(
                torch.cat([routes[:0], *parts[at::2]]), torch.tensor([0, *itertools.accumulate(lengths)])
            )
            for at, (name, lengths) in enumerate(zip(ROUTES, self._lengths, strict=True))
        }
