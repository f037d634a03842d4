"""Makes a run's prompts from its examples, with the agent loop that will go on from them."""

import contextlib
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Self

from rl_config import Config, ConfigError, sampler_of
from rl_trainer.data import Example, tokenize
from rl_trainer.data.prompts import Prompts, joined
from rl_trainer.data.sources import by_settings, configs_by_source
from rl_trainer.data.task import read_examples, require_model
from rl_trainer.data.vocabulary import Vocabulary
from rl_trainer.given import Given, without_objects

if TYPE_CHECKING:
    from rl_rollout import AgentLoop

log = logging.getLogger(__name__)

_ANY_LENGTH = 2**31


class PromptMaker:
    """The agent loop renders each prompt, since it knows the tools. Leaving a `with` ends the loops' processes.

    Attributes:
        agents: The loop of each source that has settings of its own, and under None that of all other rows.
    """

    def __init__(self, vocabulary: Vocabulary, given: Given | None = None) -> None:
        given = given or Given()
        self.vocabulary, self.config = vocabulary, vocabulary.config
        self._configs = configs_by_source(self.config)
        self.agents: dict[str | None, AgentLoop] = {}
        with contextlib.ExitStack() as stack:
            for name, config in self._configs.items():
                # A source's own tools, environment or agent take the place of the given objects too.
                objects = given if config.rollout is self.config.rollout else Given()
                with _naming(name):
                    self.agents[name] = _load_agent(vocabulary, config, objects)
                stack.callback(self.agents[name].close)
            self._closing = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._closing.close()

    def prompts(self, examples: Sequence[Example], split: str, key: str | None = None) -> Prompts:
        """Those that fit. Validation would flatter the model without its long rows, so only the context limits them."""
        key = key or f"data.{split}"
        parts = by_settings(examples, self.agents)
        return joined(examples, [self._prompts(name, part, split, key) for name, part in parts.items()])

    def _prompts(self, source: str | None, examples: Sequence[Example], split: str, key: str) -> Prompts:
        vocabulary, config = self.vocabulary, self._configs[source]
        key = f"{key}, source `{source}`" if source else key
        data, context = config.data, vocabulary.context_length
        if split == "val":
            data = replace(data, max_prompt_tokens=context or _ANY_LENGTH)
        if (first := next((example for example in examples if example.pictures), None)) and (
            why := self._why_no_pictures(config)
        ):
            raise ConfigError(f"{first.origin}: this row has pictures, but {why}.")
        prompts, dropped = tokenize(
            examples,
            data,
            vocabulary.tokenizer,
            self.agents[source],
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

    def _why_no_pictures(self, config: Config) -> str | None:
        from rl_controller.models.vision import FAMILIES

        if not self.vocabulary.processor:
            return (
                f"model.path={self.config.model.path} is of none of the families that take them: {', '.join(FAMILIES)}"
            )
        if config.rollout.agent:
            return "rollout.agent writes its own prompts, in text alone"
        sampler = sampler_of(self.config)
        return None if sampler.capabilities.takes_media else f"rollout.backend={sampler.backend} takes only text"


def _load_agent(vocabulary: Vocabulary, config: Config, given: Given) -> "AgentLoop":
    from rl_rollout import load_agent

    return load_agent(
        without_objects(config.rollout, given),
        vocabulary.tokenizer,
        vocabulary.stop_ids,
        vocabulary.context_length,
        data=config.data,
        vocab_size=vocabulary.vocab_size,
        tools=given.tools,
        environment=given.environment,
        agent=given.agent,
    )


@contextlib.contextmanager
def _naming(source: str | None) -> Iterator[None]:
    """The messages of an agent loop speak of `rollout`, also where its settings are a source's."""
    try:
        yield
    except ConfigError as error:
        if source is None:
            raise
        message = re.sub(r"\brollout\.(?=(tools|environment|agent)\b)", "", str(error))
        raise ConfigError(f"The source `{source}`: {message}") from None


def load_prompts(config: Config, split: str = "train") -> Prompts:
    """The prompts of `data.train` or `data.val` as the model will see them, without the overlong ones."""
    require_model(config)
    examples = read_examples(config, split)
    with PromptMaker(Vocabulary.load(config)) as maker:
        return maker.prompts(examples, split)
