"""Writes safetensors files a tensor at a time, in any order. The library takes a file's tensors only all at once."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_TYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
_ALIGNMENT = 8
# Beside its name, a header's entry has a type, a shape and two offsets.
_ENTRY_BYTES = 160


class TensorFile:
    """One such file. Room for the header is left at its start, and `finish` fills it."""

    def __init__(self, path: Path, names: Iterable[str]) -> None:
        """`names` are all that may be added."""
        room = sum(len(json.dumps(name)) + _ENTRY_BYTES for name in ["__metadata__", *names])
        self.path, self.size = path, 0
        self._room = room + -room % _ALIGNMENT
        self._header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
        self._unaligned: list[tuple[str, Tensor]] = []
        path.write_bytes(self._room.to_bytes(8, "little") + bytes(self._room))

    def add(self, name: str, tensor: Tensor) -> None:
        if tensor.nbytes % _ALIGNMENT:
            # The format allows no gaps, so it would misalign all that follow.
            self._unaligned.append((name, tensor.to("cpu", copy=True)))
        else:
            self._append(name, tensor)

    def finish(self) -> None:
        for name, tensor in sorted(self._unaligned, key=lambda item: -item[1].itemsize):
            self._append(name, tensor)
        header = json.dumps(self._header, separators=(",", ":")).encode()
        if len(header) > self._room:
            raise RuntimeError(f"{self.path} was given more tensors than it was opened for.")
        with self.path.open("r+b") as file:
            file.seek(8)
            file.write(header.ljust(self._room))

    def _append(self, name: str, tensor: Tensor) -> None:
        offsets = [self.size, self.size + tensor.nbytes]
        self._header[name] = {"dtype": _TYPES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": offsets}
        with self.path.open("ab") as file:
            file.write(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        self.size += tensor.nbytes
