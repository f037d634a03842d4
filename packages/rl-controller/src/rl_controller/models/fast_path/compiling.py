"""`torch.compile` as engines and samplers use it: whole graphs, kept on disk, and given up if they fail."""

import contextlib
import logging
import os
import time
import types
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from rl_controller.models import compat
from rl_controller.models.device import Device

if TYPE_CHECKING:
    from rl_controller.models.info import ModelInfo

log = logging.getLogger(__name__)

BACKEND = "inductor"
"""Tests on a CPU set `aot_eager`, which traces forward and backward alike but generates no kernels."""

_WORTHWHILE_PARAMETERS = 20_000_000
# A function has a graph for each of: with or without a gradient, an adapter, a window, a kind of layer.
_GRAPHS = 64
# This fusion is chosen by the number of tokens, so a longer row would be compiled again.
_INDUCTOR = {"triton.mix_order_reduction": False}


def worth_compiling(info: "ModelInfo", device: Device) -> bool:
    """Whether a run is likely to win back the time that compiling takes."""
    return device.kind == "cuda" and info.parameters >= _WORTHWHILE_PARAMETERS


def varying(tensor: Tensor, *axes: int) -> Tensor:
    """Marks the axes, by default the first, whose size one graph must serve at any value from 2 up."""
    compat.mark_dynamic(tensor, list(axes or (0,)))
    return tensor


class Compiled[**P, T]:
    """A function that is compiled at its first call, and runs as it is written once compiling has failed.

    Modules are inputs of the graph, so a function that takes a layer as an argument is compiled once for all layers,
    provided that it reads nothing that differs between them, such as `layer_idx`. Sizes are fixed unless `varying`.

    Attributes:
        function: The function as it is written.
        active: False if it was not `enabled`, or has given way.
        graphs: The number of graphs compiled or read from the disk so far.
    """

    def __init__(self, function: Callable[P, T], what: str, enabled: bool = True) -> None:
        """`function` is a plain function, and `what` names it in the log, as in "the training layer"."""
        self.function, self._what = function, what
        self.active, self.graphs = enabled, 0
        if enabled:
            _keep_on_disk()
            own = _copy_of(function)
            self._compiled: Callable[P, T] = torch.compile(own, backend=self._compile, fullgraph=True, dynamic=False)

    def __call__(self, *arguments: P.args, **keywords: P.kwargs) -> T:
        if self.active:
            try:
                with compat.recompile_limit(_GRAPHS):
                    return self._compiled(*arguments, **keywords)
            except compat.compile_errors() as error:
                self.give_way(_first_line(error))
        return self.function(*arguments, **keywords)

    def check(self, agrees: Callable[[], bool]) -> bool:
        """Gives way unless `agrees`, which calls this function, returns true. Returns whether it is still active.

        Compiling tunes kernels for the first sizes that it sees, so those should be like the real ones.
        """
        try:
            if self.active and not agrees():
                self.give_way("its results differ from the model's own")
        except Exception as error:  # A kernel may also fail when it first runs, or in the backward pass.
            self.give_way(_first_line(error))
        return self.active

    def give_way(self, reason: str) -> None:
        if self.active:
            log.warning("Running %s without compiling, which is slower: %s.", self._what, reason.rstrip("."))
        self.active = False

    def _compile(self, graph: torch.fx.GraphModule, inputs: list[Tensor]) -> Any:
        self.graphs += 1
        log.info("Compiling %s (graph %d). Later runs read it from the disk.", self._what, self.graphs)
        began, options = time.monotonic(), {"config_patches": _INDUCTOR} if BACKEND == "inductor" else {}
        result = compat.compiler_backend(BACKEND)(graph, inputs, **options)
        log.info("Compiled %s in %.0f s.", self._what, time.monotonic() - began)
        return result


def _copy_of(function: Any) -> Any:
    """torch keeps graphs with a function's code. With a copy, they belong to one model and end with it."""
    code = function.__code__.replace()
    copy = types.FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _keep_on_disk() -> None:
    """torch's own choice is a temporary folder, which a restart empties. It stays if ours can't be written."""
    # torch writes its default into the environment, where it would pass for the user's choice.
    if os.environ.get("TORCHINDUCTOR_CACHE_DIR") in (None, compat.default_compile_cache()):
        with contextlib.suppress(OSError, RuntimeError):
            folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "rl-stack", "compiled")
            folder.mkdir(parents=True, exist_ok=True)
            if os.access(folder, os.W_OK):
                os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)


def _first_line(error: BaseException) -> str:
    error = getattr(error, "inner_exception", error)
    return f"{type(error).__name__}: {str(error).strip().partition('\n')[0]}"
