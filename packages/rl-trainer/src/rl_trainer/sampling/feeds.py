"""Where a step's batch comes from: the sampler, the saved batches of another run, or rows that hold responses."""

import contextlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from rl_config import Config, is_offline
from rl_controller import Batch
from rl_reward import RewardLoop
from rl_trainer.data import Example
from rl_trainer.data.order import Cursor
from rl_trainer.data.pools import pools_of
from rl_trainer.data.rendering import PromptMaker
from rl_trainer.data.task import examples_of
from rl_trainer.data.vocabulary import Vocabulary
from rl_trainer.data.written import tokenize_written, written_batch
from rl_trainer.errors import LoopError
from rl_trainer.given import Given
from rl_trainer.run.replay import replay_files
from rl_trainer.runtime.roles import Roles
from rl_trainer.sampling.episodes import Episode
from rl_trainer.sampling.experience import Experience, check_file, without_routes
from rl_trainer.sampling.rewards import check_examples, collecting, has_rewards
from rl_trainer.sampling.validation import warn_of_groups, with_room_for

log = logging.getLogger(__name__)

_NO_ROWS = "session.rows reads responses from the data, which needs algorithm.name=sft or dpo. Use session.sample."


class Feed:
    """The base of the feeds, which refuses what a kind of run doesn't have.

    Attributes:
        sizes: The number of rows for training, and for validation.
        pools: The parts of the training rows that have a share each.
    """

    def __init__(self, config: Config, train: Sequence[Example], val_size: int, no_sampler: str = "") -> None:
        """`train` are the examples that weren't dropped."""
        self._config, self.sizes, self._no_sampler = config, (len(train), val_size), no_sampler
        self.pools = pools_of(config, train)
        # A curriculum that can't be made is refused before a model loads.
        self.cursor = Cursor(config, self.pools, {})

    @property
    def has_validation(self) -> bool:
        return bool(self.sizes[1])

    def with_room(self, config: Config) -> Config:
        """The config to plan with."""
        return config

    @contextlib.contextmanager
    def opened(self, roles: Roles, cursor: Mapping[str, Any]) -> Iterator[None]:
        """Inside, it gives batches from these workers, beginning at this place in the data."""
        self._roles, self.cursor = roles, Cursor(self._config, self.pools, cursor)
        yield

    def sample(self, step: int) -> Experience:
        raise LoopError(self._no_sampler)

    def sample_given(self, step: int, name: str, prompts: list[Any], samples: int | None, score: bool) -> Experience:
        """`name` is another for each call, and decides its random draws."""
        raise LoopError(self._no_sampler)

    def rows(self, step: int) -> Batch:
        raise LoopError(_NO_ROWS)

    def validation_rows(self) -> Iterator[Batch]:
        raise LoopError(_NO_ROWS)

    def _require_data(self) -> None:
        if not self.sizes[0]:
            raise LoopError("There is no data to train on. Set data.train, or give `train` its `train_rows`.")


class SampledFeed(Feed):
    def __init__(
        self, maker: PromptMaker, given: Given, train: Sequence[Example], val: Sequence[Example], scorer: RewardLoop
    ) -> None:
        self._maker, self._scorer, self._given = maker, scorer, given
        self._train, self._val = self._maker.prompts(train, "train"), self._maker.prompts(val, "val")
        self._has_rewards = has_rewards(maker.config, given)
        self.dropped_from_validation = len(val) - len(self._val)
        super().__init__(maker.config, self._train.examples, len(self._val))
        if self._val:
            warn_of_groups(scorer, 1)

    def with_room(self, config: Config) -> Config:
        return with_room_for(config, self._val)

    @contextlib.contextmanager
    def opened(self, roles: Roles, cursor: Mapping[str, Any]) -> Iterator[None]:
        with super().opened(roles, cursor), collecting(self._maker, roles, self._scorer) as self._collector:
            self._sampled_step = 0
            yield

    def sample(self, step: int) -> Experience:
        self._require_data()
        self._require_rewards()
        if step == self._sampled_step:
            raise LoopError(
                f"The prompts of step {step} are sampled already. For more samples of them, give the rows: "
                'session.sample(step, [batch["row"][group[0]] for group in batch.groups()]).'
            )
        self._sampled_step = step
        return Experience.of(self._roles.wait(self._collector.for_training(self._train, self.cursor, step)))

    def sample_given(self, step: int, name: str, prompts: list[Any], samples: int | None, score: bool) -> Experience:
        if not prompts:
            raise LoopError("session.sample was given no prompts.")
        key = f"The prompts of {name}"
        examples = examples_of(self._config, prompts, key)
        if score:
            self._require_rewards()
            check_examples(self._config, self._given, self._scorer, examples)
        made, count = self._maker.prompts(examples, "train", key), samples or self._config.rollout.samples_per_prompt
        episodes = self._roles.wait(self._collector.for_prompts(made, count, step, name, score))
        return Experience.of(episodes) if score else Experience.unscored(episodes)

    def validation_episodes(self, step: int) -> list[Episode]:
        return self._roles.wait(self._collector.for_validation(self._val, step, self.cursor.epoch(step + 1)))

    def _require_rewards(self) -> None:
        if not self._has_rewards:
            raise LoopError(
                "There is no reward. Set reward.functions, give `train` its `rewards`, or sample prompts of your own "
                "with score=False."
            )


class ReplayFeed(Feed):
    def __init__(self, vocabulary: Vocabulary, start: int) -> None:
        super().__init__(vocabulary.config, [], 0, "trainer.mode=train_only has no sampler for prompts of your own.")
        self._files, self._vocabulary = replay_files(vocabulary.config), vocabulary.checksum
        for file in self._files[start:]:
            check_file(file, vocabulary.checksum)

    def sample(self, step: int) -> Experience:
        # After a damaged checkpoint, the run starts with files that weren't checked.
        check_file(self._files[step - 1], self._vocabulary)
        experience = Experience.load(self._files[step - 1])
        if self._config.algorithm.routing_replay == "sampler":
            return experience
        return replace(experience, batch=without_routes(experience.batch))


class WrittenFeed(Feed):
    def __init__(self, vocabulary: Vocabulary, train: Sequence[Any], val: Sequence[Any]) -> None:
        """`train` and `val` are what `read_written` gave."""
        self._train = tokenize_written(vocabulary, train, "train")
        self._val = tokenize_written(vocabulary, val, "val") if val else []
        no_sampler = (
            f"algorithm.name={vocabulary.config.algorithm.name} starts no sampler. Train on session.rows(step), or "
            "leave algorithm.name out to sample."
        )
        super().__init__(vocabulary.config, self._train.examples, len(self._val), no_sampler)

    def rows(self, step: int) -> Batch:
        self._require_data()
        return written_batch([self._train[index] for index in self.cursor.take(step)])

    def validation_rows(self) -> Iterator[Batch]:
        size = self._config.trainer.prompts_per_step
        for first in range(0, len(self._val), size):
            self._roles.check_signals()
            yield written_batch(self._val[first : first + size])


def make_feed(
    vocabulary: Vocabulary,
    given: Given,
    train: Sequence[Example],
    val: Sequence[Example],
    scorer: RewardLoop | None,
    start: int,
    stack: contextlib.ExitStack,
) -> Feed:
    """Tokenizes the data, or checks the saved batches after step `start`. `stack` ends what it starts."""
    if scorer:
        return SampledFeed(stack.enter_context(PromptMaker(vocabulary, given)), given, train, val, scorer)
    if is_offline(vocabulary.config):
        return WrittenFeed(vocabulary, train, val)
    return ReplayFeed(vocabulary, start)
