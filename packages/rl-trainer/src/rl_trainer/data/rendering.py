"""Makes a run's prompts from its examples, with the agent loop that will go on from them."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Self

from rl_config import Config, ConfigError, sampler_of
from rl_trainer.data import Example, tokenize
from rl_trainer.data.prompts import Prompts
from rl_trainer.data.task import read_examples, require_model
from rl_trainer.data.vocabulary import Vocabulary
from rl_trainer.given import Given, without_objects

log = logging.getLogger(__name__)

_ANY_LENGTH = 2**31


class PromptMaker:
    """The agent loop renders each prompt, since it knows the tools. Leaving a `with` ends the loop's processes."""

    def __init__(self, vocabulary: Vocabulary, given: Given | None = None) -> None:
        from rl_rollout import load_agent

        given = given or Given()
        self.vocabulary, self.config = vocabulary, vocabulary.config
        self.agent = load_agent(
            without_objects(self.config.rollout, given),
            vocabulary.tokenizer,
            vocabulary.stop_ids,
            vocabulary.context_length,
            data=self.config.data,
            vocab_size=vocabulary.vocab_size,
            tools=given.tools,
            environment=given.environment,
            agent=given.agent,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.agent.close()

    def prompts(self, examples: Sequence[Example], split: str, key: str | None = None) -> Prompts:
        """Those that fit. Validation would flatter the model without its long rows, so only the context limits them."""
        vocabulary, key = self.vocabulary, key or f"data.{split}"
        data, context = self.config.data, vocabulary.context_length
        if split == "val":
            data = replace(data, max_prompt_tokens=context or _ANY_LENGTH)
        if (first := next((example for example in examples if example.pictures), None)) and (
            why := self._why_no_pictures()
        ):
            raise ConfigError(f"{first.origin}: this row has pictures, but {why}.")
        prompts, dropped = tokenize(
            examples,
            data,
            vocabulary.tokenizer,
            self.agent,
            key=key,
            context_length=context,
            processor=vocabulary.processor,
            vocab_size=vocabulary.vocab_size,
        )
        if dropped:
            limit = f"data.max_prompt_tokens={data.max_prompt_tokens}"
            if context and context <= data.max_prompt_tokens:
                limit = f"the model's context of {context} tokens allows"
            log.warning("%s: dropped %d of %d prompts that are longer than %s.", key, dropped, len(examples), limit)
        return prompts

    def _why_no_pictures(self) -> str | None:
        from rl_controller.models.vision import FAMILIES

        if not self.vocabulary.processor:
            return (
                f"model.path={self.config.model.path} is of none of the families that take them: {', '.join(FAMILIES)}"
            )
        if self.config.rollout.agent:
            return "rollout.agent writes its own prompts, in text alone"
        sampler = sampler_of(self.config)
        return None if sampler.capabilities.takes_media else f"rollout.backend={sampler.backend} takes only text"


def load_prompts(config: Config, split: str = "train") -> Prompts:
    """The prompts of `data.train` or `data.val` as the model will see them, without the overlong ones."""
    require_model(config)
    examples = read_examples(config, split)
    with PromptMaker(Vocabulary.load(config)) as maker:
        return maker.prompts(examples, split)
