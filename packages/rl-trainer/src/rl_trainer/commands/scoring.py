"""Runs the rewards on completions that are already written."""

import asyncio
import logging
import reprlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rl_config import Config, ConfigError, ModelConfig, source_configs, with_values
from rl_reward import Sample, Score, asked, text_of
from rl_trainer.data import Example, read_rows, to_examples
from rl_trainer.data.rows import with_source_names
from rl_trainer.data.sources import per_source
from rl_trainer.data.task import as_sample
from rl_trainer.given import Given
from rl_trainer.planning.requirements import check_requirements
from rl_trainer.planning.wanted import REWARDS_ONLY
from rl_trainer.sampling.rewards import reward_loop

log = logging.getLogger(__name__)


def score_file(config: Config, file: Path) -> list[Score]:
    """A score for each row of a data file that has a `completion` column."""
    rows = with_source_names(read_rows([file.absolute()], "FILE", config.data), config)
    examples = per_source(config, rows, lambda source, part: to_examples(part, source.data, prompt_required=False))
    samples = _samples(config, examples)
    config = _rewards_only(config)
    with reward_loop(config, Given(), examples) as rewards:
        samples = _with_ids(samples, config.model, rewards.id_readers)
        if not config.reward.models:
            return asyncio.run(rewards.score(samples))
        check_requirements(config, REWARDS_ONLY)

        from rl_trainer.planning.plan import Plan
        from rl_trainer.runtime.launch import start_roles

        with start_roles(Plan.of(config, REWARDS_ONLY)) as roles:
            return roles.wait(rewards.score(samples, replicas=roles.reward_model))


def _rewards_only(config: Config) -> Config:
    """The config without its teacher, agents and environments. None runs here, so none can stand in for a reward."""
    keys = ["algorithm.teacher", "rollout.agent", "rollout.environment"]
    for split in ("train", "val"):
        for index, entry in enumerate(getattr(config.data, split)):
            if not isinstance(entry, str):
                keys += [f"data.{split}.{index}.agent", f"data.{split}.{index}.environment"]
    return with_values(config, dict.fromkeys(keys))


def _samples(config: Config, examples: Sequence[Example]) -> list[Sample]:
    """Rows with the same prompt are a group, unless a column says which they are in."""
    groups: dict[str, int] = {}
    samples, configs = [], source_configs(config)
    for example in examples:
        row, system = example.row, configs.get(example.source_name or "", config).data.system_prompt
        completion, messages = _completion(example)
        sample = as_sample(
            example,
            completion,
            row["completion_ids"] if isinstance(row.get("completion_ids"), list) else (),
            groups.setdefault(repr((row.get("group"), example.prompt)), len(groups)) if example.prompt else None,
            messages=messages,
            stops=config.rollout.stop,
            truncated=str(row.get("truncated")).lower() in ("true", "1") or row.get("finish_reason") == "length",
        )
        if system and not any(message["role"] == "system" for message in asked(sample)):
            sample = replace(sample, opening=[{"role": "system", "content": system}, *asked(sample)])
        samples.append(sample)
    return samples


def _with_ids(samples: list[Sample], model: ModelConfig, readers: Sequence[str]) -> list[Sample]:
    """With ids from the model's tokenizer, if a function reads them and the file has none."""
    if not readers or all(sample.completion_ids or not sample.completion for sample in samples):
        return samples
    if not model.path:
        log.warning(
            "Reward `%s` takes `completion_ids`, but rl score has no token ids and gives it empty lists. Set "
            "model.path, whose tokenizer then makes them, or give the rows a `completion_ids` column.",
            readers[0],
        )
        return samples
    from rl_controller.models import load_tokenizer

    tokenizer = load_tokenizer(model)
    return [
        replace(s, completion_ids=s.completion_ids or tokenizer.encode(s.completion, add_special_tokens=False))
        for s in samples
    ]


def _completion(example: Example) -> tuple[str, list[dict[str, Any]]]:
    """The policy's own text, and its turns if the row has them."""
    match example.row.get("completion"):
        case str(text):
            return text, []
        case [*turns] if turns and all(isinstance(turn, dict) and "content" in turn for turn in turns):
            turns = [{"role": "assistant"} | turn for turn in turns]
            return "\n".join(filter(None, (text_of(turn) for turn in turns if turn["role"] == "assistant"))), turns
        case None:
            columns = ", ".join(map(str, example.row))
            raise ConfigError(f"{example.origin}: this row has no `completion`. Its columns are: {columns}.")
        case other:
            raise ConfigError(f"{example.origin}: `completion` must be text or messages, not {reprlib.repr(other)}.")
