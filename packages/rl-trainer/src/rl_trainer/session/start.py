"""Starts a run. What is cheap to check is checked before torch is imported, and all of it before a model loads."""

import contextlib
from pathlib import Path
from typing import Any

from rl_config import Config, ConfigError, has_sampler, is_offline, source_weights, with_values
from rl_config.checks import check_reward_sources
from rl_trainer.data import Example
from rl_trainer.data.curriculum import curriculum_class
from rl_trainer.data.task import read_examples
from rl_trainer.data.vocabulary import Vocabulary
from rl_trainer.data.written import read_written
from rl_trainer.given import Given
from rl_trainer.run import identity, origin
from rl_trainer.run.code import code_pieces
from rl_trainer.run.folder import open_run
from rl_trainer.run.loggers import check_loggers
from rl_trainer.run.logs import Warnings, redacted_logs
from rl_trainer.run.replay import replay_files
from rl_trainer.runtime.checks import check_readers, runnable
from rl_trainer.sampling.rewards import reward_loop, with_default_rewards


def run_training(config: Config, given: Given) -> list[dict[str, Any]]:
    """Returns the lines of `metrics.jsonl`."""
    config = runnable(config)
    check_loggers(config)
    _check_given(config, given)
    warnings = Warnings(Path(str(config.trainer.output_dir)))
    with redacted_logs(warnings.add), contextlib.ExitStack() as stack:
        train, val = _read_data(config, given)
        if config.trainer.mode == "train_only":
            contents = identity.replay_contents(replay_files(config)[0])
        else:
            contents = identity.contents(train, val, given, config.model.chat_template)
            contents |= identity.source_contents(config, train, val)
        if train:
            check_reward_sources(config, {example.source for example in train + val if example.source})
        scorer = None
        if has_sampler(config):
            config = with_default_rewards(config, given, train + val)
            scorer = stack.enter_context(reward_loop(config, given, train + val))
        folder = stack.enter_context(open_run(config, contents, code_pieces(config, given), warnings))

        vocabulary = Vocabulary.load(folder.config)
        from rl_trainer.algorithms.parts import check_parts
        from rl_trainer.planning.plan import Plan
        from rl_trainer.sampling.feeds import make_feed
        from rl_trainer.session.driver import drive

        feed = make_feed(vocabulary, given, train, val, scorer, folder.start.step, stack)
        check_parts(config.algorithm)
        # All workers are to load the same commit of a hub model.
        config = with_values(vocabulary.config, {"model.revision": origin.commit_of(vocabulary.config)})
        plan = Plan.of(feed.with_room(config))
        if plan.engines:
            check_readers(vocabulary)
        folder.check_models(config)
        drive(config, plan, vocabulary, folder, feed, given)
        return folder.history()


def _check_given(config: Config, given: Given) -> None:
    """Refuses what the run would ignore."""
    if config.trainer.mode == "train_only":
        if given.train_rows is not None or given.val_rows is not None or given.rewards:
            raise ConfigError("trainer.mode=train_only trains on trainer.replay, so it takes no rows or rewards.")
    elif is_offline(config) and given.rewards:
        raise ConfigError(f"algorithm.name={config.algorithm.name} samples nothing, so it takes no rewards.")
    elif config.data.curriculum:
        curriculum_class(config)
    if given.train_rows is not None and source_weights(config):
        raise ConfigError("train_rows take the place of data.train, so its weights would be ignored. Remove them.")
    if config.algorithm.reference and not given.loop:
        raise ConfigError("algorithm.reference is for a loop of your own. For a KL term, set algorithm.kl_coef.")


def _read_data(config: Config, given: Given) -> tuple[list[Example], list[Example]]:
    """The examples for training and for validation. A loop of the user's may make all its prompts itself."""
    if config.trainer.mode == "train_only":
        return [], []
    read = read_written if is_offline(config) else read_examples
    train: list[Example] = []
    val: list[Example] = []
    if config.data.train or given.train_rows is not None or not given.loop:
        train += read(config, "train", given.train_rows)
    if config.data.val or given.val_rows is not None:
        val += read(config, "val", given.val_rows)
    if config.data.curriculum and not train:
        raise ConfigError("data.curriculum chooses among the rows of data.train, and there are none.")
    if config.trainer.keep_best and not val and not given.loop:
        raise ConfigError(f"trainer.keep_best={config.trainer.keep_best} needs data.val.")
    return train, val
