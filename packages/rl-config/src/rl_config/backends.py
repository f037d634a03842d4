"""The training backends that come with rl-engines, as far as they can be known without importing them."""

from importlib.util import find_spec
from typing import NamedTuple

from rl_config.errors import ConfigError
from rl_config.sections.engine import FsdpOptions
from rl_config.sections.megatron import MegatronOptions

ENTRY_POINTS = "rl_engines.backends"
"""The group through which other packages add theirs."""


class Backend(NamedTuple):
    options: type
    library: str | None = None
    """What the extra with the backend's name installs."""
    nf4: bool = False
    """Whether it has `model.quantization=nf4`."""
    host_masters: bool = False
    """Whether it has `offload_optimizer=always`."""


BACKENDS = {
    "fsdp": Backend(FsdpOptions, nf4=True, host_masters=True),
    "megatron": Backend(MegatronOptions, "megatron"),
    "veomni": Backend(FsdpOptions, "veomni"),  # It shards with FSDP2 too.
}


def require_library(backend: str, key: str) -> None:
    """A plan needs no library, so only what is about to run an engine calls this."""
    if backend in BACKENDS and (library := BACKENDS[backend].library) and not find_spec(library):
        raise ConfigError(
            f"{key}.backend={backend} needs {library}, which is not installed. Install rl-engines[{backend}]; "
            f"in a clone, use `uv run --extra {backend} rl ...`."
        )
