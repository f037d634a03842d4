"""Has vLLM hold the model that an engine trains, where its own reading of the folder would give another."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

from rl_config import ModelConfig, Serving
from rl_controller.models import StoredForm, base_of, is_dequantized, is_wrapper, published_config, read_weights

_FORMAT = "rl_stack"


def model_arguments(serving: Serving) -> dict[str, Any]:
    """vLLM's engine arguments that say which model it loads, and how."""
    model = serving.model
    base = base_of(model)
    arguments: dict[str, Any] = {
        "model": base.path,
        **dict.fromkeys(("revision", "code_revision", "tokenizer_revision"), base.revision),
        "trust_remote_code": model.trust_remote_code,
    }
    # A reward model takes no new weights, so it may stay quantized.
    dequantizes = serving.name == "rollout" and is_dequantized(model)
    if serving.task == "generate" and is_wrapper(published_config(model)):
        # Mistral's folders also hold the model in a format of their own, which vLLM prefers, and which has other names.
        arguments |= {"language_model_only": True, "config_format": "hf", "load_format": "hf"}
    if dequantizes:
        arguments["hf_overrides"] = _without_quantization
    if dequantizes or base != model:
        source = {"path": model.path, "revision": model.revision, "trust_remote_code": model.trust_remote_code}
        arguments |= {"config_format": "hf", "load_format": _FORMAT, "model_loader_extra_config": source}
    return arguments


@register_model_loader(_FORMAT)
class _Loader(BaseModelLoader):  # type: ignore[misc]
    """Reads the weights as an engine does: FP8 and MXFP4 as plain ones, and an adapter merged into its base."""

    def download_model(self, model_config: Any) -> None:
        """Reading fetches what it needs."""

    def get_all_weights(self, model_config: Any, model: Any) -> Iterator[tuple[str, Tensor]]:
        source = ModelConfig(**self.load_config.model_loader_extra_config)
        for layer in StoredForm(source).layers(read_weights(source)):
            yield from layer.items()

    def load_weights(self, model: Any, model_config: Any) -> None:
        model.load_weights(self.get_all_weights(model_config, model))


def _without_quantization(config: Any) -> Any:
    for part in (config, config.get_text_config()):
        for key in ("quantization_config", "compression_config"):
            vars(part).pop(key, None)
    return config
