"""One try at an episode that an agent runs: its requests, and the trajectories that they make."""

import asyncio
import concurrent.futures
import contextlib
import time
from collections.abc import Coroutine
from dataclasses import dataclass, field, replace
from typing import Any

from rl_rollout.agent import Rollout, Task
from rl_rollout.agents.chat_request import ChatRequest
from rl_rollout.agents.hosted import HostedLoop
from rl_rollout.agents.server import Emit, Json
from rl_rollout.agents.streaming import ReplyStream
from rl_rollout.agents.transcript import Transcript, rollout_of
from rl_rollout.base import Generation, Request, Sampler
from rl_rollout.environments.agent_program import AgentResult
from rl_rollout.hosts.failure import Failure
from rl_rollout.reading import Turn
from rl_rollout.template import Messages, Schemas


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


class EndpointEpisode:
    """`accept` runs on the server's thread, `idle_seconds` on the hosts', and the rest on the run's event loop."""

    def __init__(self, chat: HostedLoop, sampler: Sampler, task: Task, stack: contextlib.ExitStack) -> None:
        self._chat, self._sampler, self._task, self._stack = chat, sampler, task, stack
        self._loop, self._active_at = asyncio.get_running_loop(), 0.0
        self.called: asyncio.Future[None] = self._loop.create_future()
        self.broken: asyncio.Future[Exception] = self._loop.create_future()
        self._conversations: list[_Conversation] = []
        self._opening: Messages | None = None
        self._messages: Messages = []
        self._turns: list[Turn] = []
        self._calls = 0
        self._truncated = self._over = False
        self._streams: dict[concurrent.futures.Future[None], ReplyStream] = {}
        """Those in progress, by a future that is set once the turn is recorded."""
        self._sampling: list[asyncio.Task[Any]] = []

    def idle_seconds(self) -> float:
        """The time since the agent's last reply. Waiting for one doesn't count."""
        return 0.0 if any(one.busy for one in self._conversations) else time.monotonic() - self._active_at

    async def finish_streams(self) -> None:
        """Waits for the turns that the agent stopped reading. It has acted on them, so they count."""
        for recorded, stream in self._streams.copy().items():
            if stream.has_begun:
                await asyncio.wait([asyncio.wrap_future(recorded)])

    def end(self) -> None:
        self._over = True
        for task in self._sampling:
            task.cancel()

    def accept(self, body: Json, emit: Emit) -> Coroutine[Any, Any, Json]:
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
        if number >= max_turns:
            request = None
        if asked.stream and request:
            return self._stream(conversation, asked, observation, request, number, emit)
        return self._answer(conversation, asked, observation, request, number)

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

    async def _stream(
        self, to: _Conversation, asked: ChatRequest, shown: list[int], request: Request, number: int, emit: Emit
    ) -> Json:
        def settled(ids: list[int]) -> Json:
            turn = self._chat.read_unfinished(request, ids, bool(to.schemas) and asked.may_call, asked.prefill)
            return asked.served_so_far(turn, self._chat.reader.has_special_markers)

        def finish(_: object) -> None:
            del self._streams[recorded]
            recorded.set_result(None)

        stream, recorded = ReplyStream(settled, emit), concurrent.futures.Future[None]()
        self._streams[recorded] = stream
        following = asyncio.create_task(stream.follow())
        watched = replace(request, on_ids=stream.on_ids)
        answering = asyncio.create_task(self._answer(to, asked, shown, watched, number, stream))
        answering.add_done_callback(finish)
        try:
            return await asyncio.shield(answering)
        finally:
            following.cancel()
            if not stream.has_begun:
                answering.cancel()

    async def _answer(
        self,
        to: _Conversation,
        asked: ChatRequest,
        shown: list[int],
        request: Request | None,
        number: int,
        stream: ReplyStream | None = None,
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
            content = served["content"]
            if stream:
                served = stream.rest(served)
                content = stream.sent["content"]
            if not self._over:
                given = asked.messages if asked.prefill is None else asked.messages[:-1]
                to.transcript.add(shown, generation)
                if self._opening is None:
                    self._opening = given
                else:
                    self._messages += given[len(to.messages) :]
                self._messages.append(turn.message)
                self._turns.append(turn)
                whole = served | {"content": (asked.prefill or "") + content}
                to.messages, to.ending = [*given, whole], chat.ending(request, generation)
            reason = "tool_calls" if turn.calls else "stop" if stopped else "length"
            return _reply(served, reason, len(request.prompt_ids) + len(request.history), len(generation.id_array))
        finally:
            self._active_at, to.busy = time.monotonic(), False

    async def _sample(self, request: Request) -> Generation:
        if not self.called.done():
            self.called.set_result(None)
        if self._over or not (task := asyncio.current_task()):
            raise asyncio.CancelledError
        self._sampling.append(task)
        if not request.history:
            self._stack.enter_context(self._sampler.episode(request.prompt_ids))
        try:
            return await self._sampler.generate(request)
        except Exception as error:
            if not self.broken.done():
                self.broken.set_result(error)
            raise asyncio.CancelledError from None

    def rollout(self, result: AgentResult) -> Rollout:
        transcripts = [one.transcript for one in self._conversations if one.messages]
        trajectories = [one.trajectory(truncated=one.cut or self._truncated) for one in transcripts]
        broken = sum(bool(turn.broken) for turn in self._turns)
        calls = sum(len(turn.calls) for turn in self._turns) + broken
        metrics = {"turns": float(len(self._turns)), "tool_calls": float(calls), "tool_errors": float(broken)}
        return rollout_of(
            trajectories,
            self._turns,
            "rollout.agent",
            self._failure(result),
            reward=result.reward,
            opening=self._opening,
            messages=self._messages,
            metrics=metrics | result.metrics,
            tool_results=[message["content"] for message in self._messages if message["role"] == "tool"],
        )

    def _failure(self, result: AgentResult) -> Failure | None:
        if self._truncated and not self._turns:
            return Failure("Its prompt fills the model's context.", outage=True)
        if not result.failure and not self._turns:
            return Failure("It never called the model.", outage=True)
        return result.failure


def _gist(message: Json) -> tuple[Any, ...]:
    """What stays the same when a client sends a message back."""
    return message["role"], message["content"].strip(), [call["function"] for call in message.get("tool_calls", [])]


def _reply(message: Json, reason: str, read: int, written: int) -> Json:
    usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    return {"message": message, "finish_reason": reason, "usage": usage}
