"""The run's token, and pickles that are signed with it.

Loading a pickle runs code, and gloo, NCCL and torch's stores don't ask a peer who it is.
"""

import functools
import hmac
import os
import pickle
import secrets
from dataclasses import dataclass
from typing import Any, BinaryIO

from rl_controller.compat import replace_picklers

TOKEN = "RL_RUN_TOKEN"
"""The variable that holds the token in a worker, and in the processes that it starts."""

_SIGNATURE_BYTES = 32


@functools.cache
def drivers_token() -> str:
    """All the workers of one driver share it."""
    return secrets.token_hex(32)


def key_for(purpose: str) -> bytes:
    """In a worker, 32 bytes that only the run's workers know."""
    return hmac.digest(os.environ[TOKEN].encode(), purpose.encode(), "sha256")


def dumps(value: Any) -> bytes:
    data = pickle.dumps(value)
    return data + _signature(data)


def loads(signed: bytes) -> Any:
    data = memoryview(signed)[:-_SIGNATURE_BYTES]
    if not hmac.compare_digest(signed[-_SIGNATURE_BYTES:], _signature(data)):
        raise pickle.UnpicklingError("A message was not signed with this run's token, so it isn't loaded.")
    return pickle.loads(data)


def sign_object_collectives() -> None:
    """From now on `all_gather_object` and its like take only what another worker of the run has sent."""
    replace_picklers(_SignedFile, _SignedFile)


def _signature(data: bytes | memoryview) -> bytes:
    return hmac.digest(key_for("pickles"), data, "sha256")


@dataclass
class _SignedFile:
    """What torch uses of `pickle.Pickler` and `pickle.Unpickler`."""

    file: BinaryIO

    def dump(self, value: Any) -> None:
        self.file.write(dumps(value))

    def load(self) -> Any:
        return loads(self.file.read())
