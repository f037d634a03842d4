"""A prompt's images and videos, as they travel from the processor to samplers and engines."""

import hashlib
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress, count
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rl_controller.columns import bytes_of

KINDS = ("image", "video")
WORTH_SHARING = 16
"""Fewer common tokens than this save less than their bookkeeping costs."""


@dataclass(frozen=True)
class Media:
    """The samples of a group hold the same object, so a pickle has it once. Equal digests mean equal tensors.

    `tensors` are the processor's, and three that reach from the prompt's start to one token past its last picture:
    `image_mask`, `video_mask` and, for a model with several axes of positions, `positions`. A placeholder's id
    that the masks don't mark, as in a response, is an ordinary token.
    """

    digest: str
    tensors: Mapping[str, Tensor] = field(compare=False, repr=False)

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor]) -> Self:
        digest, ordered = hashlib.sha256(), {name: tensors[name].contiguous() for name in sorted(tensors)}
        for name, tensor in ordered.items():
            digest.update(f"{name} {tensor.dtype} {[*tensor.shape]}".encode())
            digest.update(bytes_of(tensor).data)
        return cls(digest.hexdigest()[:32], ordered)

    def places(self, kind: str) -> Tensor:
        """Where in the prompt the tokens of its images, or of its videos, are."""
        return self.tensors[f"{kind}_mask"].nonzero()[:, 0]

    @cached_property
    def shift(self) -> int:
        """The position of any token after the pictures, minus its place."""
        positions = self.tensors.get("positions")
        return 0 if positions is None else int(positions[0, -1]) + 1 - positions.shape[1]


Shown = Sequence[tuple[int, Media]]
"""The media in a row of tokens, each with the place where its prompt starts. That may be outside a row's slice."""


class _Illustrated(tuple[int, ...]):
    media: Media

    def __eq__(self, other: object) -> bool:
        return self.media == getattr(other, "media", None) and super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash((len(self), self.media))


def prompt_key(ids: Sequence[int], media: Media | None = None) -> tuple[int, ...]:
    """The ids, as a tuple that equals another only if the media is equal too. Whatever shares prompts goes by it."""
    if media is None:
        return ids if isinstance(ids, tuple) else tuple(ids)
    key = _Illustrated(ids)
    key.media = media
    return key


def media_of(key: tuple[int, ...]) -> Media | None:
    return key.media if isinstance(key, _Illustrated) else None


def shift_of(key: tuple[int, ...]) -> int:
    return key.media.shift if isinstance(key, _Illustrated) else 0


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    """The number of leading ids that the two have in common."""
    return next(compress(count(), map(operator.ne, first, second)), min(len(first), len(second)))


def position_ids(positions: Sequence[int] | NDArray[np.int64], shown: Shown = ()) -> Tensor:
    """The position ids of one row: `positions`, overwritten by those of each prompt's pictures."""
    ids = torch.tensor(positions)[None]
    for start, media in shown:
        if (prompt_positions := media.tensors.get("positions")) is not None:
            ids = ids if ids.ndim == 3 else ids.repeat(len(prompt_positions), 1, 1)
            ids[:, 0, start : start + prompt_positions.shape[1]] = prompt_positions
    return ids
