"""`evaluate`, the Python side of `rl eval`."""

import contextlib
import copy
import itertools
import logging
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rl_config import Config, ConfigError, load_config, renaming
from rl_config.checks import check_reward_sources
from rl_reward import RewardLoop
from rl_trainer.data import Prompt
from rl_trainer.data.rendering import PromptMaker
from rl_trainer.data.task import read_examples
from rl_trainer.data.vocabulary import Vocabulary
from rl_trainer.errors import TrainingError
from rl_trainer.export import loadable
from rl_trainer.given import Agent, Environment, Given, Reward, Rows, Settings, Tool, listed, with_objects
from rl_trainer.run import display
from rl_trainer.run.files import write_records
from rl_trainer.run.logs import redacted_logs
from rl_trainer.runtime.checks import refuse_offline, runnable
from rl_trainer.sampling.episodes import Episode
from rl_trainer.sampling.estimates import Scoring
from rl_trainer.sampling.failures import FirstErrors, settle, stop_cause
from rl_trainer.sampling.rewards import collecting, reward_loop
from rl_trainer.sampling.validation import warn_of_groups, with_room_for

log = logging.getLogger(__name__)


@dataclass
class _Model:
    """A model that is scored."""

    config: Config
    given_path: str | None
    key: str
    """The setting or flag that names it."""
    prefix: str
    """That of its metrics."""
    file_name: str
    episodes: list[Episode] = field(default_factory=list)


@redacted_logs()
def evaluate(
    config: Settings,
    *,
    val_rows: Rows | None = None,
    rewards: Reward | Sequence[Reward] = (),
    tools: Sequence[Tool] = (),
    environment: Environment | None = None,
    agent: Agent | None = None,
    samples: int = 1,
    pass_reward: float | None = None,
    against: str | os.PathLike[str] | None = None,
    output: str | os.PathLike[str] | None = None,
) -> dict[str, float]:
    """Does what `rl eval` does: scores `model.path` on the validation data, and returns the metrics.

    Args:
        config: A YAML file, a mapping of the same shape, or a `Config`.
        val_rows: Mappings that take the place of `data.val`.
        rewards: Functions, each alone or as `(function, weight)`, that are added to `reward.functions`.
        tools: Functions that the model may call, after those of `rollout.tools`.
        environment: A class, a factory or a mapping of those, in place of `rollout.environment`.
        agent: A function of `(row, url)`, in place of `rollout.agent`.
        samples: How many to draw for each prompt.
        pass_reward: A sample passes if its reward is at least this. None: if its answer gets full marks.
        against: A second model. It adds the `against/...` metrics, and the paired `difference/...`.
        output: The folder for the samples and metrics. None: a new one in `eval/` of `trainer.output_dir`.
    """
    given = Given(rewards=listed(rewards), tools=tools, environment=environment, agent=agent)
    config, scoring = with_objects(load_config(config), given), Scoring(samples, pass_reward)
    refuse_offline(config, "rl eval")
    _check_arguments(config, scoring, output)
    models = [_Model(config, config.model.path, "model.path", "val", "samples.jsonl")]
    if against is not None:
        other = _with_model(config, against)
        models.append(_Model(other, other.model.path, "--against", "against", "against.jsonl"))
    with contextlib.ExitStack() as stack:
        for model in models:
            model.config.trainer.mode, model.config.algorithm.teacher = "rollout_only", None
            with renaming(model.key):
                stack.enter_context(loadable(model.config))
                model.config = runnable(model.config)
        examples = read_examples(config, "val", val_rows)
        if not examples:
            raise ConfigError("val_rows is empty, so there is nothing to score.")
        if not config.data.train:
            check_reward_sources(config, {example.source for example in examples if example.source})
        scorer = stack.enter_context(reward_loop(config, given, examples))
        warn_of_groups(scorer, samples)
        prepared = []
        for model in models:
            with renaming(model.key):
                maker = stack.enter_context(PromptMaker(Vocabulary.load(model.config), given))
                prepared.append((model, maker, maker.prompts(examples, "val")))
        for model, maker, prompts in prepared:
            with renaming(model.key):
                model.episodes = _sample(maker, prompts, scorer, samples)
            if not any(episode.scored for episode in model.episodes):
                break
    return _results(models, scoring, len(examples), output)


def _check_arguments(config: Config, scoring: Scoring, output: str | os.PathLike[str] | None) -> None:
    if scoring.samples < 1 or not math.isfinite(scoring.pass_reward or 0):
        raise ConfigError(
            f"--samples must be at least 1 and --pass-reward finite, not {scoring.samples} and {scoring.pass_reward}."
        )
    if scoring.samples > 1 and not config.trainer.eval_temperature:
        raise ConfigError(
            f"{scoring.samples} greedy samples would all be the same. Add trainer.eval_temperature=1, say."
        )
    if output is not None and (folder := Path(output)).exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ConfigError(f"--output: {folder} exists and is not an empty folder.")


def _with_model(config: Config, path: str | os.PathLike[str]) -> Config:
    """The same settings for another model. `model.revision` belongs to `model.path`, unless that is a folder."""
    other = copy.deepcopy(config)
    other.model.path = os.fspath(path)
    if not Path(str(config.model.path)).is_absolute():
        other.model.revision = None
    with renaming("--against"):
        return load_config(other)


def _sample(maker: PromptMaker, prompts: Sequence[Prompt], scorer: RewardLoop, samples: int) -> list[Episode]:
    from rl_trainer.planning.plan import Plan
    from rl_trainer.runtime.launch import start_roles

    plan = Plan.of(with_room_for(maker.config, prompts))
    with start_roles(plan) as roles, collecting(maker, roles, scorer) as collector:
        return roles.wait(collector.for_evaluation(prompts, samples))


def _results(
    models: list[_Model], scoring: Scoring, rows: int, output: str | os.PathLike[str] | None
) -> dict[str, float]:
    """Writes the samples and the metrics, and returns the metrics. It raises if a model's samples are unusable."""
    # A failure earns the same in both models, or it could pay in their difference.
    episodes = settle([episode for model in models for episode in model.episodes], by_group=False)
    settled, scoring = iter(episodes), scoring.fitted_to(episodes)
    if not scoring.has_passes:
        log.warning("The answers were rated above 1, so there is no pass@k. Say what passes with --pass-reward.")
    for model in models:
        model.episodes = list(itertools.islice(settled, len(model.episodes)))

    files: dict[str, list[dict[str, Any]]] = {}
    for model in models:
        files[model.file_name] = [
            episode.record()
            | {"passed": scoring.passes(episode) if scoring.has_passes else None, "row": episode.prompt.example.origin}
            for episode in model.episodes
        ]
    files["models.json"] = [{model.prefix: model.given_path for model in models}]
    metrics: dict[str, float] = {}
    try:
        for model in models:
            occasion = "validation" if len(models) == 1 else str(model.given_path)
            if cause := stop_cause(model.episodes, occasion):
                raise TrainingError(cause)
            FirstErrors().show(model.episodes, occasion)
            metrics |= scoring.metrics(model.episodes, rows - len(model.episodes) // scoring.samples, model.prefix)
        if len(models) == 2:
            metrics |= scoring.differences(models[0].episodes, models[1].episodes)
        files["metrics.json"] = [metrics]
    finally:
        _write(files, models[0].config, output)
    return metrics


def _write(files: dict[str, list[dict[str, Any]]], config: Config, output: str | os.PathLike[str] | None) -> None:
    """A folder that can't be written to must not cost the scores."""
    try:
        folder = _new_folder(Path(str(config.trainer.output_dir), "eval")) if output is None else Path(output)
        for name, records in files.items():
            write_records(folder / name, records)
    except OSError as error:
        log.warning("The samples were not written, so choose another --output. %s", error)
    else:
        display.say(f"The samples are in {folder}")


def _new_folder(parent: Path) -> Path:
    """`001`, `002` and so on. Two evaluations at once get different ones."""
    parent.mkdir(parents=True, exist_ok=True)
    number = max((int(entry.name) for entry in parent.iterdir() if entry.name.isdecimal()), default=0)
    while True:
        number += 1
        with contextlib.suppress(FileExistsError):
            (folder := parent / f"{number:03d}").mkdir()
            return folder
