"""Decides what becomes of an episode whose environment's server is down or full."""

import contextlib
import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass

from rl_config.support.redaction import redacted
from rl_config.support.retries import retry_delay
from rl_config.support.terminal import printable
from rl_rollout.hosts.failure import Failure

log = logging.getLogger(__name__)

# Before the model's first turn a try is cheap, and should take a session soon after one is free. So the delay
# between such tries grows only this many times.
_GROWTH_BEFORE_TURN = 2
# What a try may take beyond its delay. After a longer quiet, a refusal belongs to a new outage.
_SLACK_SECONDS = 5.0


class TryAgain(Exception):
    """The episode should start again after a while. Repeating only the call could make a move twice."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds


@dataclass
class Refusals:
    """What one episode has met, over all its tries."""

    count: int = 0
    after_turn_at: float | None = None
    """When it was first refused after the model had acted."""


@dataclass
class _Spell:
    """Refusals with no success between them. All episodes share it, so that they don't each wait in turn."""

    began_at: float
    last_at: float


class ServerWatch:
    """What all episodes of one environment or agent have seen of its server."""

    def __init__(self, key: str, limit_seconds: float) -> None:
        self._key, self._limit = key, limit_seconds
        self._spells: dict[bool, _Spell] = {}
        """By whether the model had acted."""
        self._open_episodes = 0
        self._answered_at = 0.0
        self._warned = False

    @contextlib.contextmanager
    def open_episode(self) -> Iterator[None]:
        """Goes around an episode that has its session. While there is one, a full server is worth waiting for."""
        self._open_episodes += 1
        try:
            yield
        finally:
            self._open_episodes -= 1
            self._spells.pop(False, None)

    def answered(self) -> None:
        """Notes that a call after one of the model's turns has worked."""
        self._answered_at = time.monotonic()
        self._spells.pop(True, None)

    def check(self, failure: Failure, refusals: Refusals, *, acted: bool) -> None:
        """Raises `TryAgain`, or an outage once the time for that is up. It returns if the server isn't at fault."""
        if not failure.server or failure.fatal:
            return
        now = time.monotonic()
        if not acted:
            refusals.after_turn_at = None
        elif refusals.after_turn_at is None:
            refusals.after_turn_at = now
        elif failure.server == "down" and self._answered_at > refusals.after_turn_at:
            # It has answered since, so the model's move is the cause. That must not be a way around a penalty.
            return
        spell = self._spells.get(acted)
        if not spell or now - spell.last_at > self._limit + _SLACK_SECONDS or (self._open_episodes and not acted):
            spell = self._spells[acted] = _Spell(now, now)
        spell.last_at = now
        left = min(spell.began_at, refusals.after_turn_at or now) + self._limit - now
        if left <= 0:
            text = f"Its server was {failure.server} for {self._limit:g} s (rollout.tool_timeout_seconds)."
            raise Failure(text, f"{text} {failure.detail}", outage=True)
        if not self._warned:
            self._warned = True
            detail = printable(redacted(failure.detail))
            log.warning("%s: its server is down or full, so episodes wait and start again. %s", self._key, detail)
        refusals.count += 1
        failures = refusals.count if acted else min(refusals.count, _GROWTH_BEFORE_TURN)
        raise TryAgain(min(retry_delay(failures), left))
