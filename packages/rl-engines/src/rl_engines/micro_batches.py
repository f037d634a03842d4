"""Cuts a batch into micro-batches, equally many on every rank."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from rl_controller import Batch
from rl_controller.media import WORTH_SHARING, common_length, media_of, prompt_key
from rl_engines.world import World

ROUTES = ("prompt_routes", "response_routes")


@dataclass(frozen=True)
class Sequence:
    """One row's tokens. Equal rows are computed once, and so is a prefix that rows have in common."""

    prompt: tuple[int, ...]
    """A `prompt_key`, so it has the prompt's media."""
    response: tuple[int, ...]
    scored: tuple[bool, ...]
    prompt_routes: bytes = b""
    response_routes: bytes = b""

    @cached_property
    def root(self) -> tuple[str, bytes, tuple[int, ...]]:
        """What rows must have in common to share any token. With pictures or routes, that is the whole prompt."""
        digest = media.digest if (media := media_of(self.prompt)) else ""
        return digest, self.prompt_routes, tuple(self.prompt) if digest or self.prompt_routes else ()

    @cached_property
    def inputs(self) -> tuple[int, ...]:
        return (*self.prompt, *self.response_inputs)

    @property
    def response_inputs(self) -> tuple[int, ...]:
        """The last token is only predicted, so the model never reads it."""
        return self.response[:-1]

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.response_inputs)


FILLER = Sequence((0,), (0,), (True,))
"""What a rank runs in a pass for which it has no rows."""


def sequences_of(batch: Batch, vocab_size: int) -> list[Sequence]:
    if not len(batch):
        return []
    for name in ("prompt_ids", "response_ids"):
        # Another model may have written them, whose embedding is padded to more rows.
        if (beyond := batch.flat(name) >= vocab_size).any():
            raise ValueError(f"{name} has the id {batch.flat(name)[beyond][0]}, but the model has only {vocab_size}.")
    prompts, responses = ([tuple(row.tolist()) for row in batch.rows(name)] for name in ("prompt_ids", "response_ids"))
    if "media" in batch:
        prompts = list(map(prompt_key, prompts, batch["media"]))
    if "loss_mask" in batch:
        masks = [tuple(row.bool().tolist()) for row in batch.rows("loss_mask")]
    else:
        masks = [(True,) * len(response) for response in responses]
    if not all(prompts):
        raise ValueError(f"Row {prompts.index(())} has an empty prompt, so nothing predicts its first response token.")
    if len(present := [name for name in ROUTES if name in batch]) == 1:
        raise ValueError(f"A replay needs the columns {' and '.join(ROUTES)}, but the batch has only {present[0]}.")
    routes = ([row.cpu().numpy().tobytes() for row in batch.rows(name)] for name in present)
    return [Sequence(*row) for row in zip(prompts, responses, masks, *routes, strict=True)]


def as_tree(sequences: Iterable[Sequence]) -> Iterator[tuple[Sequence, int]]:
    """Each distinct sequence, with the number of leading tokens that it takes from the one before it.

    They are sorted, so that is any prefix that several have: a system prompt, a group's prompt, earlier turns.
    """
    before = None
    for sequence in sorted(dict.fromkeys(sequences), key=lambda sequence: (sequence.root, sequence.inputs)):
        common, prompt = 0, len(sequence.prompt)
        if before and before.root == sequence.root:
            # Rounding can have routed the same tokens differently in two responses.
            common = prompt if sequence.prompt_routes else common_length(before.inputs, sequence.inputs)
        surely = prompt if common >= prompt else 0
        yield sequence, common if common - surely >= WORTH_SHARING else surely
        before = sequence


def packed_tokens(sequences: Iterable[Sequence]) -> int:
    return sum(sequence.length - shared for sequence, shared in as_tree(sequences))


def cut_packed(sequences: list[Sequence], budget: int, enough: int) -> list[list[int]]:
    """Row numbers for each pass of the fast path.

    Each pass computes a prefix again, so rows with one prompt part only where they exceed `budget`, and rows with a
    shorter prefix once they dwarf it. Otherwise rows join only up to `enough` tokens, which keep the device busy.
    A single row over the budget goes alone.
    """
    copies: dict[Sequence, list[int]] = defaultdict(list)
    for row, sequence in enumerate(sequences):
        copies[sequence].append(row)

    parts: list[tuple[int, list[int]]] = []
    for sequence, shared in as_tree(copies):
        tokens, rows = parts[-1] if parts else (0, [])
        joins = shared >= len(sequence.prompt) or tokens < 4 * shared
        if joins and (tokens := tokens + sequence.length - shared) <= budget:
            rows += copies[sequence]
            parts[-1] = tokens, rows
        else:
            parts.append((sequence.length, copies[sequence]))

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
    for row in sorted(range(len(sequences)), key=lambda row: -sequences[row].length):
        if not passes or (len(passes[-1]) + 1) * sequences[passes[-1][0]].length > budget:
            passes.append([])
        passes[-1].append(row)
    return passes


def cut_rows(sequences: list[Sequence], size: int) -> list[list[int]]:
    """Passes of `size` rows, in which those with one prompt are neighbours."""
    rows = sorted(range(len(sequences)), key=lambda row: (sequences[row].root, sequences[row].inputs))
    return [rows[start : start + size] for start in range(0, len(rows), size)]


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
