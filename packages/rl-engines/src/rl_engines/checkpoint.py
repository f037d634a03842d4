"""Tensors that ranks hold in pieces, stored through torch.distributed.checkpoint so that any layout can read them.

The pieces are safetensors files and their list is JSON, because reading that library's default format runs pickle.
A checkpoint has two such folders: `weights`, keyed by transformers' in-memory names, and `optimizer`, keyed by
`NAME/exp_avg`, `NAME/exp_avg_sq` and `NAME/step` for each weight that has been updated.
"""

import contextlib
import json
import re
import shutil
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.hf_storage import HuggingFaceStorageReader, HuggingFaceStorageWriter
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, Metadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import LoadPlan, SavePlan, TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save

from rl_engines.world import World

WEIGHTS, OPTIMIZER = "weights", "optimizer"
_INDEX = "index.json"
# The writer holds two copies of a file in host memory.
_FILE_BYTES = 2**28


@dataclass(frozen=True)
class Piece:
    """A rank's block of a tensor. Several ranks may hold the same block, and a block may be empty."""

    tensor: Tensor
    offsets: tuple[int, ...]
    whole_shape: tuple[int, ...]

    @classmethod
    def whole(cls, tensor: Tensor) -> "Piece":
        return cls(tensor, (0,) * tensor.ndim, tuple(tensor.shape))

    @property
    def chunk(self) -> ChunkStorageMetadata:
        return ChunkStorageMetadata(torch.Size(self.offsets), self.tensor.shape)

    def cut_from(self, whole: Tensor) -> Tensor:
        return whole[tuple(slice(at, at + size) for at, size in zip(self.offsets, self.tensor.shape, strict=True))]


def save_pieces(pieces: Mapping[str, Piece], folder: Path, world: World) -> None:
    """Collective. The folder is replaced, and all ranks must see the same one."""
    with world.together():
        if world.rank == 0 and folder.exists():
            shutil.rmtree(folder)
    files, size = {}, 0
    for name, piece in pieces.items():
        files[name], size = 1 + size // _FILE_BYTES, size + piece.tensor.nbytes
    writer = _Writer(str(folder), files, save_distributed=True)
    with _plain_errors():
        save({}, storage_writer=writer, planner=_Saver(pieces), process_group=world.host_group, no_dist=world.size == 1)


def writer_of(file: str) -> int | None:
    """The rank that wrote a file of `save_pieces`. None for any other file."""
    found = re.match(r"shard-(\d+)-", Path(file).name)
    return int(found[1]) - 1 if found else None


class SavedPieces:
    """Reads a folder that `save_pieces` wrote. Each rank does so by itself."""

    def __init__(self, folder: Path) -> None:
        if not (folder / _INDEX).exists():
            raise ValueError(f"{folder} is no whole checkpoint: {_INDEX} is missing.")
        index = json.loads((folder / _INDEX).read_text())
        for name, size in index["files"].items():
            if not (folder / name).exists() or (folder / name).stat().st_size != size:
                raise ValueError(f"The checkpoint's shard {folder / name} is missing or has the wrong size.")
        self.shapes: dict[str, tuple[int, ...]] = {name: tuple(shape) for name, shape in index["shapes"].items()}
        self._folder, self._reader = folder, _Reader(str(folder))

    def require(self, shapes: Mapping[str, tuple[int, ...]], ignored: tuple[str, ...] = ()) -> None:
        """Exactly these tensors, and any whose names begin with one of `ignored`."""
        saved = {name: shape for name, shape in self.shapes.items() if not name.startswith(ignored)}
        if different := saved.items() ^ shapes.items():
            raise ValueError(f"{self._folder.parent} holds another model: it differs at {min(different)[0]}.")

    def read_into(self, pieces: Mapping[str, Piece]) -> None:
        with _plain_errors():
            load({}, storage_reader=self._reader, planner=_Loader(pieces), no_dist=True)

    def read(self, name: str) -> Tensor:
        saved: Any = self._reader.read_metadata().state_dict_metadata[name]
        tensor = torch.empty(saved.size, dtype=saved.properties.dtype)
        self.read_into({name: Piece.whole(tensor)})
        return tensor


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    """The library wraps a full disk in a BaseException, which callers wouldn't catch."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is .*in a single process")
            yield
    except CheckpointException as error:
        raise error.failures[min(error.failures)][0] from error


class _Saver(DefaultSavePlanner):
    def __init__(self, pieces: Mapping[str, Piece]) -> None:
        super().__init__(flatten_state_dict=False)
        self._pieces = pieces

    def create_local_plan(self) -> SavePlan:
        items = []
        for name, piece in self._pieces.items():
            if piece.tensor.numel():
                data = TensorWriteData(piece.chunk, TensorProperties(piece.tensor.dtype), torch.Size(piece.whole_shape))
                items.append(WriteItem(MetadataIndex(name, piece.offsets), WriteItemType.SHARD, tensor_data=data))
        return SavePlan(items)

    def lookup_object(self, index: MetadataIndex) -> Tensor:
        return self._pieces[index.fqn].tensor.contiguous()


class _Loader(DefaultLoadPlanner):
    def __init__(self, pieces: Mapping[str, Piece]) -> None:
        super().__init__(flatten_state_dict=False)
        self._pieces = pieces

    def create_local_plan(self) -> LoadPlan:
        metadata: Any = self.metadata
        items = []
        for name, piece in self._pieces.items():
            if piece.tensor.numel():
                items += create_read_items_for_chunk_list(name, metadata.state_dict_metadata[name], [piece.chunk])
        return LoadPlan(items)

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self._pieces[index.fqn].tensor.detach()


class _Writer(HuggingFaceStorageWriter):
    def write_data(self, plan: SavePlan, planner: Any) -> Any:
        """The plan comes with rank 0's division into files, but pipeline stages hold other tensors."""
        plan.storage_data["fqn_to_index_mapping"] = self.fqn_to_index_mapping
        return super().write_data(plan, planner)

    def finish(self, metadata: Any, results: Any) -> None:
        """Without a list of the files, a reader would take a lost shard for a smaller tensor or leave a gap."""
        folder = Path(self.path)
        names = sorted({result.storage_data.relative_path for of_rank in results for result in of_rank})
        files = {name: (folder / name).stat().st_size for name in names}
        shapes = {name: saved.size for name, saved in metadata.state_dict_metadata.items()}
        (folder / _INDEX).write_text(json.dumps({"files": files, "shapes": shapes}))


class _Reader(HuggingFaceStorageReader):
    _metadata: Metadata | None = None

    def read_metadata(self) -> Metadata:
        """Once, since it opens every file."""
        self._metadata = self._metadata or super().read_metadata()
        return self._metadata
