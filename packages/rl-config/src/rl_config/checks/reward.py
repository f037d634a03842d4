"""Rules for reward models, judges and services."""

import re

from rl_config.checks.sandbox import check_sandbox
from rl_config.errors import ConfigError
from rl_config.sections.reward import JudgeConfig, RewardConfig, RewardServiceConfig
from rl_config.support.endpoints import check_endpoint

# Only a name in braces is filled in, so JSON needs no escaping. `{{name}}` stands for the text `{name}`.
_NAME = r"[^\W\d]\w*(?:[ -]\w+)*"
PLACEHOLDER = re.compile(rf"\{{(?:(?P<escaped>\{{{_NAME}\}})|(?P<name>{_NAME}))\}}")


def placeholders(judge: JudgeConfig) -> set[str]:
    return {match["name"] for match in PLACEHOLDER.finditer(judge.prompt or "") if match["name"]}


def check_reward(config: RewardConfig) -> None:
    for index, model in enumerate(config.models):
        _check_judge(model.judge, key := f"reward.models.{index}")
        if model.judge.prompt and model.label is not None:
            raise ConfigError(f"{key}.label is for a classifier, and this model is a judge.")
        if not model.judge.prompt and "max_sequences" in model.options:
            raise ConfigError(f"{key}.options.max_sequences is for a judge. A classifier is batched by tokens.")
    for index, service in enumerate(config.services):
        _check_service(service, f"reward.services.{index}")
    check_sandbox(config.sandbox, "reward.sandbox")


def _check_judge(judge: JudgeConfig, key: str) -> None:
    if not judge.prompt:
        if changed := [name for name, value in vars(judge).items() if value != getattr(JudgeConfig(), name)]:
            raise ConfigError(f"{key}.judge.{changed[-1]} is set, but {key}.judge.prompt is empty.")
        return
    if placeholders(judge).isdisjoint(["completion", "reply"]):
        raise ConfigError(
            f"{key}.judge.prompt lacks {{completion}} or {{reply}}, so the judge wouldn't see what it judges."
        )
    try:
        re.compile(judge.pattern or "")
    except re.error as error:
        raise ConfigError(f"{key}.judge.pattern={judge.pattern!r} is no regular expression: {error}.") from None
    if len({word.casefold() for word in judge.scores if word.strip()}) < len(judge.scores):
        raise ConfigError(f"{key}.judge.scores needs words that aren't empty, and that differ in more than case.")


def _check_service(service: RewardServiceConfig, key: str) -> None:
    _check_judge(service.judge, key)
    if service.model and not service.judge.prompt:
        raise ConfigError(f"{key}.model is for a judge, and {key}.judge.prompt is empty.")
    check_endpoint(service.url, service.api_key_env, key)
