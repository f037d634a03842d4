"""Who holds which pages and states of the cache. Only numbers are here; `cache.py` has the tensors."""

import itertools
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

from rl_controller.media import media_of
from rl_rollout.local.pools import SCRATCH, Memory
from rl_rollout.local.rows import Ids

PAGE = 16
"""Tokens in a page."""


def pages_for[T: Any](tokens: T) -> T:
    pages: T = -(-tokens // PAGE)
    return pages


@dataclass(eq=False)
class Prompt:
    """The pages that a prompt's samples share, and the recurrent state from which each of them starts.

    They hold all but its last token. Each sample reads that one in its first decoding step, which gives its first
    logits, so that a sample can enter at any time with nothing but pages kept for it.
    """

    key: Ids
    number: int
    pages: list[int]
    state: int
    users: int = 0

    @property
    def length(self) -> int:
        return len(self.key) - 1


class Prompts:
    """The prompts in the cache. Those that start alike, as with one system prompt, share their first pages.

    With recurrent layers they don't, since no state is kept from the middle of a prompt.
    """

    def __init__(self, memory: Memory) -> None:
        self._memory, self._numbers = memory, itertools.count()
        self._open: dict[Ids, Prompt] = {}
        self._idle: dict[Prompt, None] = {}
        self._holders: Counter[int] = Counter()
        # A full page is known by the page before it and its own tokens.
        self._page_of: dict[tuple[int, Ids], int] = {}
        self._content_of: dict[int, tuple[int, Ids]] = {}

    def __contains__(self, key: Ids) -> bool:
        return key in self._open

    def use(self, key: Ids) -> tuple[Prompt, int]:
        """The prompt, and how many of its tokens the cache has. The caller must have the model read the rest."""
        prompt = self._open.get(key)
        if prompt is None:
            prompt, known = self._add(key)
        else:
            known = prompt.length
            self._idle.pop(prompt, None)
        prompt.users += 1
        return prompt, known

    def release(self, prompt: Prompt) -> None:
        """Its pages stay until `close_idle`, so that a prompt whose samples enter in turns is still read once."""
        prompt.users -= 1
        if not prompt.users:
            self._idle[prompt] = None

    def close_idle(self, spared: Ids | None = None) -> None:
        for prompt in [prompt for prompt in self._idle if prompt.key != spared]:
            del self._idle[prompt], self._open[prompt.key]
            self._holders.subtract(prompt.pages)
            unheld = [page for page in prompt.pages if not self._holders[page]]
            self._memory.give_back(unheld)
            self._memory.give_back_state(prompt.state)
            for page in self._content_of.keys() & unheld:
                del self._page_of[self._content_of.pop(page)]

    def _add(self, key: Ids) -> tuple[Prompt, int]:
        length, pages, known = len(key) - 1, [SCRATCH], 0
        # The tokens that stand for pictures are alike, whatever those show.
        shares = not media_of(key) and not self._memory.state_bytes
        for start in range(0, length - PAGE + 1 if shares else 0, PAGE):
            content = (pages[-1], key[start : start + PAGE])
            if content in self._page_of:
                known += PAGE
            else:
                (self._page_of[content],) = self._memory.take(1)
                self._content_of[self._page_of[content]] = content
            pages.append(self._page_of[content])
        del pages[0]
        pages += self._memory.take(pages_for(length) - len(pages))
        self._holders.update(pages)
        prompt = self._open[key] = Prompt(key, next(self._numbers), pages, self._memory.take_state())
        return prompt, known


class Turn(NamedTuple):
    """What the cache has of a row: the tokens read from its prompt's last on, their pages, and the state after them."""

    read: Ids
    pages: list[int]
    state: int


class KeptTurns:
    """The finished rows that a later turn may extend. Each is a user of its prompt."""

    def __init__(self, memory: Memory, prompts: Prompts) -> None:
        self.bytes = 0
        self._memory, self._prompts = memory, prompts
        self._turns: dict[Prompt, list[Turn]] = {}

    def __bool__(self) -> bool:
        return bool(self._turns)

    def put(self, prompt: Prompt, turn: Turn) -> None:
        self._turns[prompt] = [*self._turns.pop(prompt, []), turn]
        self.bytes += self._memory.bytes_of(turn.pages, turn.state)

    def take(self, prompt: Prompt, history: Ids) -> Turn:
        """The longest turn that `history` extends, or else an empty one."""
        to_read = (prompt.key[-1], *history)[:-1]
        fitting = [
            (len(turn.read), index)
            for index, turn in enumerate(self._turns.get(prompt, ()))
            if turn.read == to_read[: len(turn.read)]
        ]
        if not fitting:
            return Turn((), [], SCRATCH)
        return self._pop(prompt, max(fitting)[1])

    def forget_oldest(self) -> None:
        turn = self._pop(next(iter(self._turns)), 0)
        self._memory.give_back(turn.pages)
        self._memory.give_back_state(turn.state)

    def _pop(self, prompt: Prompt, index: int) -> Turn:
        turn = self._turns[prompt].pop(index)
        if not self._turns[prompt]:
            del self._turns[prompt]
        self.bytes -= self._memory.bytes_of(turn.pages, turn.state)
        self._prompts.release(prompt)
        return turn
