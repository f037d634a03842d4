"""Episodes that the user's agent runs, against our chat server."""

import asyncio
import contextlib
import copy
import inspect
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field, replace
from typing import Any

from rl_config import ConfigError, RolloutConfig
from rl_config.support.code import load_object
from rl_rollout.agent import Rollout, Task
from rl_rollout.agents.chat import ChatLoop
from rl_rollout.agents.chat_request import ChatRequest
from rl_rollout.agents.server import ChatServer, Json
from rl_rollout.agents.threads import Failure, Lane
from rl_rollout.agents.transcript import Transcript, as_reward, is_number, rollout_of
from rl_rollout.base import Generation, Request, Sampler
from rl_rollout.reading import Turn
from rl_rollout.template import ChatTemplate, Messages, Schemas

# Building a client takes CPU time. If thousands did so at once, each would seem silent.
_STARTING_AT_ONCE = 64


class EndpointLoop(ChatLoop):
    """Each episode's agent has a thread and an event loop of its own, so one that blocks holds up no other."""

    def __init__(self, config: RolloutConfig, template: ChatTemplate, context: int | None) -> None:
        super().__init__(template, "rollout.agent")
        self.config, self.context, self._agent = config, context, load_object(str(config.agent), "rollout.agent")
        try:
            inspect.signature(self._agent).bind({}, "")
        except TypeError as error:
            raise ConfigError(f"rollout.agent `{config.agent}` must take (row, url): {error}.") from None
        self._server: ChatServer | None = None
        self._starting = asyncio.Semaphore(_STARTING_AT_ONCE)

    async def run(self, sampler: Sampler, task: Task) -> Rollout:
        self._server = self._server or ChatServer()
        with contextlib.ExitStack() as stack:
            episode, limit = _Episode(self, sampler, task, stack), self.config.tool_timeout_seconds
            url, lane = stack.enter_context(self._server.serving(episode.accept)), Lane()
            async with self._starting:
                episode.active_at = time.monotonic()
                result = lane.submit(lambda: asyncio.run(episode.host(self._agent, url)))
                lane.close()
                stack.callback((ended := asyncio.wrap_future(result)).cancel)
                stack.callback(episode.end)
                await asyncio.wait([ended, episode.called], timeout=min(limit, 1), return_when=asyncio.FIRST_COMPLETED)
            while not result.done() and not episode.broken.done() and (silence := episode.silence()) < limit:
                await asyncio.wait(
                    [ended, episode.broken], timeout=limit - silence, return_when=asyncio.FIRST_COMPLETED
                )
            if episode.broken.done():
                raise episode.broken.result()
            silent = Failure(f"It did nothing for {limit:g} s (rollout.tool_timeout_seconds).")
            outcome = result.result() if result.done() else silent
        return episode.rollout(outcome)

    async def aclose(self) -> None:
        server, self._server, self._starting = self._server, None, asyncio.Semaphore(_STARTING_AT_ONCE)
        if server:
            await server.aclose()


@dataclass(eq=False)
class _Conversation:
    transcript: Transcript
    schemas: Schemas
    arguments: dict[str, Any]
    messages: Messages = field(default_factory=list)
    """Those that the transcript holds, as the agent knows them."""
    ending: str = ""
    """What ended the last turn, if the model ended it."""
    busy: bool = False


class _Episode:
    """`accept` runs on the server's thread, `host` on the agent's, and the rest on the run's event loop."""

    def __init__(self, chat: EndpointLoop, sampler: Sampler, task: Task, stack: contextlib.ExitStack) -> None:
        self._chat, self._sampler, self._task, self._stack = chat, sampler, task, stack
        self._loop, self.active_at = asyncio.get_running_loop(), 0.0
        self.called: asyncio.Future[None] = self._loop.create_future()
        self.broken: asyncio.Future[Exception] = self._loop.create_future()
        self._conversations: list[_Conversation] = []
        self._opening: Messages | None = None
        self._messages: Messages = []
        self._turns: list[Turn] = []
        self._calls = 0
        self._truncated = self._over = False
        self._cancels: list[Callable[[], Any]] = []

    async def host(self, agent: Callable[..., Any], url: str) -> Any:
        result = agent(copy.deepcopy(dict(self._task.row)), url)
        if not inspect.isawaitable(result):
            return result
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        self._cancels.append(lambda: task and loop.call_soon_threadsafe(task.cancel))
        return await result

    def silence(self) -> float:
        return 0.0 if any(c.busy for c in self._conversations) else time.monotonic() - self.active_at

    def end(self) -> None:
        self._over = True
        for cancel in self._cancels:
            with contextlib.suppress(RuntimeError):  # The agent's event loop is usually closed by now.
                cancel()

    def accept(self, body: Json) -> Coroutine[Any, Any, Json]:
        chat, max_turns = self._chat, self._chat.config.max_turns
        asked = ChatRequest.of(body, chat.template, self._task.row)
        if self._calls > max_turns:
            raise ValueError(f"The episode has had its {max_turns} turns (rollout.max_turns).")
        if asked.schemas:
            _ = chat.format
        if conversation := self._extended_by(asked):
            reply, new = conversation.messages[-1], asked.messages[len(conversation.messages) :]
            observation = chat.observation_ids(reply, conversation.ending, new, asked.schemas, asked.arguments)
        else:
            # A user's message may hold an observation too. The other two roles write markers on purpose.
            escaped = chat.escaper.escaped
            shown = [one if one["role"] in ("system", "assistant") else escaped(one) for one in asked.messages]
            ids = chat.prompt_ids(shown, asked.schemas, asked.arguments, asked.prefill is not None)
            conversation = _Conversation(Transcript(self._task, ids, chat.context), asked.schemas, asked.arguments)
            self._conversations.append(conversation)
            observation = []
        number, self._calls = self._calls, self._calls + 1
        params = chat.with_stops(replace(self._task.params, stop=(*self._task.params.stop, *asked.stop)))
        request = conversation.transcript.request(observation, params, number, self._calls < max_turns, asked.at_most)
        conversation.busy = True
        return self._answer(conversation, asked, observation, request if number < max_turns else None, number)

    def _extended_by(self, asked: ChatRequest) -> _Conversation | None:
        """The longest conversation that the request goes on with. One that prefills the reply goes on with none."""
        said = [_gist(message) for message in asked.messages[:-1]] if asked.prefill is None else []
        earlier = [
            one
            for one in self._conversations
            if one.messages and not one.busy and (one.schemas, one.arguments) == (asked.schemas, asked.arguments)
            if [_gist(message) for message in one.messages] == said[: len(one.messages)]
        ]
        return max(earlier, key=lambda one: len(one.messages), default=None)

    async def _answer(
        self, to: _Conversation, asked: ChatRequest, shown: list[int], request: Request | None, number: int
    ) -> Json:
        try:
            if request is None:
                # An empty reply lets most agents end in their usual way, and give their reward.
                self._truncated = True
                return _reply({"role": "assistant", "content": ""}, "length", 0, 0)
            generation = await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(self._sample(request), self._loop))
            chat, stopped = self._chat, generation.finish_reason == "stop"
            turn = chat.read(
                request, generation, to.schemas if stopped and asked.may_call else [], number, asked.prefill
            )
            if not asked.parallel_calls:
                turn = replace(turn, calls=turn.calls[:1])
            served = asked.served(turn, chat.reader.has_special_markers)
            if not self._over:
                given = asked.messages if asked.prefill is None else asked.messages[:-1]
                to.transcript.add(shown, generation)
                if self._opening is None:
                    self._opening = given
                else:
                    self._messages += given[len(to.messages) :]
                self._messages.append(turn.message)
                self._turns.append(turn)
                whole = served | {"content": (asked.prefill or "") + served["content"]}
                to.messages, to.ending = [*given, whole], chat.ending(request, generation)
            reason = "tool_calls" if turn.calls else "stop" if stopped else "length"
            return _reply(served, reason, len(request.prompt_ids) + len(request.history), len(generation.id_array))
        finally:
            self.active_at, to.busy = time.monotonic(), False

    async def _sample(self, request: Request) -> Generation:
        if not self.called.done():
            self.called.set_result(None)
        if self._over or not (task := asyncio.current_task()):
            raise asyncio.CancelledError
        self._cancels.append(task.cancel)
        if not request.history:
            self._stack.enter_context(self._sampler.episode(request.prompt_ids))
        try:
            return await self._sampler.generate(request)
        except Exception as error:
            if not self.broken.done():
                self.broken.set_result(error)
            raise asyncio.CancelledError from None

    def rollout(self, outcome: Any) -> Rollout:
        """`outcome` is what the agent returned, or its `Failure`."""
        transcripts = [one.transcript for one in self._conversations if one.messages]
        trajectories = [one.trajectory(truncated=one.cut or self._truncated) for one in transcripts]
        broken = sum(bool(turn.broken) for turn in self._turns)
        calls = sum(len(turn.calls) for turn in self._turns) + broken
        metrics = {"turns": float(len(self._turns)), "tool_calls": float(calls), "tool_errors": float(broken)}
        reward, failure = None, None
        try:
            reward = self._reward(outcome)
        except Failure as error:
            failure = error
        if isinstance(outcome, dict):
            metrics |= {str(name): float(x) for name, x in outcome.items() if name != "score" and is_number(x)}
        return rollout_of(
            trajectories,
            self._turns,
            "rollout.agent",
            failure,
            reward=reward,
            opening=self._opening,
            messages=self._messages,
            metrics=metrics,
            tool_results=[message["content"] for message in self._messages if message["role"] == "tool"],
        )

    def _reward(self, outcome: Any) -> float | None:
        if self._truncated and not self._turns:
            raise Failure("Its prompt fills the model's context.", outage=True)
        if isinstance(outcome, Failure):
            raise outcome
        if isinstance(outcome, dict) and "score" not in outcome:
            raise Failure(f"It returned a dict without `score`: {outcome!r:.200}.")
        rewards = as_reward(outcome["score"] if isinstance(outcome, dict) else outcome, "It")
        if not self._turns:
            raise Failure("It never called the model.", outage=True)
        return rewards[0] if rewards else None


def _gist(message: Json) -> tuple[Any, ...]:
    """What stays the same when a client sends a message back."""
    return message["role"], message["content"].strip(), [call["function"] for call in message.get("tool_calls", [])]


def _reply(message: Json, reason: str, read: int, written: int) -> Json:
    usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    return {"message": message, "finish_reason": reason, "usage": usage}
