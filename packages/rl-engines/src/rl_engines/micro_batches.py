"""Cuts a batch into micro-batches, equally many on every rank."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from rl_controller import ROUTES, Batch
from rl_controller.media import WORTH_SHARING, Media
from rl_engines.world import World

_ID = np.dtype(">u4")
"""With the high byte first, rows sort as bytes in the order of their ids."""


@dataclass(frozen=True)
class Sequence:
    """One row's tokens. Equal rows are computed once, and so is a prefix that rows have in common.

    Its values for each token are bytes, which compare and hash with no Python object for a token.
    """

    tokens: bytes
    """The prompt's ids, then the response's."""
    mask: bytes
    """For each response token, whether it is scored."""
    media: Media | None = None
    prompt_routes: bytes = b""
    response_routes: bytes = b""
    group: int | None = field(default=None, compare=False)
    """Set if the batch asks for whole groups. Rows with the same number are in one pass."""
    tree: int = 0
    """Rows share tokens only if they have the same."""

    @classmethod
    def of(cls, prompt: ArrayLike, response: ArrayLike) -> "Sequence":
        """A row of text in which every response token is scored."""
        return cls(np.append(prompt, response).astype(_ID).tobytes(), b"\1" * np.size(response))

    @property
    def ids(self) -> NDArray[np.uint32]:
        return np.frombuffer(self.tokens, _ID)

    @property
    def scored(self) -> NDArray[np.bool_]:
        return np.frombuffer(self.mask, np.bool_)

    @cached_property
    def prompt_length(self) -> int:
        return len(self.tokens) // _ID.itemsize - len(self.mask)

    @cached_property
    def length(self) -> int:
        """The tokens that the model reads. A response's last is only predicted."""
        return self.prompt_length + max(len(self.mask) - 1, 0)

    @cached_property
    def keys(self) -> bytes:
        """What a shared token must have in common, for each token that the model reads: its id, and any routes."""
        ids = self.tokens[: self.length * _ID.itemsize]
        if not self.prompt_routes:
            return ids
        parts = ids, self.prompt_routes + self.response_routes
        return np.hstack([np.frombuffer(part, np.uint8).reshape(self.length, -1) for part in parts]).tobytes()

    @property
    def key_bytes(self) -> int:
        return len(self.keys) // self.length

    @cached_property
    def root(self) -> tuple[int, str, bytes]:
        """What rows must have in common to share any token. With pictures, that is the whole prompt."""
        if not self.media:
            return self.tree, "", b""
        return self.tree, self.media.digest, self.keys[: self.prompt_length * self.key_bytes]

    @cached_property
    def order(self) -> tuple[tuple[int, str, bytes], bytes]:
        """Sorted by this, rows with a common prefix are neighbours."""
        return self.root, self.keys


FILLER = Sequence.of([0], [0])
"""What a rank runs in a pass for which it has no rows."""


def sequences_of(batch: Batch, vocab_size: int) -> list[Sequence]:
    if not len(batch):
        return []
    for name in ("prompt_ids", "response_ids"):
        # Another model may have written them, whose embedding is padded to more rows.
        if (beyond := (batch.flat(name) >= vocab_size) | (batch.flat(name) < 0)).any():
            raise ValueError(f"{name} has the id {batch.flat(name)[beyond][0]}, but the model has only {vocab_size}.")
    prompts, responses = _row_bytes(batch, "prompt_ids", _ID), _row_bytes(batch, "response_ids", _ID)
    if not all(prompts):
        raise ValueError(f"Row {prompts.index(b'')} has an empty prompt, so nothing predicts its first response token.")
    lengths = batch.lengths("response_ids")
    if "loss_mask" in batch and batch.lengths("loss_mask") != lengths:
        raise ValueError("loss_mask must have one value for each token of response_ids.")
    masks = _row_bytes(batch, "loss_mask", np.bool_) if "loss_mask" in batch else [b"\1" * n for n in lengths]
    media = batch["media"] if "media" in batch else [None] * len(batch)
    if len(present := [name for name in ROUTES if name in batch]) == 1:
        raise ValueError(f"A replay needs the columns {' and '.join(ROUTES)}, but the batch has only {present[0]}.")
    routes = (_row_bytes(batch, name) for name in present)
    rows = zip(_groups_to_keep(batch), prompts, responses, masks, media, *routes, strict=True)
    return [Sequence(prompt + response, *rest, group=group) for group, prompt, response, *rest in rows]  # type: ignore[misc]


def _groups_to_keep(batch: Batch) -> list[int | None]:
    numbers: list[int | None] = [None] * len(batch)
    if batch.meta_info.get("whole_groups"):
        if "group_id" not in batch:
            raise ValueError("meta_info asks for whole_groups, but the batch has no column group_id.")
        for number, rows in enumerate(batch.groups()):
            for row in rows:
                numbers[row] = number
    return numbers


def _row_bytes(batch: Batch, name: str, dtype: DTypeLike | None = None) -> list[bytes]:
    values = np.asarray(batch.flat(name).cpu().numpy(), dtype)
    ends = itertools.accumulate(batch.lengths(name), initial=0)
    return [values[start:end].tobytes() for start, end in itertools.pairwise(ends)]


def as_tree(sequences: Iterable[Sequence]) -> Iterator[tuple[Sequence, int]]:
    """Each distinct sequence, with the number of leading tokens that it takes from the one before it.

    They are sorted, so that is any prefix that several have: a system prompt, a group's prompt, earlier turns. The
    order is depth first.
    """
    before = None
    for sequence in sorted(dict.fromkeys(sequences), key=lambda sequence: sequence.order):
        yield sequence, _shared_length(before, sequence)
        before = sequence


def _shared_length(before: Sequence | None, sequence: Sequence) -> int:
    common, prompt = 0, sequence.prompt_length
    if before and before.root == sequence.root:
        common = _common_length(before, sequence)
    surely = prompt if common >= prompt else 0
    return common if common - surely >= WORTH_SHARING else surely


def _common_length(first: Sequence, second: Sequence) -> int:
    """Rounding can have routed the same token differently in two rows, which then part there."""
    size = min(len(first.keys), len(second.keys))
    differs = np.frombuffer(first.keys, np.uint8, size) != np.frombuffer(second.keys, np.uint8, size)
    place = int(differs.argmax())
    return (place if differs[place] else size) // first.key_bytes


def packed_tokens(sequences: Iterable[Sequence]) -> int:
    return sum(sequence.length - shared for sequence, shared in as_tree(sequences))


def cut_packed(sequences: list[Sequence], budget: int, enough: int) -> list[list[int]]:
    """Row numbers for each pass of the fast path.

    Each pass computes a prefix again, so rows with one prompt part only where they exceed `budget`, and rows with a
    shorter prefix once they dwarf it. Otherwise rows join only up to `enough` tokens, which keep the device busy.
    A single row over the budget goes alone, and so does a group that must stay whole.
    """
    parts: list[tuple[int, list[int]]] = []
    before = None
    for unit in _units(sequences, join_equal=True):
        first = sequences[unit[0]]
        size = first.length if first.group is None else packed_tokens(sequences[row] for row in unit)
        shared, before = _shared_length(before, first), first
        tokens, rows = parts[-1] if parts else (0, [])
        joins = shared >= first.prompt_length or tokens < 4 * shared
        if joins and (tokens := tokens + size - shared) <= budget:
            rows += unit
            parts[-1] = tokens, rows
        else:
            parts.append((size, unit))

    passes: list[list[int]] = []
    room: list[int] = []
    for tokens, rows in sorted(parts, key=lambda part: -part[0]):
        index = next((index for index, left in enumerate(room) if tokens <= left), len(room))
        if index == len(room):
            passes.append([])
            room.append(min(budget, enough))
        passes[index] += rows
        room[index] -= tokens
    return passes


def cut_padded(sequences: list[Sequence], budget: int) -> list[list[int]]:
    """Row numbers for each pass of the plain path: rows of similar length, their padding counted."""
    passes: list[list[int]] = []
    width = 0
    units = [(max(sequences[row].length for row in unit), unit) for unit in _units(sequences)]
    for longest, unit in sorted(units, key=lambda pair: -pair[0]):
        if not passes or (len(passes[-1]) + len(unit)) * width > budget:
            passes.append([])
            width = longest
        passes[-1] += unit
    return passes


def cut_rows(sequences: list[Sequence], size: int) -> list[list[int]]:
    """Passes of `size` rows, in which those with one prompt are neighbours. Whole groups can leave some smaller."""
    passes: list[list[int]] = []
    for unit in _units(sequences):
        if not passes or len(passes[-1]) + len(unit) > size:
            passes.append([])
        passes[-1] += unit
    return passes


def _units(sequences: list[Sequence], join_equal: bool = False) -> list[list[int]]:
    """The row numbers of what no cut parts, sorted by `order`: a group that must stay whole, or else one row."""
    units: dict[object, list[int]] = defaultdict(list)
    for row in sorted(range(len(sequences)), key=lambda row: sequences[row].order):
        sequence = sequences[row]
        if sequence.group is not None:
            units[sequence.group].append(row)
        else:
            units[sequence if join_equal else row].append(row)
    return list(units.values())


def cut_equally(cut: Callable[[int], list[list[int]]], limit: int, world: World, multiple: int = 1) -> list[list[int]]:
    """Collective: `cut(limit)`, in as many passes as the rank that needs the most, rounded up to `multiple`.

    Ranks wait for each other in every pass, so each takes the lowest limit that still gives no more passes.
    Some passes may be empty.
    """
    passes = cut(limit)
    if world.size == 1:
        return passes
    count, too_low = -(-max(world.gather(len(passes))) // multiple) * multiple, 0
    while limit - too_low > max(limit // 32, 1):
        middle = (limit + too_low) // 2
        if len(finer := cut(middle)) <= count:
            limit, passes = middle, finer
        else:
            too_low = middle
    return passes + [[] for _ in range(count - len(passes))]
