"""Episodes that the user's agent runs, against our chat server."""

import asyncio
import contextlib
import copy
import inspect
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedTokenizerBase

from rl_config import ConfigError, RolloutConfig
from rl_config.code import load_object
from rl_rollout.agent import Messages, Rollout, Task
from rl_rollout.agents.chat import BROKEN, ChatLoop, Schemas, tidy
from rl_rollout.agents.server import ChatServer, Json
from rl_rollout.agents.threads import Failure, Lane
from rl_rollout.agents.transcript import Transcript, as_reward, is_number, own_text
from rl_rollout.base import Generation, Request, Sampler

_HONOURED = {"messages", "tools", "stream", "stream_options", "max_tokens", "max_completion_tokens"}
_HONOURED |= {"parallel_tool_calls", "model", "user", "metadata"}
_THE_RUNS = {"temperature", "top_p", "top_k", "seed", "frequency_penalty", "presence_penalty", "repetition_penalty"}
_ONLY: dict[str, list[Any]] = {"n": [1], "tool_choice": ["auto", "none"], "response_format": [{"type": "text"}]}
# Building a client takes CPU time. If thousands did so at once, each would seem silent.
_STARTING_AT_ONCE = 64


class EndpointLoop(ChatLoop):
    """Each episode's agent has a thread and an event loop of its own, so one that blocks holds up no other."""

    def __init__(
        self, config: RolloutConfig, tokenizer: PreTrainedTokenizerBase, stop_ids: frozenset[int], context: int | None
    ) -> None:
        super().__init__(tokenizer, stop_ids, "rollout.agent")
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
        try:
            return episode.rollout(outcome)
        except Failure as failure:
            return Rollout([], error=f"rollout.agent failed. {failure.detail}")

    async def aclose(self) -> None:
        server, self._server, self._starting = self._server, None, asyncio.Semaphore(_STARTING_AT_ONCE)
        if server:
            await server.aclose()


@dataclass(eq=False)
class _Conversation:
    transcript: Transcript
    schemas: Schemas
    messages: Messages
    """Those that the transcript holds."""
    busy: bool = False


class _Episode:
    """`accept` runs on the server's thread, `host` on the agent's, and the rest on the run's event loop."""

    def __init__(self, chat: EndpointLoop, sampler: Sampler, task: Task, stack: contextlib.ExitStack) -> None:
        self._chat, self._sampler, self._task, self._stack = chat, sampler, task, stack
        self._loop, self.active_at = asyncio.get_running_loop(), 0.0
        self.called: asyncio.Future[None] = self._loop.create_future()
        self.broken: asyncio.Future[Exception] = self._loop.create_future()
        self._conversations: list[_Conversation] = []
        self._turns: Messages = []
        self._replies: Messages = []
        self._calls = self._broken_calls = 0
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
        for name, value in body.items():
            if value and name not in _HONOURED and name not in _THE_RUNS and value not in _ONLY.get(name, []):
                raise ValueError(f"`{name}`: {value!r:.80} is not supported.")
        at_most = next(
            (body[key] for key in ("max_completion_tokens", "max_tokens") if body.get(key) is not None), None
        )
        if at_most is not None and (type(at_most) is not int or at_most < 1):
            raise ValueError(f"`max_tokens` must be a whole number of 1 or more, not {at_most!r:.80}.")
        if not body.get("messages"):
            raise ValueError("`messages` is empty.")
        if self._calls > max_turns:
            raise ValueError(f"The episode has had its {max_turns} turns (rollout.max_turns).")
        messages, schemas = [tidy(message) for message in body["messages"]], body.get("tools") or []
        if not all(isinstance(schema.get("function", {}).get("name"), str) for schema in schemas):
            raise ValueError("Each of `tools` must be a function with a name.")
        if schemas:
            _ = chat.format

        said = [_gist(message) for message in messages]
        earlier = [c for c in self._conversations if c.messages and not c.busy and c.schemas == schemas]
        earlier = [c for c in earlier if [_gist(message) for message in c.messages] == said[:-1][: len(c.messages)]]
        if conversation := max(earlier, key=lambda c: len(c.messages), default=None):
            stopped, new = not conversation.transcript.trajectory.truncated, messages[len(conversation.messages) :]
            observation = chat.observation_ids(conversation.messages[-1], stopped, new, schemas)
        else:
            transcript, observation = Transcript(self._task, chat.prompt_ids(messages, schemas), chat.context), []
            self._conversations.append(conversation := _Conversation(transcript, schemas, []))
        turn, self._calls = self._calls, self._calls + 1
        request = conversation.transcript.request(observation, turn, self._calls < max_turns, at_most)
        conversation.busy = True
        return self._answer(conversation, messages, observation, request if turn < max_turns else None, turn, body)

    async def _answer(
        self, to: _Conversation, messages: Messages, shown: list[int], request: Request | None, turn: int, body: Json
    ) -> Json:
        try:
            if request is None:
                # An empty reply lets most agents end in their usual way, and give their reward.
                self._truncated = True
                return _reply({"role": "assistant", "content": ""}, "length", 0, 0)
            generation = await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(self._sample(request), self._loop))
            stopped = generation.finish_reason == "stop"
            calling = stopped and body.get("tool_choice") != "none"
            reply = self._chat.reply(generation, to.schemas if calling else [], turn)
            if any(call["function"]["name"] == BROKEN for call in reply.get("tool_calls", [])):
                self._broken_calls += 1
                reply = self._chat.reply(generation, [], turn)
            if body.get("parallel_tool_calls") is False:
                del reply.get("tool_calls", [])[1:]
            if not self._over:
                to.transcript.add(shown, generation)
                self._turns += [*(messages[len(to.messages) :] if self._turns else []), reply]
                self._replies.append(reply)
                to.messages = [*messages, reply]
            reason = "tool_calls" if "tool_calls" in reply else "stop" if stopped else "length"
            return _reply(reply, reason, len(request.prompt_ids) + len(request.history), len(generation.ids))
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
        if isinstance(outcome, Failure):
            # An agent that goes on past its turns is refused, which is no fault of its code.
            if self._calls <= self._chat.config.max_turns:
                raise outcome
            outcome = None
        if isinstance(outcome, dict) and "score" not in outcome:
            raise Failure(f"It returned a dict without `score`: {outcome!r:.200}.")
        values = outcome if isinstance(outcome, dict) else {"score": outcome}
        reward = next(iter(as_reward(values["score"], "It")), None)
        trajectories = [c.transcript.trajectory for c in self._conversations if c.messages]
        if not trajectories:
            raise Failure("Its prompt fills the model's context." if self._truncated else "It never called the model.")
        for trajectory in trajectories if self._truncated else []:
            trajectory.finish_reason = "length"
        calls = sum(len(reply.get("tool_calls", [])) for reply in self._replies) + self._broken_calls
        metrics = {"turns": len(self._replies), "tool_calls": calls, "tool_errors": self._broken_calls} | values
        numbers = {str(name): float(value) for name, value in metrics.items() if name != "score" and is_number(value)}
        return Rollout(trajectories, own_text(self._replies), self._turns, reward, numbers)


def _gist(message: Json) -> tuple[Any, ...]:
    """What stays the same when a client sends a message back."""
    return message["role"], message["content"].strip(), [call["function"] for call in message.get("tool_calls", [])]


def _reply(message: Json, reason: str, read: int, written: int) -> Json:
    usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    return {"message": message, "finish_reason": reason, "usage": usage}
