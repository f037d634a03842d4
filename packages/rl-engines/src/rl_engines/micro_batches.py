"""Cuts a batch into micro-batches by a token budget."""

from collections import defaultdict
from dataclasses import dataclass

from rl_controller import Batch


@dataclass(frozen=True)
class Sequence:
    """One row's tokens. Equal rows are computed once, and so is a prompt that rows have in common."""

    prompt: tuple[int, ...]
    response: tuple[int, ...]
    scored: tuple[bool, ...]

    @property
    def response_inputs(self) -> tuple[int, ...]:
        """The last token is only predicted, so the model never reads it."""
        return self.response[:-1]

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.response_inputs)


def sequences_of(batch: Batch) -> list[Sequence]:
    prompts, responses = ([tuple(row.tolist()) for row in batch.rows(name)] for name in ("prompt_ids", "response_ids"))
    if "loss_mask" in batch:
        masks = [tuple(row.bool().tolist()) for row in batch.rows("loss_mask")]
    else:
        masks = [(True,) * len(response) for response in responses]
    if not all(prompts):
        raise ValueError(f"Row {prompts.index(())} has an empty prompt, so nothing predicts its first response token.")
    return [Sequence(*row) for row in zip(prompts, responses, masks, strict=True)]


def cut_packed(sequences: list[Sequence], budget: int, enough: int) -> list[list[int]]:
    """Row numbers for each pass of the fast path.

    Rows with one prompt part only where they exceed `budget`, since each part computes the prompt again. Different
    prompts gain nothing from each other, so they join only up to `enough` tokens, which keep the device busy.
    A single row over the budget goes alone.
    """
    groups: dict[tuple[int, ...], dict[Sequence, list[int]]] = defaultdict(lambda: defaultdict(list))
    for row, sequence in enumerate(sequences):
        groups[sequence.prompt][sequence].append(row)

    parts: list[tuple[int, list[int]]] = []
    for prompt, members in groups.items():
        tokens, rows = len(prompt), list[int]()
        for sequence, copies in members.items():
            if rows and tokens + len(sequence.response_inputs) > budget:
                parts.append((tokens, rows))
                tokens, rows = len(prompt), []
            tokens += len(sequence.response_inputs)
            rows += copies
        parts.append((tokens, rows))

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
