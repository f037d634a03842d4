"""The kinds of a model's layers and what each keeps, as far as its configuration and its modules say."""

import inspect
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import nn
from transformers import PreTrainedModel

from rl_controller.models import compat
from rl_controller.models.fast_path.recurrence import CONVOLUTION, DELTA_RULE, MAMBA2, functions_of
from rl_controller.models.fast_path.runs import CHUNK
from rl_controller.models.fast_path.spans import FULL, Span

# transformers' `layer_types`. A hybrid layer attends and recurs side by side.
_FULL = {"full_attention", "attention", "hybrid"}
_SLIDING = {"sliding_attention", "hybrid_sliding"}
_CHUNKED = {"chunked_attention"}
_RECURRENT = {"linear_attention", "mamba", "conv", "hybrid", "hybrid_sliding"}
_FEED_FORWARD = {"mlp", "moe"}


class AttentionLayer(NamedTuple):
    span: Span
    cache_values: int
    """The numbers in one token's keys and values. 0 if it uses those of an earlier layer."""


class RecurrentLayer(NamedTuple):
    """A short convolution, perhaps followed by a gated delta net or Mamba-2."""

    state_values: int
    """The float32 numbers that it keeps for one sequence."""
    activation_values: int
    """About how many float32 numbers it keeps of one token for the backward pass."""


def settings(config: Any, name: str) -> list[Any]:
    """The setting's value; or each layer's, where they differ and transformers refuses to give one for all."""
    try:
        return [getattr(config, name, None)]
    except RuntimeError:
        return [getattr(layer, name) for layer in config.per_layer_config]


def attention_layers(config: Any, layers: int, key_heads: int, head_size: int) -> tuple[AttentionLayer, ...]:
    """An estimate for plans. A loaded model has what the trial saw."""

    def setting(name: str, index: int, default: int = 0) -> int:
        values = settings(config, name)
        value = values[min(index, len(values) - 1)]
        return value if isinstance(value, int) and value > 0 else default

    found, first_reusing = [], layers - setting("num_kv_shared_layers", 0)
    for index, kind in enumerate(_layer_types(config) or ["sliding_attention"] * layers):
        if kind in _SLIDING:
            span = Span(setting("sliding_window", index))
        elif kind in _CHUNKED:
            span = Span(setting("attention_chunk_size", index), chunked=True)
        elif kind in (_RECURRENT - _FULL) | _FEED_FORWARD:
            continue
        else:
            span = FULL
        values = 2 * setting("num_key_value_heads", index, key_heads) * setting("head_dim", index, head_size)
        found.append(AttentionLayer(span, values if index < first_reusing else 0))
    return tuple(found)


def recurrent_modules(blocks: Iterable[nn.Module]) -> list[nn.Module]:
    """The parts of these layers that convolve over tokens, as every recurrent layer that we implement does."""
    return [part for block in blocks for part in block.modules() if _convolutions(part)]


def recurrent_layer(module: Any) -> RecurrentLayer | None:
    """None if it is of a kind that the fast path doesn't implement."""
    functions = functions_of(module)
    if CONVOLUTION not in functions:
        return None
    if DELTA_RULE in functions and hasattr(module, "num_v_heads"):
        heads, key_size, value_size = module.num_v_heads, module.head_k_dim, module.head_v_dim
    elif MAMBA2 in functions and hasattr(module, "ssm_state_size"):
        heads, key_size, value_size = module.num_heads, module.ssm_state_size, module.head_dim
    elif any(name.endswith("A_log") for name, _ in module.named_parameters()):
        return None
    else:
        heads = key_size = value_size = 0
    convolutions, state = _convolutions(module), heads * key_size * value_size
    earlier_inputs = sum(part.in_channels * (part.kernel_size[0] - 1) for part in convolutions)
    scanning = heads * (3 * key_size + 8 * value_size + 6 * CHUNK) + state // CHUNK
    return RecurrentLayer(state + earlier_inputs, scanning + 3 * sum(part.in_channels for part in convolutions))


def unpackable(module: PreTrainedModel, recurrent: list[nn.Module], attends: bool) -> str | None:
    """Why a model can't take the fast path. If nothing says so here, the trial at load decides."""
    kinds = set(_layer_types(module.config.get_text_config()))
    known = _FULL | _SLIDING | _CHUNKED | _FEED_FORWARD | (_RECURRENT if recurrent else set())
    if others := sorted(kinds - known):
        return f"it has layers of type {', '.join(others)}"
    for part in recurrent:
        if recurrent_layer(part) is None:
            return f"its {type(part).__name__} is neither a gated delta net, Mamba-2 nor a short convolution"
    # Families with recurrent layers don't declare the backend, though their attention layers go through it.
    replaceable = compat.takes_custom_attention(module) or (recurrent and compat.can_switch_attention(module))
    if attends and not (replaceable and "position_ids" in inspect.signature(module.forward).parameters):
        return "its attention can't be replaced"
    return None


def special_layers(config: Any) -> str | None:
    """How its layers differ from causal attention over the whole sequence."""
    kinds = _layer_types(config)
    if others := sorted(set(kinds) - {"full_attention"}):
        return f"it has layers of type {', '.join(others)}"
    names = ["attn_logit_softcapping"]
    if not kinds:
        names = ["sliding_window", "attention_chunk_size", *names]
    used = [name for name in names if any(settings(config, name))]
    return f"its attention uses {used[0]}" if used else None


def _layer_types(config: Any) -> list[str]:
    return list(getattr(config, "layer_types", None) or ())


def _convolutions(module: nn.Module) -> list[nn.Conv1d]:
    return [part for part in module.children() if isinstance(part, nn.Conv1d)]
