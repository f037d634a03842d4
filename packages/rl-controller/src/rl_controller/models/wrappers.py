"""Models that are published inside a wrapper with a vision or audio tower, and that we train on text alone.

The towers are not kept in memory, so nothing can change them, and an export takes them from the source's files.
"""

from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

from rl_controller.models.families import family_of
from rl_controller.models.vision.tower import sees


def is_wrapper(config: Any) -> bool:
    """Whether it is a causal language model with towers, whose pictures we don't take."""
    if sees(config) or type(config) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return False
    text = getattr(config, "text_config", None)
    if text is None or getattr(config, "is_encoder_decoder", False):
        return False
    return type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or type(text) in MODEL_FOR_CAUSAL_LM_MAPPING


def model_class(config: Any, towers: bool = False) -> Any:
    """The class that we load. Unless `towers` are wanted, that of some wrappers holds the language model alone."""
    if sees(config) or (is_wrapper(config) and (towers or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING)):
        return AutoModelForImageTextToText
    return AutoModelForCausalLM


def drop_towers(module: PreTrainedModel) -> None:
    """Removes all parts beside a wrapper's language model."""
    if not is_wrapper(module.config):
        return
    body, embedding, dropped = module.base_model, module.get_input_embeddings(), []
    prefix = "" if body is module else f"{module.base_model_prefix}."
    kept = family_of(module.config).read_by_text
    for name, part in list(body.named_children()):
        if name not in kept and embedding not in part.modules() and part is not module.get_output_embeddings():
            setattr(body, name, None)
            dropped.append(f"{prefix}{name}.")
    vars(module)["dropped_towers"] = tuple(dropped)


def dropped_towers(module: PreTrainedModel) -> tuple[str, ...]:
    """How the names of the weights that `drop_towers` removed begin."""
    prefixes: tuple[str, ...] = vars(module).get("dropped_towers", ())
    return prefixes


def published_prefix(config: Any, module: PreTrainedModel) -> tuple[str, str]:
    """The name of the layers' owner in `module`, and in the class of the published `config`, each with its dot."""
    if not is_wrapper(config) or is_wrapper(module.config):
        return "", ""
    with torch.device("meta"):
        wrapper = AutoModelForImageTextToText.from_config(config)
    return _owner_of_embedding(module), _owner_of_embedding(wrapper)


def _owner_of_embedding(module: PreTrainedModel) -> str:
    embedding = module.get_input_embeddings()
    name: str = next(name for name, part in module.named_modules() if part is embedding)
    return f"{name.rpartition('.')[0]}."
