"""Keeps tensors' contents in host memory while their device is used for something else."""

from collections.abc import Iterable

import torch
from torch import Tensor, UntypedStorage


class Stash:
    """Empties the tensors' storages in place, so that every view of them, FSDP's included, is valid again afterwards.

    In between the tensors must not be read. A CPU runs the same code as any other device.
    """

    def __init__(self, place: torch.device) -> None:
        self._place = place
        self._copies: dict[UntypedStorage, UntypedStorage] = {}

    def offload(self, tensors: Iterable[Tensor]) -> None:
        accelerated = self._place.type != "cpu"
        for tensor in tensors:
            if not tensor.untyped_storage().resizable():  # It is mapped from the model's file.
                tensor.data = tensor.detach().clone()
            if (storage := tensor.untyped_storage()).nbytes():
                copy = torch.empty(storage.nbytes(), dtype=torch.uint8, pin_memory=accelerated).untyped_storage()
                self._copies[storage] = copy.copy_(storage)
                storage.resize_(0)
        if accelerated:
            torch.get_device_module(self._place).empty_cache()

    def reload(self) -> None:
        """A copy is dropped only once it is back, so running out of memory here loses nothing."""
        for storage in list(self._copies):
            storage.resize_(self._copies[storage].nbytes())
            storage.copy_(self._copies[storage])
            del self._copies[storage]

    def readable(self, tensor: Tensor) -> Tensor:
        """The tensor's contents, wherever they are now."""
        if (copy := self._copies.get(tensor.untyped_storage())) is None:
            return tensor
        return torch.empty(0, dtype=tensor.dtype).set_(copy, tensor.storage_offset(), tensor.shape, tensor.stride())
