"""Who holds which pages of the cache. Only numbers are here; `cache.py` has the keys and values."""

import itertools
from collections import Counter
from dataclasses import dataclass
from typing import Any

from rl_controller.media import media_of
from rl_rollout.local.rows import Ids

PAGE = 16
"""Tokens in a page."""
SCRATCH = 0
"""The page that nobody holds, to which idle rows write and with which tables are padded."""


def pages_for[T: Any](tokens: T) -> T:
    pages: T = -(-tokens // PAGE)
    return pages


class Pages:
    """Hands out pages. `count` of them exist so far, which is more than `limit` only if one row alone needed that."""

    def __init__(self, limit: int) -> None:
        self.limit, self.count = limit, SCRATCH + 1
        self._free: list[int] = []

    @property
    def available(self) -> int:
        return self.limit - self.count + len(self._free)

    def take(self, wanted: int) -> list[int]:
        staying = max(len(self._free) - wanted, 0)
        reused, first = self._free[staying:], self.count
        del self._free[staying:]
        self.count += wanted - len(reused)
        return [*reused, *range(first, self.count)]

    def give_back(self, pages: list[int]) -> None:
        self._free += pages


@dataclass(eq=False)
class Prompt:
    """The pages that a prompt's samples share.

    They hold all but its last token. Each sample reads that one in its first decoding step, which gives its first
    logits, so that a sample can enter at any time with nothing but pages kept for it.
    """

    key: Ids
    number: int
    pages: list[int]
    users: int = 0

    @property
    def length(self) -> int:
        return len(self.key) - 1


class Prompts:
    """The prompts in the cache. Those that start alike, as with one system prompt, share their first pages."""

    def __init__(self, pages: Pages) -> None:
        self._pages, self._numbers = pages, itertools.count()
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
            self._pages.give_back(unheld)
            for page in self._content_of.keys() & unheld:
                del self._page_of[self._content_of.pop(page)]

    def _add(self, key: Ids) -> tuple[Prompt, int]:
        length, pages, known = len(key) - 1, [SCRATCH], 0
        # The tokens that stand for pictures are alike, whatever those show.
        for start in range(0, 0 if media_of(key) else length - PAGE + 1, PAGE):
            content = (pages[-1], key[start : start + PAGE])
            if content in self._page_of:
                known += PAGE
            else:
                (self._page_of[content],) = self._pages.take(1)
                self._content_of[self._page_of[content]] = content
            pages.append(self._page_of[content])
        del pages[0]
        pages += self._pages.take(pages_for(length) - len(pages))
        self._holders.update(pages)
        prompt = self._open[key] = Prompt(key, next(self._numbers), pages)
        return prompt, known


class KeptTurns:
    """The pages of finished rows that a later turn may extend. Each is a user of its prompt."""

    def __init__(self, pages: Pages, prompts: Prompts) -> None:
        self.page_count = 0
        self._pages, self._prompts = pages, prompts
        self._turns: dict[Prompt, list[tuple[Ids, list[int]]]] = {}

    def __bool__(self) -> bool:
        return bool(self._turns)

    def put(self, prompt: Prompt, read: Ids, pages: list[int]) -> None:
        """`read` are the tokens after the prompt that the model has read."""
        self._turns[prompt] = [*self._turns.pop(prompt, []), (read, pages)]
        self.page_count += len(pages)

    def take(self, prompt: Prompt, history: Ids) -> tuple[int, list[int]]:
        """The pages of the longest turn that `history` extends, and how many tokens they hold."""
        fitting = [
            (len(read), index)
            for index, (read, _) in enumerate(self._turns.get(prompt, ()))
            if len(read) < len(history) and read == history[: len(read)]
        ]
        if not fitting:
            return 0, []
        length, index = max(fitting)
        # The prompt's last token comes first.
        return 1 + length, self._pop(prompt, index)

    def forget_oldest(self) -> None:
        self._pages.give_back(self._pop(next(iter(self._turns)), 0))

    def _pop(self, prompt: Prompt, index: int) -> list[int]:
        _, pages = self._turns[prompt].pop(index)
        if not self._turns[prompt]:
            del self._turns[prompt]
        self.page_count -= len(pages)
        self._prompts.release(prompt)
        return pages
