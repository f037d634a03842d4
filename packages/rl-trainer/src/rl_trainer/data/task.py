"""The user's data and rewards, read and checked in order of cost: files, then rewards, then the tokenizer."""

from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rl_config import Config, ConfigError, DataConfig, require
from rl_reward import RewardLoop, Sample
from rl_trainer.data import Example, Prompt, Row, read_rows, to_examples
from rl_trainer.data.rows import read_split, with_source_names
from rl_trainer.data.sources import per_source
from rl_trainer.given import Rows

if TYPE_CHECKING:
    from rl_controller import Trajectory
    from rl_rollout import Rollout


def require_model(config: Config) -> None:
    require(config, "model.path")
    path = Path(str(config.model.path))
    if path.is_absolute() and not any((path / name).is_file() for name in ("config.json", "adapter_config.json")):
        problem = "has no config.json, so it is no Hugging Face model" if path.is_dir() else "is not a folder"
        if (path / "run.json").is_file():
            problem = f"is a run folder. Its trained model is {path / 'model'}"
        raise ConfigError(f"model.path: {path} {problem}.")


def read_examples(config: Config, split: str, rows: Rows | None = None) -> list[Example]:
    """The examples of `data.train` or `data.val`, or those of `rows` in their place."""
    return per_source(config, read_split(config, split, rows), _examples)


def examples_of(config: Config, prompts: Sequence[Any], key: str) -> list[Example]:
    """The examples of texts, lists of messages and rows that a loop has made. `key` names them in messages."""
    rows = [prompt if isinstance(prompt, Mapping) else {"prompt": prompt} for prompt in prompts]
    return per_source(config, with_source_names(read_rows(rows, key), config), _made_examples)


def _examples(config: Config, rows: list[Row]) -> list[Example]:
    return to_examples(rows, config.data, prompt_required=_needs_prompts(config))


def _made_examples(config: Config, rows: list[Row]) -> list[Example]:
    data = config.data
    # The keys that name the data's columns hold for rows that have those columns.
    for name in ("prompt_key", "answer_key", "image_key", "video_key"):
        column = getattr(data, name)
        if column and not any(column in row.values or column.partition(".")[0] in row.values for row in rows):
            data = replace(data, **{name: getattr(DataConfig(), name)})
    return to_examples(rows, data, prompt_required=_needs_prompts(config))


def _needs_prompts(config: Config) -> bool:
    return bool(config.data.prompt_key) or not (config.rollout.environment or config.rollout.agent)


def as_sample(
    example: Example, completion: str = "", ids: Sequence[int] = (), group: int | None = None, **more: Any
) -> Sample:
    return Sample(
        prompt=example.prompt,
        completion=completion,
        answer=example.answer,
        row=example.columns,
        source=example.source,
        completion_ids=ids,
        group=group,
        **more,
    )


def episode_sample(prompt: Prompt, rollout: "Rollout", group: int, tokenizer: Any, stops: Sequence[str] = ()) -> Sample:
    """An episode as the rewards see it."""
    trajectories = rollout.trajectories
    transcript = None
    if len(rollout.messages) > 1 or any(message.get("tool_calls") for message in rollout.messages):
        texts = (tokenizer.decode(each.id_array, skip_special_tokens=True) for each in trajectories)
        transcript = "\n".join(texts)
    example = prompt.example
    return Sample(
        prompt=example.prompt,
        completion=rollout.completion,
        answer=example.answer,
        row=example.columns,
        source=example.source,
        completion_ids=_own_ids(trajectories),
        group=group,
        messages=rollout.messages,
        text=prompt.text,
        truncated=any(trajectory.truncated for trajectory in trajectories),
        stops=stops,
        reward=rollout.reward,
        metrics=rollout.metrics,
        error=rollout.error,
        outage=rollout.outage,
        thinking=rollout.thinking,
        reply=rollout.reply,
        opening=prompt.prompt if rollout.opening is None else rollout.opening,
        transcript=transcript,
        environment=rollout.environment,
        tool_results=rollout.tool_results,
        tool_rewards=rollout.tool_rewards,
    )


def _own_ids(trajectories: Sequence["Trajectory"]) -> Sequence[int]:
    """The ids that the policy wrote. As lists, they would take more memory than all else of a step."""
    if len(trajectories) == 1 and trajectories[0].mask_array.all():
        return trajectories[0].id_array.data
    return array("q", b"".join(each.id_array[each.mask_array].tobytes() for each in trajectories))


def check_rewards(rewards: RewardLoop, examples: Iterable[Example]) -> None:
    rewards.check((example.origin, as_sample(example)) for example in examples)
