"""The trial at load, which puts a model on the fast path if packed tokens give what its own forward pass gives.

Its few tokens cross a window, since windows and chunks are shrunk meanwhile. Between its sequences lie tokens whose
embeddings are NaN, so that whatever crosses a boundary shows, however faint it is and whatever the model's type.
"""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from rl_controller.models import compat
from rl_controller.models.fast_path.attention import IMPLEMENTATION, causal_attention
from rl_controller.models.fast_path.kinds import AttentionLayer, settings
from rl_controller.models.fast_path.lean import make_lean
from rl_controller.models.fast_path.norms import fuse_norms
from rl_controller.models.fast_path.products import CAUSAL, Variant
from rl_controller.models.fast_path.routes import Routes
from rl_controller.models.fast_path.spans import SHRUNKEN, Declined, observe_spans
from rl_controller.models.fast_path.tree import TreeRecurrence

if TYPE_CHECKING:
    from rl_controller.models.causal_lm import CausalLM

_LONGEST_PROMPT = 4096
_RESPONSE = 4


def agree(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    """Whether two results of a model that computes in `dtype` differ by no more than rounding, in every row."""
    tolerance = 1e-3 if dtype == torch.float32 else 0.1
    error = (actual.float() - expected.float()).norm(dim=-1)
    return bool((error <= tolerance * expected.float().norm(dim=-1)).all())


def take_fast_path(model: "CausalLM", text: PreTrainedModel) -> tuple[AttentionLayer, ...]:
    """Switches the model's language part `text` over, and returns its attention layers in their order.

    If it raises, the model is as it was.
    """

    def forward() -> None:
        model.hidden(model.tensor([model.probe_ids(2)]))

    spans = tried_spans = observe_spans(text, forward)
    scaling = []
    if model.scales_queries:
        scaling = [layer for layer in spans if layer.attn_temperature_tuning and not layer.use_rope]

    with _shrunken(text.config.get_text_config(), scaling), contextlib.ExitStack() as undo:
        if any(span.size for span in spans.values()):
            tried_spans = observe_spans(text, forward)
        # A window that the configuration can't shrink is crossed at its real size.
        prompt_length = max([SHRUNKEN, *(span.size for span in tried_spans.values())]) + 1
        if prompt_length > _LONGEST_PROMPT:
            raise Declined("its attention window is too long to be tried, and its configuration doesn't set it")
        probe = _Probe(model, prompt_length)

        undo.callback(text.set_attn_implementation, compat.attention_implementation(text.config))
        text.set_attn_implementation(IMPLEMENTATION)
        for layer in scaling:
            undo.callback(vars(layer).update, attn_temperature_tuning=True)
            vars(layer).update(attn_temperature_tuning=False, rl_scales_queries=True)
        if not probe.agrees():
            raise Declined("packed tokens give other results than its own forward pass")
        cache_values = dict(probe.cache_values)
        if not make_lean(text, probe.agrees):
            fuse_norms(text, probe.agrees)
        undo.pop_all()

    for layer, span in spans.items():
        vars(layer)["rl_span"] = span
    return tuple(AttentionLayer(spans[layer], values) for layer, values in cache_values.items())


@contextlib.contextmanager
def _shrunken(config: Any, scaling: list[nn.Module]) -> Iterator[None]:
    sizes = [(layer, "floor_scale") for layer in scaling]
    for name in ("sliding_window", "attention_chunk_size"):
        value, *others = settings(config, name)
        if isinstance(value, int) and not others:
            sizes.append((config, name))
    with contextlib.ExitStack() as undo:
        for owner, name in sizes:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, min(getattr(owner, name), SHRUNKEN))
        yield


class _Probe:
    """One row: a prompt, two responses that are each followed by a poisoned token, and the prompt's start anew.

    Attributes:
        cache_values: For each attention layer in the last pass, the numbers in one token's keys and values.
    """

    def __init__(self, model: "CausalLM", prompt_length: int) -> None:
        """Runs the model's own forward pass."""
        self._model, self.cache_values = model, dict[nn.Module, int]()
        lengths = [prompt_length, _RESPONSE, 1, _RESPONSE, 1, _RESPONSE]
        prompt, first, poison, second, more_poison, anew = np.split(np.arange(sum(lengths)), np.cumsum(lengths[:-1]))
        self._sequences = [np.append(prompt, first), np.append(prompt, second), anew]
        self._poisoned = model.tensor(np.append(poison, more_poison))

        ids = np.array(model.probe_ids(sum(lengths)))
        ids[anew] = ids[: len(anew)]
        positions, self._previous = np.zeros_like(ids), np.full_like(ids, -1)
        for places in self._sequences:
            positions[places], self._previous[places] = np.arange(len(places)), np.append(-1, places[:-1])
        self._ids, self._positions = model.tensor(ids)[None], model.tensor(positions)[None]

        passes = []
        for places in self._sequences[:2]:
            with Routes(len(places)) as routes:
                passes.append([model.hidden(self._ids[:, places]), *routes.chosen])
        # The third sequence is the start of the first.
        joined = (torch.cat([one, other, one[: len(anew)]]) for one, other in zip(*passes, strict=True))
        self._expected, *self._routes = joined
        self._compared = model.tensor(np.concatenate(self._sequences))

    def agrees(self) -> bool:
        model, keys = self._model, list[Tensor]()

        def attention(
            layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float, variant: Variant = CAUSAL
        ) -> Tensor:
            if layer in self.cache_values:
                raise Declined("it runs an attention layer more than once")
            reused = any(key.untyped_storage() is earlier.untyped_storage() for earlier in keys)
            self.cache_values[layer] = 0 if reused else key[0].numel() + value[0].numel()
            keys.append(key)
            output = query.new_zeros(*query.shape[:2], value.shape[2])
            for places in self._sequences:
                output[places] = causal_attention(query[places], key[places], value[places], scale, variant)
            return output

        def poison(embedding: nn.Module, ids: object, embedded: Tensor) -> Tensor:
            return embedded.index_fill(-2, self._poisoned, torch.nan)

        self.cache_values.clear()
        recurrence = TreeRecurrence(self._previous, model.device.place)
        routes = Routes(self._ids.shape[1], self._compared, self._routes)
        with model.module.get_input_embeddings().register_forward_hook(poison), routes:
            hidden = model.hidden(self._ids, attention, recurrence=recurrence, position_ids=self._positions)
        return agree(hidden[self._compared], self._expected, model.dtype)
