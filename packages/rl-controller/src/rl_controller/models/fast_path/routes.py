"""Holds a mixture's choice of experts still between the passes that the trial at load compares.

In bfloat16, rounding alone can send a token to another expert, which changes its result as much as wrong packing does.
Routers have many forms, but they choose with `topk`, so that is where their choices are noted and imposed.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class Routes(TorchFunctionMode):
    """Wraps one pass over `tokens` tokens. The tokens at `places` take the choices `imposed`.

    Attributes:
        chosen: The indices that each call of `topk` gave, as [tokens, choices].
    """

    def __init__(self, tokens: int, places: Tensor | None = None, imposed: Sequence[Tensor] = ()) -> None:
        super().__init__()
        self.chosen: list[Tensor] = []
        self._tokens, self._places, self._imposed = tokens, places, iter(imposed)

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        result = function(*arguments, **keywords or {})
        if function not in (torch.topk, Tensor.topk):
            return result
        scores, indices = arguments[0] if arguments else keywords["input"], result.indices
        if scores.shape[:-1] != indices.shape[:-1] or self._tokens not in scores.shape[:-1]:
            return result
        chosen = indices.reshape(self._tokens, -1).clone()
        self.chosen.append(chosen)
        if (imposed := next(self._imposed, None)) is None:
            return result
        chosen[self._places] = imposed
        indices = chosen.view_as(indices)
        return type(result)((scores.gather(-1, indices), indices))
