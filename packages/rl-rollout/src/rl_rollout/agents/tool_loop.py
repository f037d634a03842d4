"""Episodes in which we run the tools and the environment."""

import contextlib
import copy
import functools
import inspect
import itertools
import logging
import operator
from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedTokenizerBase

from rl_config import ConfigError, RolloutConfig
from rl_controller.media import prompt_key
from rl_rollout.agent import Messages, Rollout, Task, digest
from rl_rollout.agents import verl
from rl_rollout.agents.chat import BROKEN, INSTRUCTION, ChatLoop, extended, observation_text
from rl_rollout.agents.loading import Environment, load_environments, load_tools
from rl_rollout.agents.threads import Caller, Failure, Lane
from rl_rollout.agents.tools import Scene, Tool
from rl_rollout.agents.transcript import Transcript, as_reward, own_text
from rl_rollout.base import Sampler

log = logging.getLogger(__name__)


class ToolLoop(ChatLoop):
    def __init__(
        self, config: RolloutConfig, tokenizer: PreTrainedTokenizerBase, stop_ids: frozenset[int], context: int | None
    ) -> None:
        super().__init__(tokenizer, stop_ids, "rollout.tools" if config.tools else "rollout.environment")
        self._max_turns, self._context, self._caller = config.max_turns, context, Caller(config.tool_timeout_seconds)
        self._tools = [t for index, name in enumerate(config.tools) for t in load_tools(name, f"rollout.tools.{index}")]
        self._environments = load_environments(config.environment) if config.environment else {}
        self._reported: set[str] = set()
        sets = [self._tools + environment.tools for environment in self._environments.values()] or [self._tools]
        for names in ([tool.name for tool in tools] for tools in sets):
            if twice := [name for name in names if names.count(name) > 1]:
                raise ConfigError(f"{self._key}: two tools have the name `{twice[0]}`.")
        schemas = [[tool.schema for tool in tools] for tools in sets]
        self.fingerprint = digest(self.fingerprint, INSTRUCTION, list(self._environments), schemas)
        if any(sets):
            _ = self.format

    def render(self, messages: str | Messages, row: Mapping[str, Any]) -> str:
        return self.chat_text(self._messages(messages), [tool.schema for tool in self._offered(row)[1].values()])

    async def run(self, sampler: Sampler, task: Task) -> Rollout:
        with contextlib.closing(Lane()) as lane:
            try:
                return await self._play(sampler, task, lane)
            except Failure as failure:
                return Rollout([], error=f"rollout.environment failed. {failure.detail}")

    async def aclose(self) -> None:
        self._caller.close()

    async def _play(self, sampler: Sampler, task: Task, lane: Lane) -> Rollout:
        environment, tools = self._offered(task.row)
        schemas, call = [tool.schema for tool in tools.values()], functools.partial(self._caller.call, lane)
        scene, prompt_ids = Scene(task.row, list(self._messages(task.prompt))), task.prompt_ids
        messages, rewards = scene.messages, list[float]()
        if environment:
            scene.environment = await call(environment.make)
            if opening := await call(functools.partial(_reset, scene.environment, task.row)):
                last = messages.pop() if messages and messages[-1]["role"] == "user" else {"role": "user"}
                messages.append(extended(last, _shown(opening)))
                prompt_ids = self.prompt_ids(messages, schemas)
                if task.media:
                    # The pictures come before what has changed, so their tokens stay as they are.
                    bare = self.prompt_ids(self._messages(task.prompt), schemas)
                    same = len(list(itertools.takewhile(bool, map(operator.eq, bare, prompt_ids))))
                    prompt_ids = [*task.prompt_ids[: len(task.prompt_ids) - len(bare) + same], *prompt_ids[same:]]
            elif not any(message["role"] != "system" for message in messages):
                raise Failure("The row has no prompt, and `reset` returned none.")

        transcript, start = Transcript(task, prompt_ids, self._context), len(messages)
        metrics, observation, ended = {"turns": 0.0, "tool_calls": 0.0, "tool_errors": 0.0}, list[int](), False
        with sampler.episode(prompt_key(prompt_ids, task.media)):
            for turn in range(self._max_turns):
                further = turn + 1 < self._max_turns
                if not (request := transcript.request(observation, turn, further)):
                    break
                transcript.add(observation, generation := await sampler.generate(request))
                messages.append(reply := self.reply(generation, schemas, turn))
                metrics["turns"] += 1
                calls, seen = reply.get("tool_calls", []), len(messages)
                if generation.finish_reason != "stop" or (calls and not further):
                    break
                for asked in calls:
                    metrics["tool_calls"] += 1
                    name, arguments = asked["function"]["name"], copy.deepcopy(asked["function"]["arguments"])
                    try:
                        text = await self._use(tools, name, arguments, scene, lane)
                    except Failure as failure:
                        text = self._excuse(failure, name if name in tools else None, metrics)
                    messages.append({"role": "tool", "name": name, "tool_call_id": asked["id"], "content": text})
                if not calls and environment and environment.steps:
                    try:
                        result = await call(functools.partial(scene.environment.step, reply["content"]))
                    except Failure as failure:
                        result = self._excuse(failure, "step", metrics), None, False
                    if not isinstance(result, tuple | list) or len(result) != 3:
                        raise Failure(f"`step` must return (observation, reward, done), not {result!r:.200}.")
                    rewards += as_reward(result[1], "`step`")
                    if not result[2]:
                        messages.append({"role": "user", "content": _shown(result[0])})
                if ended := len(messages) == seen:
                    break
                observation = self.observation_ids(reply, True, messages[seen:], schemas)

        if not metrics["turns"]:
            raise Failure(f"Its prompt of {len(prompt_ids)} tokens leaves no room in the model's context.")
        if hasattr(scene.environment, "get_reward"):
            rewards += as_reward(await call(scene.environment.get_reward), "`get_reward`")
        elif environment and environment.steps:
            rewards.append(0.0)  # Or an episode that was cut before any reward would be left out, at no cost.
        transcript.trajectory.finish_reason = "stop" if ended else "length"
        reward, turns = sum(rewards) if rewards else None, messages[start:]
        made = [transcript.trajectory]
        return Rollout(made, own_text(turns), turns, reward, metrics, None, scene.environment, scene.rewards)

    async def _use(self, tools: dict[str, Tool], name: str, arguments: dict[str, Any], scene: Scene, lane: Lane) -> str:
        if name == BROKEN:
            raise Failure("The call can't be read. It needs a name, and well-formed arguments.")
        if name not in tools:
            raise Failure(f"There is no tool {name!r}. The tools are: {', '.join(tools)}.")
        result = await self._caller.call(lane, functools.partial(tools[name].call, arguments, scene))
        try:
            return tools[name].read(result, scene)
        except Exception as error:
            raise Failure.of(error) from None

    def _excuse(self, failure: Failure, name: str | None, metrics: dict[str, float]) -> str:
        metrics["tool_errors"] += 1
        if name and name not in self._reported:
            self._reported.add(name)
            log.warning("`%s` failed, and the model is told so. Further failures are counted. %s", name, failure.detail)
        return f"Error: {failure}"

    def _offered(self, row: Mapping[str, Any]) -> tuple[Environment | None, dict[str, Tool]]:
        environment = self._environments.get(None) or self._environments.get(str(row.get("environment")))
        if self._environments and not environment:
            raise ConfigError(f"The column `environment` must name one of {list(self._environments)}.")
        tools = {tool.name: tool for tool in self._tools + (environment.tools if environment else [])}
        if (chosen := verl.selection(row)) is None:
            return environment, tools
        if unknown := [name for name in chosen if name not in tools]:
            raise ConfigError(f"extra_info.tool_selection names `{unknown[0]}`, but the tools are {list(tools)}.")
        return environment, {name: tools[name] for name in chosen}

    def _messages(self, prompt: str | Messages) -> Messages:
        if isinstance(prompt, str):
            raise ConfigError(f"{self._key} needs the chat template, so data.chat_template can't be false.")
        return prompt


def _shown(observation: Any) -> str:
    try:
        return observation_text(observation)
    except ValueError as error:
        raise Failure(str(error)) from None


def _reset(environment: Any, row: Mapping[str, Any]) -> Any:
    """Passes the columns that `reset` takes, or as `row` all of them."""
    wanted, columns = inspect.signature(environment.reset).parameters, copy.deepcopy(dict(row))
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in wanted.values()):
        return environment.reset(**columns)
    return environment.reset(**{name: value for name, value in ({"row": columns} | columns).items() if name in wanted})
