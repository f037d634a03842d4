"""What is known of the policy before its weights load: its tokenizer, its stop ids and its context."""

from __future__ import annotations

import functools
import hashlib
import json
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from rl_config import Config, ConfigError, ModelConfig, renaming
from rl_config.storage import stored_tree
from rl_trainer.data import Example, Prompt, tokenize
from rl_trainer.planning.trained import trained_models

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from rl_controller.models import Processor
    from rl_rollout import AgentLoop

log = logging.getLogger(__name__)

_ANY_LENGTH = 2**31


@dataclass(frozen=True)
class Vocabulary:
    """Loading it is the first thing that imports torch."""

    config: Config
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
        from rl_controller.models import exact_dtype, load_info, load_tokenizer
        from rl_rollout.template import ChatTemplate

        config.model.dtype = exact_dtype(config.model)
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
    def agent(self) -> AgentLoop:
        from rl_rollout import load_agent

        rollout, data, context = self.config.rollout, self.config.data, self.context_length
        return load_agent(rollout, self.tokenizer, self.stop_ids, context, data=data, vocab_size=self.vocab_size)

    @property
    def trained_template(self) -> str | dict[str, str] | None:
        """The chat template that writes what was trained on, with no settings. None if the model's own does."""
        from rl_rollout.template import ChatTemplate

        config, rollout = self.config, self.config.rollout
        with_tools = bool(rollout.tools or rollout.environment or rollout.agent)
        # An export is handed on, so a secret among the arguments stays out of it.
        stored = stored_tree(config)["data"]["chat_template_kwargs"]
        public = {name: value for name, value in stored.items() if "${oc.env:" not in str(value)}
        data = replace(config.data, chat_template_kwargs=public)
        changed = ChatTemplate(self.tokenizer, self.stop_ids, data).standalone(with_tools)
        return changed or (self.tokenizer.chat_template if config.model.chat_template else None)

    def prompts(self, examples: Sequence[Example], split: str) -> Sequence[Prompt]:
        """Those that fit. Validation would flatter the model without its long rows, so only the context limits them."""
        key, data, context = f"data.{split}", self.config.data, self.context_length
        if split == "val":
            data = replace(data, max_prompt_tokens=context or _ANY_LENGTH)
        if (first := next((example for example in examples if example.pictures), None)) and (why := self._blindness()):
            raise ConfigError(f"{first.origin}: this row has pictures, but {why}.")
        prompts, dropped = tokenize(
            examples,
            data,
            self.tokenizer,
            self.agent,
            key=key,
            context_length=context,
            processor=self.processor,
            vocab_size=self.vocab_size,
        )
        if dropped:
            limit = f"data.max_prompt_tokens={data.max_prompt_tokens}"
            if self.context_length and self.context_length <= data.max_prompt_tokens:
                limit = f"the model's context of {self.context_length} tokens allows"
            log.warning("%s: dropped %d of %d prompts that are longer than %s.", key, dropped, len(examples), limit)
        return prompts

    def _blindness(self) -> str | None:
        from rl_controller.models.vision import FAMILIES

        if not self.processor:
            return (
                f"model.path={self.config.model.path} is of none of the families that take them: {', '.join(FAMILIES)}"
            )
        if self.config.rollout.agent:
            return "rollout.agent writes its own prompts, in text alone"
        return "rollout.backend=external takes only text" if self.config.rollout.backend == "external" else None

    def check_readers(self) -> None:
        """A critic and a teacher read the policy's token ids, which must mean the same to them, and fit."""
        for own in trained_models(self.config):
            self._check_reader(own.model, own.key)

    def _check_reader(self, model: ModelConfig, key: str) -> None:
        if model.processor != self.config.model.processor:
            raise ConfigError("critic.model.processor can't be set: the critic gets the pictures as the policy does.")
        if model.path == self.config.model.path:
            return
        with renaming(key):
            reader = Vocabulary.load(replace(self.config, model=model))
        if reader.checksum != self.checksum:
            raise ConfigError(f"{key}: {model.path} has another vocabulary than {self.config.model.path}.")
        if self.processor and self.processor.form != (reader.processor and reader.processor.form):
            raise ConfigError(
                f"{key}: {model.path} doesn't take pictures in the form that {self.config.model.path} does."
            )
        longest = self.config.data.max_prompt_tokens + self.config.rollout.max_new_tokens
        if (reader.context_length or longest) < min(longest, self.context_length or longest):
            raise ConfigError(
                f"{key}: {model.path} reads at most {reader.context_length} tokens, but "
                f"data.max_prompt_tokens and rollout.max_new_tokens add up to {longest}."
            )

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
