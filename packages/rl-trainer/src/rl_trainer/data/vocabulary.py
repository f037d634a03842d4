"""What is known of the policy before its weights load: its tokenizer, its stop ids and its context."""

from __future__ import annotations

import functools
import hashlib
import json
import logging
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from rl_config import Config, ConfigError, ModelConfig, with_values
from rl_config.support.imports import quick_imports

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from rl_controller.models import Processor

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Vocabulary:
    """Loading it is the first thing that imports torch."""

    config: Config
    """With the `model.dtype` that the model's files call for."""
    tokenizer: PreTrainedTokenizerBase
    stop_ids: frozenset[int]
    """Those that the model declares, and the token with which its template ends a turn."""
    context_length: int | None
    processor: Processor | None = None
    """That of a vision-language model."""
    vocab_size: int | None = None
    """The rows of the embedding."""

    @classmethod
    def load(cls, config: Config) -> Vocabulary:
        with quick_imports():
            from rl_controller.models import exact_dtype, load_info, load_tokenizer
            from rl_rollout import ChatTemplate

        config = with_values(config, {"model.dtype": exact_dtype(config.model)})
        processor, own_template = None, _read_template(config.model)
        if (info := load_info(config.model)).sees:
            from rl_controller.models import Processor

            processor = Processor(config.model, own_template)
        elif config.model.processor:
            raise ConfigError(f"model.processor is for vision-language models, and {config.model.path} is none.")
        tokenizer = processor.tokenizer if processor else load_tokenizer(config.model)
        if own_template and not processor:
            tokenizer.chat_template = own_template
        template = ChatTemplate(tokenizer, info.stop_ids, config.data)
        for name in sorted(template.defaults):
            if template.source and name not in template.source:
                log.warning("data.chat_template_kwargs.%s has no effect: the chat template never reads it.", name)
        return cls(config, tokenizer, template.stop_ids, info.context_length, processor, info.vocab_size)

    @functools.cached_property
    def checksum(self) -> str:
        """Equal for two tokenizers in which each id means the same."""
        return hashlib.sha256(json.dumps(self.tokenizer.get_vocab(), sort_keys=True).encode()).hexdigest()[:16]


def _read_template(model: ModelConfig) -> str | None:
    """The text of `model.chat_template`. A JSON file that holds one would be shown to the model as it is."""
    if not model.chat_template:
        return None
    try:
        text = Path(model.chat_template).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"model.chat_template must be a file with a Jinja template in UTF-8. {error}") from None
    if re.match(r'\s*\{\s*"', text) or "messages" not in text:
        raise ConfigError(f"model.chat_template: {model.chat_template} is no Jinja template that reads `messages`.")
    return text
