"""What a classifier's files say, read without its weights."""

from typing import Any

import torch
from transformers import AutoConfig, AutoModelForSequenceClassification

from rl_config import ConfigError, ModelConfig
from rl_controller.models import loading


def classifier_skeleton(model: ModelConfig) -> Any:
    with loading(model, "configuration") as (path, options):
        config = AutoConfig.from_pretrained(path, **options)
        saved_as = config.architectures or []
        remote = "AutoModelForSequenceClassification" in getattr(config, "auto_map", {})
        if saved_as and not remote and not any(name.endswith("ForSequenceClassification") for name in saved_as):
            raise ConfigError(
                f"model.path: {path} is a {saved_as[0]}, not a sequence classifier, so its scores would be random. "
                "To have a language model write a verdict, give it a judge.prompt."
            )
        with torch.device("meta"):
            return AutoModelForSequenceClassification.from_config(config, trust_remote_code=model.trust_remote_code)
