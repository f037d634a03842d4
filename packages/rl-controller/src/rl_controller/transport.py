"""Streams of (name, tensor) from one process to others, in bounded buckets and never through the driver."""

import ipaddress
import json
import os
import tempfile
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import FileStore, Store, TCPStore

Address = tuple[str, int] | str
"""Where the processes meet: a host and port, or on one machine a file."""

# Every type's values may start at a multiple of this.
_ALIGNMENT = 16
# The last resort. A driver learns of a dead process long before, and ends the others.
_TIMEOUT = timedelta(minutes=30)


class WeightSender:
    """`host` is this machine's IP address. Give each receiver the `address`, and call `connect` while they do."""

    def __init__(self, host: str, receivers: int, device: torch.device, bucket_bytes: int = 2**28) -> None:
        self._size, self._device, self._bucket_bytes = 1 + receivers, device, bucket_bytes
        self.address: Address
        self._store: Store
        if ipaddress.ip_address(host).is_loopback:
            # A TCPStore asks DNS for its peers' names even then. A FileStore removes its file when all have left.
            descriptor, self.address = tempfile.mkstemp(prefix="rl-weights-")
            os.close(descriptor)
            self._store = _open_store(self.address, self._size)
        else:
            self._store = store = TCPStore(host, 0, is_master=True, timeout=_TIMEOUT, wait_for_workers=False)
            self.address = host, store.port

    def connect(self) -> None:
        self._channel = _Channel(self._store, 0, self._size, self._device)

    def passing(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """Sends `weights` as it passes them on, so that this process can load the same stream. Read it to the end."""
        bucket: list[tuple[str, Tensor]] = []
        filled = 0
        for name, weight in weights:
            if bucket and filled + weight.nbytes > self._bucket_bytes:
                self._send(bucket)
                bucket, filled = [], 0
            bucket.append((name, weight))
            filled += weight.nbytes
            yield name, weight
        if bucket:
            self._send(bucket)
        self._channel.share(torch.zeros(2, dtype=torch.long))

    def _send(self, bucket: list[tuple[str, Tensor]]) -> None:
        entries, size = [], 0
        for name, weight in bucket:
            entries.append((name, str(weight.dtype).removeprefix("torch."), weight.shape, size, weight.nbytes))
            size += -(-weight.nbytes // _ALIGNMENT) * _ALIGNMENT
        contents = bytearray(json.dumps(entries).encode())
        buffer = torch.empty(size + len(contents), dtype=torch.uint8, device=self._device)
        for (_, weight), entry in zip(bucket, entries, strict=True):
            _view(buffer, *entry[1:]).copy_(weight.detach())
        buffer[size:] = torch.frombuffer(contents, dtype=torch.uint8)
        self._channel.share(torch.tensor([size, len(contents)]))
        self._channel.share(buffer)


class WeightReceiver:
    """Receiver `index` of `receivers`. Building it waits for the others and for the sender's `connect`."""

    def __init__(self, address: Address, index: int, receivers: int, device: torch.device) -> None:
        store = _open_store(address, 1 + receivers)
        self._channel, self._device = _Channel(store, 1 + index, 1 + receivers, device), device

    def receive(self) -> Iterator[tuple[str, Tensor]]:
        """One stream. Each tensor is a view of its bucket, so copy what you keep."""
        while True:
            size, contents = self._channel.share(torch.zeros(2, dtype=torch.long)).tolist()
            if not contents:
                return
            buffer = self._channel.share(torch.empty(size + contents, dtype=torch.uint8, device=self._device))
            for name, *entry in json.loads(bytes(buffer[size:].tolist())):
                yield name, _view(buffer, *entry)


class _Channel:
    """A process group apart from the default one, which belongs to the engine."""

    def __init__(self, store: Store, rank: int, size: int, device: torch.device) -> None:
        backend: Any = dist.ProcessGroupNCCL if device.type == "cuda" else dist.ProcessGroupGloo
        self._group, self._device = backend(store, rank, size, _TIMEOUT), device

    def share(self, tensor: Tensor) -> Tensor:
        """The sender's values."""
        tensor = tensor.to(self._device)
        self._group.broadcast(tensor, 0).wait()
        return tensor


def _open_store(address: Address, size: int) -> Store:
    store = FileStore(address, size) if isinstance(address, str) else TCPStore(*address, timeout=_TIMEOUT)
    store.set_timeout(_TIMEOUT)
    return store


def _view(buffer: Tensor, dtype: str, shape: Iterable[int], start: int, size: int) -> Tensor:
    return buffer[start : start + size].view(getattr(torch, dtype)).view(tuple(shape))
