"""One try at an episode with tools or an environment."""

import contextlib
import functools
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from rl_config.support.pickling import PackedCopy, plain_or_packed
from rl_config.support.redaction import redacted
from rl_controller.media import prompt_key
from rl_rollout.agent import Rollout, Task
from rl_rollout.agents.fitting import fitted, most_characters, unseen
from rl_rollout.agents.hosted import Attempt
from rl_rollout.agents.messages import extended
from rl_rollout.agents.outages import ServerWatch
from rl_rollout.agents.transcript import Transcript, rollout_of
from rl_rollout.base import Sampler
from rl_rollout.environments.loading import EnvironmentKind
from rl_rollout.environments.tool_program import StepResult, ToolResult
from rl_rollout.hosts.failure import Failure
from rl_rollout.hosts.pool import NeedsMainThread, Session
from rl_rollout.reading import Turn

if TYPE_CHECKING:
    from rl_rollout.agents.tool_loop import ToolLoop

_UNREADABLE = "The call can't be read. It needs a name, and well-formed arguments."


class Setup(NamedTuple):
    """What the episodes of a row are played with."""

    name: str | None
    """That of the environment, if there are several."""
    environment: EnvironmentKind | None
    schemas: dict[str, dict[str, Any]]
    """By the tool's name."""
    server: ServerWatch


class ToolEpisode:
    """It keeps what has happened so far, which is the episode's record also if the user's code then fails."""

    def __init__(self, chat: "ToolLoop", task: Task, setup: Setup, session: Session, attempt: Attempt) -> None:
        self._chat, self._task, self._setup, self._session, self._attempt = chat, task, setup, session, attempt
        self._environment, self._schemas = setup.environment, list(setup.schemas.values())
        self._arguments, self._prefill = chat.template.arguments(task.row), chat.template.prefill(task.prompt)
        given = chat.messages(task.prompt)
        self._messages = list(given if self._prefill is None else given[:-1])
        self._start = len(self._messages)
        self._transcript: Transcript | None = None
        self._turns: list[Turn] = []
        self._lists: dict[int, tuple[str, Any]] = {}
        """By the place of a tool's message: its text, and the list that the tool returned."""
        self._rewards: list[float] = []
        self._tool_rewards: list[float] = []
        self._calls = self._errors = 0
        self._ended = False
        self._failed_step: Failure | None = None

    async def run(self, sampler: Sampler) -> Rollout:
        try:
            prompt_ids = await self._open()
            with self._setup.server.open_episode():
                await self._play(sampler, prompt_ids)
                reward = await self._reward()
                return self._rollout(reward, await self._copy_of_environment(), None)
        except Failure as failure:
            return self._rollout(None, None, failure)

    async def _play(self, sampler: Sampler, prompt_ids: Sequence[int]) -> None:
        chat, messages, max_turns = self._chat, self._messages, self._chat.config.max_turns
        self._transcript = transcript = Transcript(self._task, prompt_ids, chat.context)
        params, observation = chat.with_stops(self._task.params), list[int]()
        with sampler.episode(prompt_key(prompt_ids, self._task.media)):
            for number in range(max_turns):
                further = number + 1 < max_turns
                if not (request := transcript.request(observation, params, number, further)):
                    break
                transcript.add(observation, generation := await sampler.generate(request))
                turn = chat.read(request, generation, self._schemas, number, None if number else self._prefill)
                self._turns.append(turn)
                messages.append(turn.message)
                if transcript.cut or ((turn.calls or turn.broken) and not further):
                    break
                seen = len(messages)
                await self._answer(turn, most_characters(transcript.room))
                if len(messages) == seen:
                    self._ended = True
                    break
                ending = chat.ending(request, generation)
                encode = functools.partial(
                    chat.observation_ids, turn.message, ending, schemas=self._schemas, arguments=self._arguments
                )
                messages[seen:], observation = fitted(messages[seen:], encode, transcript.room)
        if not self._turns:
            if self._environment:
                messages[-1:] = unseen(messages[-1:])
            text = f"Its prompt of {len(prompt_ids)} tokens leaves no room in the model's context."
            raise Failure(text, outage=True)

    async def _reward(self) -> float | None:
        """None leaves it to the reward functions."""
        if self._failed_step and not self._ended:
            # Or a move that crashes `step` would be a way around the cost of each move.
            raise Failure(f"`step` failed, and the episode never reached its end. {self._failed_step.detail}")
        if self._environment and self._environment.has_get_reward:
            if (reward := await self._ask_environment("get_reward")) is not None:
                self._rewards.append(reward)
        elif self._environment and self._environment.steps and self._ended:
            self._rewards.append(0.0)
        return sum(self._rewards) if self._rewards else None

    async def _copy_of_environment(self) -> PackedCopy | None:
        if not self._environment or not self._task.copy_environment:
            return None
        try:
            return PackedCopy(await self._session.call("copy_environment"))
        except Failure as failure:  # It fails only the rewards that look at it.
            return PackedCopy(f"The environment couldn't be copied. {failure.detail}")

    def _rollout(self, reward: float | None, environment: PackedCopy | None, failure: Failure | None) -> Rollout:
        transcript, kind = self._transcript, self._environment
        by_steps = kind is not None and kind.steps and not kind.has_get_reward
        return rollout_of(
            [transcript.trajectory(truncated=not self._ended)] if transcript and self._turns else [],
            self._turns,
            "rollout.environment" if kind else "rollout.tools",
            failure,
            reward=reward,
            opening=self._messages[: self._start],
            messages=self._messages[self._start :],
            metrics={
                "turns": float(len(self._turns)),
                "tool_calls": float(self._calls),
                "tool_errors": float(self._errors),
            },
            environment=environment,
            tool_rewards=self._tool_rewards,
            tool_results=self._tool_results(),
            unfinished=by_steps and not self._ended and not any(self._rewards),
        )

    def _tool_results(self) -> list[Any]:
        results = []
        for place, message in enumerate(self._messages):
            if place >= self._start and message["role"] == "tool":
                text, result = self._lists.get(place, (None, None))
                results.append(result if text == message["content"] else message["content"])
        return results

    async def _open(self) -> Sequence[int]:
        """Starts the environment, and gives the prompt's ids with what its `reset` adds."""
        chat, task, messages = self._chat, self._task, self._messages
        if not self._environment:
            return task.prompt_ids
        if not (text := await self._ask_environment("reset", most_characters(chat.context) if chat.context else None)):
            if all(message["role"] == "system" for message in messages):
                raise Failure("The row has no prompt, and `reset` returned none.")
            return task.prompt_ids
        given = chat.messages(task.prompt)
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

    async def _answer(self, turn: Turn, characters: int) -> None:
        """Adds the messages that follow a turn. There are none if the episode is over."""
        if turn.broken:
            self._calls += 1
            self._messages.append({"role": "tool", "content": self._excuse(Failure(_UNREADABLE), None)})
        elif turn.calls:
            for call in turn.calls:
                self._calls += 1
                name = call["function"]["name"]
                try:
                    text = await self._use(name, call["function"]["arguments"], characters)
                except Failure as failure:
                    text = self._excuse(failure, name if name in self._setup.schemas else None)
                self._messages.append({"role": "tool", "name": name, "tool_call_id": call["id"], "content": text})
        elif self._environment and self._environment.steps:
            await self._step(turn, characters)

    async def _use(self, name: str, arguments: dict[str, Any], characters: int) -> str:
        """What the model sees of the tool's result."""
        if name not in self._setup.schemas:
            raise Failure(f"There is no tool {name!r}. The tools are: {', '.join(self._setup.schemas)}.")
        request = ("use_tool", name, arguments, self._messages, characters)
        result: ToolResult
        if self._environment and any(method.name == name for method in self._environment.tools):
            result = await self._ask_environment(*request)
        else:
            result = await self._call_tool(name, request)
        self._tool_rewards += result.rewards
        if isinstance(result.packed_list, bytes):
            self._lists[len(self._messages)] = result.text, plain_or_packed(result.packed_list)
        return str(result.text)

    async def _call_tool(self, name: str, request: tuple[Any, ...]) -> Any:
        """A tool that sets an alarm gets a host to itself, for just the call."""
        if self._session.alone or name not in self._chat.alarm_tools:
            with contextlib.suppress(NeedsMainThread):
                return await self._session.call(*request)
        self._chat.alarm_tools.add(name)
        async with self._attempt.hosts.session(self._task.row, None, stateful=False, alone=True) as session:
            return await session.call(*request)

    async def _ask_environment(self, method: str, *arguments: Any) -> Any:
        """Calls the environment. If its server is down or full, the episode starts again or is given up."""
        server, acted = self._setup.server, bool(self._turns)
        try:
            result = await self._session.call(method, *arguments)
        except Failure as failure:
            server.check(failure, self._attempt.refusals, acted=acted)
            raise
        if acted:
            server.answered()
        return result

    async def _step(self, turn: Turn, characters: int) -> None:
        try:
            result: StepResult = await self._ask_environment("step", turn.text, turn.reply, turn.thinking, characters)
        except Failure as failure:
            result = StepResult(self._excuse(failure, "step"), None, False)
            self._failed_step = self._failed_step or failure
        if result.reward is not None:
            self._rewards.append(result.reward)
        if not result.done:
            self._messages.append({"role": "user", "content": result.observation})

    def _excuse(self, failure: Failure, name: str | None) -> str:
        """What the model is told of a failure. One that ends the episode is raised."""
        self._errors += 1
        if failure.fatal:
            raise failure
        if name:
            self._chat.report(name, failure)
        # What the model sees is trained on, and saved with the batch.
        return f"Error: {redacted(str(failure))}"
