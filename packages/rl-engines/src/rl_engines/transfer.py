"""Copies to a device that don't wait for it, so that the host lays out one pass while the last still runs."""

import torch
from torch import Tensor

from rl_controller import Batch, columns


def send(tensor: Tensor, place: torch.device) -> Tensor:
    if tensor.is_cpu and place.type == "cuda":
        tensor = tensor.contiguous().pin_memory()
    return tensor.to(place, non_blocking=place.type != "cpu")


def send_batch(batch: Batch, place: torch.device) -> Batch:
    if place.type == "cpu":
        return batch

    def moved(column: Tensor) -> Tensor:
        if column.is_nested:
            return columns.pack(send(column.values(), place), send(columns.offsets_of(column), place))
        return send(column, place)

    names = list(map(str, batch.batch.keys()))
    # `with_columns` would read a ragged column's offsets back.
    return batch._with({name: moved(batch[name]) for name in names})
