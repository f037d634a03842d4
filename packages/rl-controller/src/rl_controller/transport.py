"""Streams of (name, tensor) from one process to others, in bounded buckets and never through the driver."""

import json
import os
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from datetime import timedelta
from multiprocessing.connection import Client, Connection, Listener
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import Store  # type: ignore[attr-defined]
from torch.multiprocessing.reductions import rebuild_cuda_tensor, reduce_tensor

from rl_controller.compat import without_expandable_segments
from rl_controller.meeting import join_meeting, open_meeting

Source = dict[str, Any]
"""What `open_receiver` needs to reach a sender. It holds only what JSON can."""
Weights = Iterator[tuple[str, Tensor]]

BUCKET_BYTES = 2**28
# Every type's values may start at a multiple of this.
_ALIGNMENT = 16
# The last resort. A driver learns of a dead process long before, and ends the others.
_TIMEOUT = timedelta(minutes=30)


class Sender(ABC):
    """Give each receiver one of `sources`, and call `connect` while they open theirs."""

    sources: list[Source]

    def __init__(self, device: torch.device, bucket_bytes: int) -> None:
        self._device, self._bucket_bytes = device, bucket_bytes

    @abstractmethod
    def connect(self) -> None: ...

    def passing(self, weights: Iterable[tuple[str, Tensor]]) -> Weights:
        """Sends `weights` as it passes them on, so that others can use the same stream. Read it to the end."""
        bucket: list[tuple[str, Tensor]] = []
        filled = 0
        for name, weight in weights:
            if bucket and filled + weight.nbytes > self._bucket_bytes:
                self._pack(bucket)
                bucket, filled = [], 0
            bucket.append((name, weight))
            filled += weight.nbytes
            yield name, weight
        if bucket:
            self._pack(bucket)
        self._send(None, 0)

    def _pack(self, bucket: list[tuple[str, Tensor]]) -> None:
        entries, size = [], 0
        for name, weight in bucket:
            entries.append((name, str(weight.dtype).removeprefix("torch."), weight.shape, size, weight.nbytes))
            size += -(-weight.nbytes // _ALIGNMENT) * _ALIGNMENT
        contents = bytearray(json.dumps(entries).encode())
        buffer = self._allocate(size + len(contents))
        for (_, weight), entry in zip(bucket, entries, strict=True):
            _view(buffer, *entry[1:]).copy_(weight.detach())
        buffer[size:] = torch.frombuffer(contents, dtype=torch.uint8)
        self._send(buffer, size)

    def _allocate(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self._device)

    @abstractmethod
    def _send(self, buffer: Tensor | None, size: int) -> None:
        """A bucket whose list of contents starts at `size`, or None for the end of a stream."""


class BroadcastSender(Sender):
    """To processes on other devices. `host` is this machine's IP address."""

    def __init__(self, host: str, receivers: int, device: torch.device, bucket_bytes: int = BUCKET_BYTES) -> None:
        super().__init__(device, bucket_bytes)
        self._size = 1 + receivers
        self._store, place = open_meeting(host, self._size, _TIMEOUT)
        self.sources = [place | {"rank": rank} for rank in range(1, self._size)]

    def connect(self) -> None:
        self._group = _Group(self._store, 0, self._size, self._device)

    def _send(self, buffer: Tensor | None, size: int) -> None:
        self._group.share(torch.tensor([size, 0 if buffer is None else len(buffer)]))
        if buffer is not None:
            self._group.share(buffer)


class HandoffSender(Sender):
    """To one other process on the same device, which reads each bucket where it lies: CUDA IPC, or a shared file.

    The buckets of a stream use the same memory. On CUDA, `torch.cuda.ipc_collect` frees it once both ends are done.
    """

    def __init__(self, device: torch.device, bucket_bytes: int = BUCKET_BYTES) -> None:
        super().__init__(device, bucket_bytes)
        # Only this user can enter the folder. The path of a socket may have only 107 characters.
        self._folder = tempfile.TemporaryDirectory(prefix="rl-weights-", dir="/tmp")
        self._listener, self._file = Listener(f"{self._folder.name}/socket"), f"{self._folder.name}/bucket"
        self.sources = [{"socket": self._listener.address}]
        self._memory: Tensor | None = None
        self._handle: Any = None
        """What opens the memory, until the receiver has it."""

    def connect(self) -> None:
        with self._listener:
            self._peer = self._listener.accept()

    def _allocate(self, size: int) -> Tensor:
        if self._memory is None or len(self._memory) < size:
            self._memory = None
            # With room for padding and the list of contents, so that only a larger weight needs more.
            self._memory, self._handle = self._shared(max(size, self._bucket_bytes + self._bucket_bytes // 64))
        return self._memory[:size]

    def _shared(self, size: int) -> tuple[Tensor, Any]:
        if self._device.type == "cpu":
            return _mapped(self._file, size), (self._file, size)
        torch.cuda.ipc_collect()
        # To open an expandable segment takes `pidfd_getfd`, which an unprivileged container forbids.
        with without_expandable_segments():
            memory = super()._allocate(size)
        return memory, reduce_tensor(memory)[1]

    def _send(self, buffer: Tensor | None, size: int) -> None:
        if buffer is None:
            self._memory = None
            self._peer.send(None)
            return
        if buffer.is_cuda:
            torch.cuda.synchronize(buffer.device)
        handle, self._handle = self._handle, None
        self._peer.send((size, len(buffer), handle))
        _wait(self._peer)
        if handle and not buffer.is_cuda:
            os.unlink(self._file)


class Receiver(ABC):
    def receive(self) -> Weights:
        """One stream. Each tensor is a view of its bucket, so copy what you keep before you take the next."""
        for buffer, size in self._buckets():
            for name, *entry in json.loads(bytes(buffer[size:].tolist())):
                yield name, _view(buffer, *entry)

    @abstractmethod
    def _buckets(self) -> Iterator[tuple[Tensor, int]]: ...


def open_receiver(source: Source, device: torch.device) -> Receiver:
    """Opens the receiving end of a stream of weights.

    For a broadcast, this waits for the other receivers and for the sender's `connect`.
    The tensors arrive on `device`, unless the source names another.
    """
    device = torch.device(source.get("device", device))
    return (_HandoffReceiver if "socket" in source else _BroadcastReceiver)(source, device)


class _BroadcastReceiver(Receiver):
    def __init__(self, source: Source, device: torch.device) -> None:
        store = join_meeting(source, _TIMEOUT)
        self._group, self._device = _Group(store, source["rank"], source["size"], device), device

    def _buckets(self) -> Iterator[tuple[Tensor, int]]:
        while True:
            size, total = self._group.share(torch.zeros(2, dtype=torch.long)).tolist()
            if not total:
                return
            yield self._group.share(torch.empty(total, dtype=torch.uint8, device=self._device)), size


class _HandoffReceiver(Receiver):
    def __init__(self, source: Source, device: torch.device) -> None:
        self._peer, self._device = Client(source["socket"]), device

    def _buckets(self) -> Iterator[tuple[Tensor, int]]:
        while message := _wait(self._peer):
            size, total, handle = message
            if handle:
                memory = self._open(handle)
            yield memory[:total], size
            if memory.is_cuda:
                torch.cuda.synchronize(self._device)
            self._peer.send(None)

    def _open(self, handle: Any) -> Tensor:
        if self._device.type == "cpu":
            return _mapped(*handle)
        # The two processes number the same GPU differently.
        arguments = [*handle[:6], self._device.index, *handle[7:]]
        return cast(Tensor, rebuild_cuda_tensor(*arguments))


class _Group:
    """A process group apart from the default one, which belongs to the engine."""

    def __init__(self, store: Store, rank: int, size: int, device: torch.device) -> None:
        backend: Any = dist.ProcessGroupNCCL if device.type == "cuda" else dist.ProcessGroupGloo
        self._group, self._device = backend(store, rank, size, _TIMEOUT), device
        # NCCL connects at the first collective, and reads its variables then.
        self.share(torch.zeros(1))

    def share(self, tensor: Tensor) -> Tensor:
        """The sender's values."""
        tensor = tensor.to(self._device)
        self._group.broadcast(tensor, 0).wait()
        return tensor


def _wait(peer: "Connection[Any, Any]") -> Any:
    if not peer.poll(_TIMEOUT.total_seconds()):
        raise TimeoutError("The other end of a weight handoff doesn't answer.")
    return peer.recv()


def _mapped(file: str, size: int) -> Tensor:
    return torch.from_file(file, shared=True, size=size, dtype=torch.uint8)


def _view(buffer: Tensor, dtype: str, shape: Iterable[int], start: int, size: int) -> Tensor:
    return buffer[start : start + size].view(getattr(torch, dtype)).view(tuple(shape))
