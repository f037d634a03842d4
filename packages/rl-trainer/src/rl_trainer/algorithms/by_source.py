"""SFT's and DPO's loss for each named source."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from rl_controller import Batch


def source_ids(batch: Batch, names: Sequence[str]) -> Tensor:
    """For each row, the place of its source in `names`, or -1."""
    places = {name: place for place, name in enumerate(names)}
    return torch.tensor([places.get(source, -1) for source in batch["source"]])


def loss_parts(terms: Tensor, ids: Tensor, sources: int) -> dict[str, Tensor]:
    """As metrics of an engine's loss: the sum of each source's terms."""
    return {f"source_{place}": torch.where(ids == place, terms.detach(), 0).sum() for place in range(sources)}


def source_metrics(batch: Batch, names: Sequence[str], weights: Tensor, parts: Mapping[str, float]) -> dict[str, float]:
    """Each source's mean loss in a step, and its number of rows. `weights` are the rows' shares of the step's mean."""
    ids, metrics = source_ids(batch, names), {}
    for place, name in enumerate(names):
        if (rows := ids == place).any():
            metrics[f"train/{name}/loss"] = parts[f"source_{place}"] / float(weights[rows].sum())
            metrics[f"train/{name}/prompts"] = len(batch["group_id"][rows].unique())
    return metrics


def validation_parts(batch: Batch) -> Iterator[tuple[str, Batch]]:
    """The batch as `val`, and each source's rows as `val/SOURCE`."""
    yield "val", batch
    for name in filter(None, dict.fromkeys(batch["source"])):
        yield f"val/{name}", batch[source_ids(batch, [name]) == 0]
