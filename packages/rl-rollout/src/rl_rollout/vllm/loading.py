"""Has vLLM hold the model that an engine trains, where its own reading of the folder would give another."""

import functools
import logging
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

from rl_config import ModelConfig, Serving
from rl_controller.models import StoredForm, base_of, is_dequantized, is_wrapper, published_config, read_weights
from rl_rollout.vllm.families import implied_settings

_FORMAT = "rl_stack"
# No sync has these: a router's bias doesn't train, and vLLM derives the others from latent attention's weights.
_NEVER_SENT = (".e_score_correction_bias", ".W_UK_T", ".W_UV")


def model_arguments(serving: Serving) -> dict[str, Any]:
    """vLLM's engine arguments that say which model it loads, and how."""
    model = serving.model
    base, settings = base_of(model), implied_settings(serving)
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
    if dequantizes or settings:
        arguments["hf_overrides"] = functools.partial(_as_trained, dequantizes, settings)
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


def _as_trained(dequantizes: bool, settings: Mapping[str, Any], config: Any) -> Any:
    config.update(settings)
    if dequantizes:
        for part in (config, config.get_text_config()):
            for key in ("quantization_config", "compression_config"):
                vars(part).pop(key, None)
    return config


def _is_news(record: logging.LogRecord) -> bool:
    """Whether it is anything but vLLM's warning, at each sync, of weights that are never sent."""
    if not str(record.msg).startswith("Following weights were not loaded"):
        return True
    arguments: Any = record.args
    return not all(name.endswith(_NEVER_SENT) for name in arguments[0])


logging.getLogger("vllm.model_executor.model_loader.reload.inplace").addFilter(_is_news)
