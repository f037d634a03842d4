"""Episodes in which we run the tools and the environment."""

import contextlib
import copy
import functools
import inspect
import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any

from rl_config import ConfigError, RolloutConfig
from rl_config.support.redaction import redacted
from rl_config.support.terminal import printable
from rl_controller.media import prompt_key
from rl_rollout.agent import Rollout, Task, digest
from rl_rollout.agents.chat import ChatLoop
from rl_rollout.agents.messages import extended, observation_text
from rl_rollout.agents.threads import Caller, Failure, Lane
from rl_rollout.agents.transcript import Transcript, as_reward, rollout_of
from rl_rollout.base import Sampler
from rl_rollout.environments import verl
from rl_rollout.environments.loading import Environment, load_environments, load_tools
from rl_rollout.environments.tools import Scene, Tool
from rl_rollout.reading import Turn
from rl_rollout.template import ChatTemplate, Messages

log = logging.getLogger(__name__)

_UNREADABLE = "The call can't be read. It needs a name, and well-formed arguments."


class ToolLoop(ChatLoop):
    def __init__(self, config: RolloutConfig, template: ChatTemplate, context: int | None) -> None:
        super().__init__(template, "rollout.tools" if config.tools else "rollout.environment")
        self.max_turns, self.context, self.caller = config.max_turns, context, Caller(config.tool_timeout_seconds)
        self._tools = [t for index, name in enumerate(config.tools) for t in load_tools(name, f"rollout.tools.{index}")]
        self._environments = load_environments(config.environment) if config.environment else {}
        self._reported: set[str] = set()
        sets = [self._tools + environment.tools for environment in self._environments.values()] or [self._tools]
        for names in ([tool.name for tool in tools] for tools in sets):
            if twice := [name for name in names if names.count(name) > 1]:
                raise ConfigError(f"{self._key}: two tools have the name `{twice[0]}`.")
        schemas = [[tool.schema for tool in tools] for tools in sets]
        self.fingerprint = digest(self.fingerprint, template.tool_prelude, list(self._environments), schemas)
        if any(sets):
            _ = self.format

    def render(self, messages: str | Messages, row: Mapping[str, Any]) -> str:
        schemas = [tool.schema for tool in self.offered(row)[1].values()]
        continued = self.template.prefill(messages) is not None
        return self.chat_text(self.messages(messages), schemas, self.template.arguments(row), continued)

    async def run(self, sampler: Sampler, task: Task) -> Rollout:
        with contextlib.closing(Lane()) as lane:
            episode = _Episode(self, task, lane)
            try:
                await episode.play(sampler)
                return episode.rollout(await episode.reward(), None)
            except Failure as failure:
                return episode.rollout(None, failure)

    async def aclose(self) -> None:
        self.caller.close()

    def report(self, name: str, failure: Failure) -> None:
        """Logs the first failure of each tool."""
        if name not in self._reported:
            self._reported.add(name)
            detail = printable(failure.detail)
            log.warning("`%s` failed, and the model is told so. Further failures are counted. %s", name, detail)

    def offered(self, row: Mapping[str, Any]) -> tuple[Environment | None, dict[str, Tool]]:
        environment = self._environments.get(None) or self._environments.get(str(row.get("environment")))
        if self._environments and not environment:
            raise ConfigError(f"The column `environment` must name one of {list(self._environments)}.")
        tools = {tool.name: tool for tool in self._tools + (environment.tools if environment else [])}
        if (chosen := verl.selection(row)) is None:
            return environment, tools
        if unknown := [name for name in chosen if name not in tools]:
            raise ConfigError(f"extra_info.tool_selection names `{unknown[0]}`, but the tools are {list(tools)}.")
        return environment, {name: tools[name] for name in chosen}

    def messages(self, prompt: str | Messages) -> Messages:
        if isinstance(prompt, str):
            raise ConfigError(f"{self._key} needs the chat template, so data.chat_template can't be false.")
        return prompt


class _Episode:
    """It keeps what has happened so far, which is the episode's record also if the user's code then fails."""

    def __init__(self, chat: ToolLoop, task: Task, lane: Lane) -> None:
        self._chat, self._task, self._call = chat, task, functools.partial(chat.caller.call, lane)
        self._environment, self._tools = chat.offered(task.row)
        self._schemas = [tool.schema for tool in self._tools.values()]
        self._arguments, self._prefill = chat.template.arguments(task.row), chat.template.prefill(task.prompt)
        given = chat.messages(task.prompt)
        self._scene = Scene(task.row, given[: len(given) - (self._prefill is not None)])
        self._start = len(self._scene.messages)
        self._transcript: Transcript | None = None
        self._turns: list[Turn] = []
        self._results: list[Any] = []
        self._rewards: list[float] = []
        self._calls = self._errors = 0
        self._ended = False
        self._failed_step: Failure | None = None

    async def play(self, sampler: Sampler) -> None:
        chat, messages, prompt_ids = self._chat, self._scene.messages, await self._open()
        self._transcript = transcript = Transcript(self._task, prompt_ids, chat.context)
        params, observation = chat.with_stops(self._task.params), list[int]()
        with sampler.episode(prompt_key(prompt_ids, self._task.media)):
            for number in range(chat.max_turns):
                further = number + 1 < chat.max_turns
                if not (request := transcript.request(observation, params, number, further)):
                    break
                transcript.add(observation, generation := await sampler.generate(request))
                turn = chat.read(request, generation, self._schemas, number, None if number else self._prefill)
                self._turns.append(turn)
                messages.append(reply := turn.message)
                if transcript.cut or ((turn.calls or turn.broken) and not further):
                    break
                if not (new := await self._answer(turn)):
                    self._ended = True
                    break
                ending = chat.ending(request, generation)
                observation = chat.observation_ids(reply, ending, new, self._schemas, self._arguments)
        if not self._turns:
            text = f"Its prompt of {len(prompt_ids)} tokens leaves no room in the model's context."
            raise Failure(text, outage=True)

    async def reward(self) -> float | None:
        """None leaves it to the reward functions."""
        if self._failed_step and not self._ended:
            # Or a move that crashes `step` would be a way around the cost of each move.
            raise Failure(f"`step` failed, and the episode never reached its end. {self._failed_step.detail}")
        if hasattr(self._scene.environment, "get_reward"):
            self._rewards += as_reward(await self._call(self._scene.environment.get_reward), "`get_reward`")
        elif self._environment and self._environment.steps and self._ended:
            self._rewards.append(0.0)
        return sum(self._rewards) if self._rewards else None

    def rollout(self, reward: float | None, failure: Failure | None) -> Rollout:
        transcript, scene = self._transcript, self._scene
        by_steps = self._environment and self._environment.steps and not hasattr(scene.environment, "get_reward")
        return rollout_of(
            [transcript.trajectory(truncated=not self._ended)] if transcript and self._turns else [],
            self._turns,
            "rollout.environment",
            failure,
            reward=reward,
            opening=scene.messages[: self._start],
            messages=scene.messages[self._start :],
            metrics={
                "turns": float(len(self._turns)),
                "tool_calls": float(self._calls),
                "tool_errors": float(self._errors),
            },
            environment=scene.environment,
            tool_rewards=scene.rewards,
            tool_results=self._results,
            unfinished=bool(by_steps) and not self._ended and not any(self._rewards),
        )

    async def _open(self) -> Sequence[int]:
        """Starts the environment, and gives the prompt's ids with what its `reset` adds."""
        chat, task, messages = self._chat, self._task, self._scene.messages
        if not self._environment:
            return task.prompt_ids
        self._scene.environment = await self._call(self._environment.make)
        if not (opening := await self._call(functools.partial(_reset, self._scene.environment, task.row))):
            if all(message["role"] == "system" for message in messages):
                raise Failure("The row has no prompt, and `reset` returned none.")
            return task.prompt_ids
        text, given = _shown(opening), chat.messages(task.prompt)
        last = messages.pop() if messages and messages[-1]["role"] == "user" else {"role": "user"}
        whole = [*messages, extended(last, chat.escaper.escaped(text)), *given[self._start :]]
        messages.append(extended(last, text))
        self._start = len(messages)
        ids = chat.prompt_ids(whole, self._schemas, self._arguments, self._prefill is not None)
        if not task.media:
            return ids
        # The pictures come before what has changed, so their tokens stay as they are.
        bare = chat.prompt_ids(given, self._schemas, self._arguments, self._prefill is not None)
        same = len(os.path.commonprefix([bare, ids]))  # noqa: RUF071
        return [*task.prompt_ids[: len(task.prompt_ids) - len(bare) + same], *ids[same:]]

    async def _answer(self, turn: Turn) -> Messages:
        """Adds and returns the messages that follow a turn. There are none if the episode is over."""
        messages, seen = self._scene.messages, len(self._scene.messages)
        if turn.broken:
            self._calls += 1
            messages.append({"role": "tool", "content": (text := self._excuse(Failure(_UNREADABLE), None))})
            self._results.append(text)
        elif turn.calls:
            for call in turn.calls:
                self._calls += 1
                name = call["function"]["name"]
                try:
                    result, text = await self._use(name, copy.deepcopy(call["function"]["arguments"]))
                except Failure as failure:
                    result, text = None, self._excuse(failure, name if name in self._tools else None)
                messages.append({"role": "tool", "name": name, "tool_call_id": call["id"], "content": text})
                self._results.append(list(result) if isinstance(result, list) else text)
        elif self._environment and self._environment.steps:
            await self._step(turn)
        return messages[seen:]

    async def _use(self, name: str, arguments: dict[str, Any]) -> tuple[Any, str]:
        """The tool's result, and what the model sees of it."""
        if not (tool := self._tools.get(name)):
            raise Failure(f"There is no tool {name!r}. The tools are: {', '.join(self._tools)}.")
        result = await self._call(functools.partial(tool.call, arguments, self._scene))
        try:
            return result, tool.read(result, self._scene)
        except Exception as error:
            raise Failure.of(error) from None

    async def _step(self, turn: Turn) -> None:
        try:
            result = await self._call(functools.partial(_step, self._scene.environment, turn))
        except Failure as failure:
            self._failed_step = self._failed_step or failure
            result = self._excuse(failure, "step"), None, False
        if not isinstance(result, tuple | list) or len(result) != 3:
            raise Failure(f"`step` must return (observation, reward, done), not {result!r:.200}.")
        self._rewards += as_reward(result[1], "`step`")
        if not result[2]:
            self._scene.messages.append({"role": "user", "content": _shown(result[0])})

    def _excuse(self, failure: Failure, name: str | None) -> str:
        self._errors += 1
        if name:
            self._chat.report(name, failure)
        # What the model sees is trained on, and saved with the batch.
        return f"Error: {redacted(str(failure))}"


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


def _step(environment: Any, turn: Turn) -> Any:
    """Parameters named `reply` and `thinking` get those. A first one of any other name gets the whole text."""
    parts = {"reply": turn.reply, "thinking": turn.thinking}
    first, *others = [*inspect.signature(environment.step).parameters] or [""]
    return environment.step(parts.get(first, turn.text), **{name: parts[name] for name in others if name in parts})
