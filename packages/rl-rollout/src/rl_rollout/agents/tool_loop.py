"""Episodes in which we run the tools and the environment."""

import logging
from collections.abc import Mapping
from typing import Any

from rl_config import ConfigError, RolloutConfig
from rl_config.support.redaction import redacted
from rl_config.support.terminal import printable
from rl_rollout.agent import Rollout, Task, digest
from rl_rollout.agents.hosted import Attempt, HostedLoop, portable
from rl_rollout.agents.outages import ServerWatch
from rl_rollout.agents.tool_episode import Setup, ToolEpisode
from rl_rollout.base import Sampler
from rl_rollout.environments import verl
from rl_rollout.environments.schemas import Description
from rl_rollout.environments.tool_program import Offer, ToolProgram
from rl_rollout.hosts.failure import Failure
from rl_rollout.template import ChatTemplate, Messages

log = logging.getLogger(__name__)


class ToolLoop(HostedLoop):
    """`tools` are by the name that messages give each. They and `environment` are settings' texts or objects."""

    def __init__(
        self,
        config: RolloutConfig,
        template: ChatTemplate,
        context: int | None,
        tools: Mapping[str, Any],
        environment: Any,
    ) -> None:
        super().__init__(config, template, context, "rollout.tools" if environment is None else "rollout.environment")
        self.alarm_tools: set[str] = set()
        """The tools that were seen to set an alarm, so that each call needs a host to itself."""
        self._reported: set[str] = set()
        tools = {what: portable(entry, what) for what, entry in tools.items()}
        environment = portable(environment, "rollout.environment")
        offer: Offer = self.start_hosts(ToolProgram(config, tools, environment), [*tools.values(), environment])
        with self.closing_on_error():
            self._setups = self._setups_of(offer)
            schemas = [list(setup.schemas.values()) for setup in self._setups.values()]
            self.fingerprint = digest(self.fingerprint, template.tool_prelude, list(offer.environments), schemas)
            if any(schemas):
                _ = self.format

    def render(self, messages: str | Messages, row: Mapping[str, Any]) -> str:
        schemas = list(self.setup(row).schemas.values())
        continued = self.template.prefill(messages) is not None
        return self.chat_text(self.messages(messages), schemas, self.template.arguments(row), continued)

    async def play(self, sampler: Sampler, task: Task, attempt: Attempt) -> Rollout:
        setup = self.setup(task.row)
        stateful = setup.environment is not None
        async with attempt.hosts.session(task.row, setup.name, stateful=stateful, alone=attempt.alone) as session:
            return await ToolEpisode(self, task, setup, session, attempt).run(sampler)

    def report(self, name: str, failure: Failure) -> None:
        """Logs the first failure of each tool."""
        if name not in self._reported:
            self._reported.add(name)
            detail = printable(redacted(failure.detail))
            log.warning("`%s` failed, and the model is told so. Further failures are counted. %s", name, detail)

    def setup(self, row: Mapping[str, Any]) -> Setup:
        """The environment and the tools that a row chooses."""
        setup = self._setups.get(None) or self._setups.get(str(row.get("environment")))
        if not setup:
            raise ConfigError(f"The column `environment` must name one of {list(self._setups)}.")
        if (chosen := verl.selection(row)) is None:
            return setup
        if unknown := [name for name in chosen if name not in setup.schemas]:
            names = list(setup.schemas)
            raise ConfigError(f"extra_info.tool_selection names `{unknown[0]}`, but the tools are {names}.")
        return setup._replace(schemas={name: setup.schemas[name] for name in chosen})

    def messages(self, prompt: str | Messages) -> Messages:
        if isinstance(prompt, str):
            raise ConfigError(f"{self._key} needs the chat template, so data.chat_template can't be false.")
        return prompt

    def _setups_of(self, offer: Offer) -> dict[str | None, Setup]:
        seconds = self.config.tool_timeout_seconds
        if not offer.environments:
            return {None: Setup(None, None, self._schemas(offer.tools), ServerWatch(self._key, seconds))}
        return {
            name: Setup(name, kind, self._schemas(offer.tools + kind.tools), ServerWatch(self._key, seconds))
            for name, kind in offer.environments.items()
        }

    def _schemas(self, tools: list[Description]) -> dict[str, dict[str, Any]]:
        schemas = {}
        for tool in tools:
            if tool.name in schemas:
                raise ConfigError(f"{self._key}: two tools have the name `{tool.name}`.")
            schemas[tool.name] = tool.schema()
        return schemas
