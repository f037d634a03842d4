"""Signals that come twice."""

import asyncio
import gc
import signal
import threading
import time

import pytest

from rl_trainer.errors import Interrupted
from rl_trainer.run.signals import deferred_signals
from rl_trainer.runtime.events import Events


def test_a_launchers_echo_is_no_second_request(monkeypatch):
    # The echo comes while the handler waits for it, however busy the machine is.
    monkeypatch.setattr(time, "sleep", lambda _: signal.raise_signal(signal.SIGINT))
    with deferred_signals() as check:
        signal.raise_signal(signal.SIGINT)
        with pytest.raises(Interrupted):
            check()
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("turns", range(1, 5))
def test_the_event_loop_outlives_a_ctrl_c_in_a_task(monkeypatch, caplog, turns):
    """Each turn outlasts the poll, so the interrupt comes at each stage of the loop's stopping."""
    monkeypatch.setattr("rl_trainer.runtime.events._POLL_SECONDS", 0.001)
    events = Events()

    async def sampler():
        for _ in range(turns):
            time.sleep(0.005)
            await asyncio.sleep(0)
        raise KeyboardInterrupt

    async def step():
        own = asyncio.create_task(sampler())
        await asyncio.wait([own])

    with pytest.raises(KeyboardInterrupt):
        events.wait(step(), lambda: None)
    time.sleep(0.05)
    assert "rl-events" in [thread.name for thread in threading.enumerate()]
    assert events.wait(asyncio.sleep(0.01, "on"), lambda: None) == "on"
    events.close()
    gc.collect()
    assert not caplog.text
