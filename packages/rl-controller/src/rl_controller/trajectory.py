"""One sampled response, as it travels from the sampler to the trainer."""

from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rl_controller.arrays import PerToken, Routes, array_of
from rl_controller.columns import join_rows, ragged
from rl_controller.media import Media

ROUTES = ("prompt_routes", "response_routes")
"""The columns of a batch that hold its tokens' experts."""


@dataclass(kw_only=True)
class Trajectory:
    """The token ids of a prompt and its response, with what training needs to know about each response token."""

    prompt_ids: list[int]
    response_ids: PerToken[int] = PerToken()
    loss_mask: PerToken[bool] = PerToken()
    """Per response token: whether it is trained on."""
    logprobs: PerToken[float] = PerToken()
    """Per response token: its log-probability under the sampler."""
    versions: list[tuple[int, int]]
    """Per span of the response: its start offset and the version of the policy that sampled it."""
    finish_reason: Literal["stop", "length"]
    group_id: int
    """Shared by the samples whose rewards are compared with each other."""
    episode_id: int
    """Shared by the trajectories of one episode."""
    row: Mapping[str, Any] = field(default_factory=dict)
    """The data set row that the prompt came from."""
    columns: dict[str, Sequence[Any]] = field(default_factory=dict)
    """Further values per response token, such as a teacher's log-probabilities."""
    media: Media | None = None
    """The prompt's images and videos."""
    routes: Routes | None = field(default=None, compare=False)
    """The sampler's, for the prompt and the response but for its last token, which the model never reads."""

    def __post_init__(self) -> None:
        tokens = len(self.id_array)
        built_in: list[tuple[str, Sized]] = [("loss_mask", self.mask_array), ("logprobs", self.logprob_array)]
        for name, values in built_in + list(self.columns.items()):
            if len(values) != tokens:
                raise ValueError(f"{name!r} has {len(values)} values for {tokens} response tokens")
        if self.routes is not None and len(self.routes) != (read := len(self.prompt_ids) + max(tokens - 1, 0)):
            raise ValueError(f"'routes' has {len(self.routes)} values for the {read} tokens that the model reads")
        # A span may be empty: a request can be interrupted before it yields a token.
        starts = [start for start, _ in self.versions]
        if starts != sorted(starts) or not all(0 <= start <= tokens for start in starts):
            raise ValueError(f"'versions' must start in order within the {tokens} response tokens, not at {starts}")
        if self.finish_reason not in ("stop", "length"):
            raise ValueError(f"'finish_reason' must be 'stop' or 'length', not {self.finish_reason!r}")

    @property
    def id_array(self) -> NDArray[np.int64]:
        return array_of(self, "response_ids", np.int64)

    @property
    def mask_array(self) -> NDArray[np.bool_]:
        return array_of(self, "loss_mask", np.bool_)

    @property
    def logprob_array(self) -> NDArray[np.float32]:
        return array_of(self, "logprobs", np.float32)

    @property
    def truncated(self) -> bool:
        """Whether the response was cut off by a token limit."""
        return self.finish_reason == "length"


def _prompt_arrays(rows: Sequence[Trajectory]) -> list[NDArray[np.int64]]:
    """Neighbours with one prompt share an array, since comparing two lists is far quicker than converting one."""
    arrays = []
    for prompt, same in groupby(list(t.prompt_ids) for t in rows):
        arrays += [np.array(prompt, np.int64)] * len(list(same))
    return arrays


def _route_columns(rows: Sequence[Trajectory]) -> dict[str, Tensor]:
    parts = [np.split(t.routes, [len(t.prompt_ids)]) for t in rows if t.routes is not None]
    if not parts:
        return {}
    if len(parts) < len(rows):
        raise ValueError("'routes' is missing from some trajectories")
    return {name: ragged(name, column) for name, column in zip(ROUTES, zip(*parts, strict=True), strict=True)}


def columns_of(rows: Sequence[Trajectory]) -> tuple[dict[str, Tensor], dict[str, list[Any]], dict[str, Tensor]]:
    """Their tensors and objects by row, and their values by response token."""
    tensors = {
        "prompt_ids": ragged("prompt_ids", _prompt_arrays(rows), torch.int64),
        "response_ids": ragged("response_ids", [t.id_array for t in rows], torch.int64),
        "group_id": torch.tensor([t.group_id for t in rows], dtype=torch.int64),
        "episode_id": torch.tensor([t.episode_id for t in rows], dtype=torch.int64),
        "truncated": torch.tensor([t.truncated for t in rows], dtype=torch.bool),
        **_route_columns(rows),
    }
    objects: dict[str, list[Any]] = {"row": [t.row for t in rows], "versions": [t.versions for t in rows]}
    if any(t.media for t in rows):
        objects["media"] = [t.media for t in rows]
    tokens = {
        "loss_mask": join_rows("loss_mask", [t.mask_array for t in rows], torch.bool),
        "sampler_logprobs": join_rows("logprobs", [t.logprob_array for t in rows], torch.float32),
    }
    for name in dict.fromkeys(name for t in rows for name in t.columns):
        if name in tensors or name in objects or name in tokens:
            raise ValueError(f"the open column {name!r} has the name of a built-in one")
        if any(name not in t.columns for t in rows):
            raise ValueError(f"column {name!r} is missing from some trajectories")
        tokens[name] = join_rows(name, [t.columns[name] for t in rows])
    return tensors, objects, tokens
