"""Sends an agent the text of a reply while it is being sampled."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from rl_rollout.agents.server import Json

_FIELDS = ("reasoning_content", "content")
# All streams together take at most this share of the interpreter, which the sampler and the training need too.
_CPU_SHARE = 0.1


class ReplyStream:
    """Turns the ids so far into deltas of a message. It lives on the server's event loop.

    `settled` gives the part of the message that further ids won't change.
    """

    _following = 0

    def __init__(self, settled: Callable[[list[int]], Json], emit: Callable[[Json], None]) -> None:
        self.sent = dict.fromkeys(_FIELDS, "")
        self._settled, self._emit = settled, emit
        self._ids: list[int] = []
        self._ended = False
        self._loop, self._changed = asyncio.get_running_loop(), asyncio.Event()

    @property
    def has_begun(self) -> bool:
        return any(self.sent.values())

    def on_ids(self, start: int, ids: list[int]) -> None:
        """Called on the sampler's thread."""
        self._ids[start:] = ids
        with suppress(RuntimeError):  # The server has closed.
            self._loop.call_soon_threadsafe(self._changed.set)

    async def follow(self) -> None:
        """Emits what has settled, until it is cancelled."""
        ReplyStream._following += 1
        try:
            while await self._changed.wait() and not self._ended:
                self._changed.clear()
                began = time.thread_time()
                message = self._settled(self._ids.copy())
                delta = {
                    field: text[len(sent) :]
                    for field, sent in self.sent.items()
                    if (text := message.get(field, "")).startswith(sent) and text != sent
                }
                if delta:
                    self._note(delta)
                    self._emit(delta)
                await asyncio.sleep((time.thread_time() - began) * ReplyStream._following / _CPU_SHARE)
        finally:
            ReplyStream._following -= 1

    def rest(self, message: Json) -> Json:
        """The whole message, without the text that was sent. Nothing is emitted after this."""
        self._ended = True
        rest: Json = {}
        for field in message.keys() & self.sent.keys():
            text, sent = message[field], self.sent[field]
            if not text.startswith(sent):
                # A turn that turns out to have calls loses its leading white space.
                sent = sent.lstrip()
            rest[field] = text.partition(sent)[2] if sent and sent in text else text
        self._note(rest)
        return message | rest

    def _note(self, delta: Json) -> None:
        for field, text in delta.items():
            self.sent[field] += text
