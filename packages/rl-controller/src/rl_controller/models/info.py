"""What a model's configuration says about it, read without loading weights."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from transformers import GradientCheckpointingLayer, PreTrainedModel

from rl_controller.models import compat
from rl_controller.models.adapter import Adapter
from rl_controller.models.context import context_length
from rl_controller.models.fast_path import kinds
from rl_controller.models.fast_path.kinds import AttentionLayer, RecurrentLayer
from rl_controller.models.vision.tower import language_model, sees


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    vocab_size: int
    layers: int
    hidden_size: int
    heads: int
    key_heads: int
    query_size: int
    key_size: int
    mlp_size: int
    """The feed-forward width that one token passes through; for a mixture of experts, summed over its experts."""
    parameters: int
    """All of them, a tied weight counted once."""
    layer_parameters: int
    """Those of the largest layer."""
    outer_parameters: int
    """Those outside the layers: mostly the embedding, the output layer and any vision tower."""
    tied: bool
    context_length: int | None
    stop_ids: frozenset[int]
    special_layers: str | None
    """How its layers differ from causal attention over the whole sequence, for backends that implement only that."""
    unpackable: str | None
    """A feature that the fast path doesn't implement. Without one, a trial at load decides."""
    attention: tuple[AttentionLayer, ...]
    recurrent: tuple[RecurrentLayer, ...]
    config: Any = field(compare=False, repr=False)
    """The transformers configuration, for what is particular to a family."""
    adapter: Adapter | None = field(default=None, hash=False)
    """What `model.lora` adds, if this comes from `load_info`. The counts above leave it out."""
    quantized_parameters: int = 0
    """Those of `parameters` that `model.quantization` holds in 4 bits, if this comes from `load_info`."""
    routers: dict[str, nn.Module] = field(default_factory=dict, compare=False, repr=False)
    """The modules that choose a token's experts, by name. From `load_info` they are on the meta device."""

    @property
    def sees(self) -> bool:
        """Whether it is a vision-language model."""
        return sees(self.config)

    @property
    def active_layer_parameters(self) -> int:
        """Those of a layer that one token passes through: of a mixture's experts, only the chosen ones."""
        if not self.routers:
            return self.layer_parameters
        active = self.hidden_size * (2 * self.query_size + 2 * self.key_size + 3 * self.mlp_size)
        return min(active, self.layer_parameters)

    def cache_bytes(self, tokens: int, itemsize: int, spans: bool = False) -> int:
        """What a sampler keeps for a sequence of this length. With `spans`, it lets go what lies behind a window."""
        if self.unpackable:
            return 2 * self.layers * self.key_size * tokens * itemsize
        values = sum(
            layer.cache_values * (min(tokens, layer.span.size) if spans and layer.span.size else tokens)
            for layer in self.attention
        )
        return values * itemsize + 4 * sum(layer.state_values for layer in self.recurrent)

    @classmethod
    def of(cls, module: PreTrainedModel) -> "ModelInfo":
        """`module` may be on the meta device."""
        config, generation_config = module.config, getattr(module, "generation_config", None)
        text: Any = config.get_text_config()

        def size(*names: str, default: int) -> int:
            values = (value for name in names for value in kinds.settings(text, name))
            return next((value for value in values if isinstance(value, int) and value > 0), default)

        hidden, heads = size("hidden_size", "d_model", default=1), size("num_attention_heads", default=1)
        head_size = size("head_dim", default=hidden // heads)
        expert_size = size("moe_intermediate_size", "intermediate_size", "ffn_dim", "n_inner", default=4 * hidden)
        key_heads = size("num_key_value_heads", default=heads)
        positions = size("max_position_embeddings", default=0)
        layers, head = repeated_blocks(language_model(module)), module.get_output_embeddings()
        layer_count = size("num_hidden_layers", "num_layers", default=1)
        attention = kinds.attention_layers(text, layer_count, key_heads, head_size)
        recurrent = kinds.recurrent_modules(layers)
        return cls(
            vocab_size=text.vocab_size,
            layers=layer_count,
            hidden_size=hidden,
            heads=heads,
            key_heads=key_heads,
            query_size=heads * head_size,
            key_size=key_heads * head_size,
            mlp_size=expert_size * size("num_experts_per_tok", default=1),
            parameters=_count(module),
            layer_parameters=max(map(_count, layers), default=0),
            outer_parameters=_count(module) - _count(nn.ModuleList(layers)),
            tied=any(getattr(head, "weight", None) is weight for weight in module.get_input_embeddings().parameters()),
            context_length=context_length(positions, kinds.settings(text, "rope_parameters")[0]),
            stop_ids=frozenset(id for source in (config, text, generation_config) for id in _eos_ids(source)),
            special_layers=kinds.special_layers(text),
            unpackable=kinds.unpackable(module, recurrent, attends=bool(attention)),
            attention=attention,
            recurrent=tuple(filter(None, map(kinds.recurrent_layer, recurrent))),
            config=config,
            routers={name: part for name, part in module.named_modules() if type(part).__name__.endswith("Router")},
        )


def repeated_blocks(module: PreTrainedModel) -> list[nn.Module]:
    """The model's layers: the outermost blocks that repeat."""
    return list(_blocks(module, compat.layer_class_names(module)))


def _blocks(module: nn.Module, names: Collection[str]) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(child, GradientCheckpointingLayer) or any(c.__name__ in names for c in type(child).__mro__):
            yield child
        else:
            yield from _blocks(child, names)


def _count(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def _eos_ids(source: Any) -> list[int]:
    ids = getattr(source, "eos_token_id", None)
    return [ids] if isinstance(ids, int) else list(ids or [])
