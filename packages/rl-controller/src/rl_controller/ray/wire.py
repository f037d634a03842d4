"""How arguments and results cross between processes.

Tensors and arrays go beside the pickle as buffers, which Ray copies straight into its object store. Whoever unpacks a
value may write to it. So a value that several may read is copied out of the store, while the only reader of a message
takes over the large buffers where they lie: nobody will look at them again.
"""

import io
import pickle
from collections import Counter
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import ray
import torch
from ray.actor import ActorHandle
from ray.cloudpickle import CloudPickler

from rl_controller.batch import Batch
from rl_controller.columns import bytes_of
from rl_controller.dispatch import Call
from rl_controller.remote import Remote

_LARGE = 2**20
"""Ray keeps anything of this many bytes in its store. What is smaller may share an immutable message."""
_SMALL = 2**14
"""A buffer below this size is quicker to copy into the pickle than to keep track of."""


class Parcel(NamedTuple):
    pickled: bytes
    buffers: list[Any]
    """Views of the sender's memory, until Ray has copied them."""
    handles: list[Any]
    """Object references and actor handles. Ray must see them to count them, or it never frees what they name."""


type Message = bytes | Parcel

_NO_ARGUMENTS = pickle.dumps(((), {}))


class _Pickler(CloudPickler):
    def __init__(self, file: io.BytesIO) -> None:
        self.buffers: list[pickle.PickleBuffer] = []
        self.handles: list[Any] = []
        super().__init__(file, protocol=5, buffer_callback=partial(_inside, self.buffers))  # type: ignore[no-untyped-call]

    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor and _is_plain(value):
            data = pickle.PickleBuffer(bytes_of(value))
            return _tensor, (data, value.dtype, tuple(value.shape), value.requires_grad)
        if isinstance(value, Batch):
            # A view on a GPU is pickled the usual way, with its whole storage.
            compact = any(not column.is_cpu for column in value._tensors.values())
            return value._blank, (), value.__getstate__(compact)
        if isinstance(value, ray.ObjectRef | ActorHandle):
            self.handles.append(value)
            return _handle, (len(self.handles) - 1,)
        return super().reducer_override(value)  # type: ignore[no-untyped-call]


def _inside(beside: list[pickle.PickleBuffer], buffer: pickle.PickleBuffer) -> bool:
    """Whether a buffer goes into the pickle. If not, it is added to those `beside` it."""
    if buffer.raw().nbytes < _SMALL:
        return True
    beside.append(buffer)
    return False


class _Unpickler(pickle.Unpickler):
    handles: list[Any]

    def find_class(self, module: str, name: str) -> Any:
        return self.handles.__getitem__ if (module, name) == (__name__, "_handle") else super().find_class(module, name)


def _handle(index: int) -> Any:
    """A placeholder that pickles name, and that `_Unpickler` replaces. It is never called."""


def _is_plain(tensor: torch.Tensor) -> bool:
    special = tensor.is_nested or tensor.is_quantized or vars(tensor)
    return tensor.is_cpu and tensor.layout == torch.strided and tensor.numel() > 0 and not special


def _tensor(data: Any, dtype: torch.dtype, shape: tuple[int, ...], requires_grad: bool) -> torch.Tensor:
    tensor = torch.frombuffer(data, dtype=dtype).view(shape).detach()
    # Only memory that torch allocated can be resized.
    return (tensor.clone() if tensor.nbytes < _LARGE else tensor).requires_grad_(requires_grad)


def pack(value: Any, *, copy: bool = False) -> Message:
    """Serialises a value. Set `copy` if the value may change before Ray has taken the message."""
    if value is None:
        return pickle.dumps(value)
    file = io.BytesIO()
    pickler = _Pickler(file)
    pickler.dump(value)  # type: ignore[no-untyped-call]
    buffers, handles = pickler.buffers, pickler.handles
    if not buffers and not handles:
        return file.getvalue()
    arrays = [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers]
    return Parcel(file.getvalue(), [array.copy() for array in arrays] if copy else arrays, handles)


def unpack(message: Message, only_reader: bool = False) -> Any:
    if isinstance(message, bytes):
        return pickle.loads(message)
    buffers = [_take_over(b) if only_reader and b.nbytes >= _LARGE else b.copy() for b in message.buffers]
    unpickler = _Unpickler(io.BytesIO(message.pickled), buffers=buffers)
    unpickler.handles = message.handles
    return unpickler.load()


class _Writable:
    """The memory of an array that Ray has marked read-only, though every process maps the store for writing."""

    def __init__(self, array: np.ndarray) -> None:
        self._keep_alive = array
        self.__array_interface__ = array.__array_interface__ | {"data": (array.ctypes.data, False)}


def _take_over(array: np.ndarray) -> np.ndarray:
    return np.asarray(_Writable(array))


def pack_calls(calls: list[Call]) -> list[Message]:
    """A message for each call. Whatever goes to several ranks is serialised once."""
    if not any(call.args or call.kwargs for call in calls):
        return [_NO_ARGUMENTS] * len(calls)
    distinct = {id(call): call for call in calls}
    uses = Counter(key for call in distinct.values() for key in set(map(id, call.values())))
    shared: dict[int, Remote] = {}

    def prepare(value: Any) -> Any:
        if isinstance(value, ray.ObjectRef):
            return Remote(fetch, value)
        if uses[id(value)] == 1 or isinstance(value, int | float | None):
            return value
        if id(value) not in shared:
            shared[id(value)] = _for_many(pack(value))
        return shared[id(value)]

    messages = {key: pack(tuple(call.map(prepare))) for key, call in distinct.items()}
    for key, readers in Counter(map(id, calls)).items():
        if readers > 1:
            messages[key] = pack(_for_many(messages[key]))
    return [messages[id(call)] for call in calls]


def _for_many(message: Message) -> Remote:
    """What unpickles as the value of `message` for any number of readers, and is stored once if it is large."""
    size = len(message) if isinstance(message, bytes) else len(message.pickled) + sum(map(len, message.buffers))
    value = Remote(unpack, message)
    return Remote(fetch, ray.put(value)) if size > 50_000 else value


def fetch(reference: Any) -> Any:
    return ray.get(reference)
