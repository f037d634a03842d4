import asyncio
import sys
import threading

import pytest

from rl_config.support.event_loop import LoopThread


async def thread_name():
    return threading.current_thread().name


def test_the_loop_turns_on_its_thread_or_while_paused_on_the_callers():
    async def leave():
        sys.exit(3)

    thread = LoopThread("helper")
    assert isinstance(thread.submit(leave()).exception(), SystemExit)
    assert thread.submit(thread_name()).result() == "helper"
    thread.pause()
    assert thread.loop.run_until_complete(thread_name()) == threading.current_thread().name
    thread.loop.stop()
    thread.resume()
    assert thread.submit(thread_name()).result() == "helper"
    thread.pause()
    thread.close()
    assert thread.loop.is_closed()


def test_closing_ends_main_before_the_other_tasks_and_tells_who_waits():
    ended, started = [], threading.Semaphore(0)

    async def wait(name, seconds_to_end):
        try:
            started.release()
            await asyncio.Future()
        finally:
            await asyncio.sleep(seconds_to_end)
            ended.append(name)

    async def main():
        thread = LoopThread("helper", lambda: wait("main", 0.02))
        waiting = asyncio.create_task(thread.run(wait("other", 0)))
        for _ in range(2):
            await asyncio.to_thread(started.acquire)
        thread.close()
        for work in (waiting, thread.run(thread_name())):
            with pytest.raises(RuntimeError, match="`helper` is closed"):
                await work

    asyncio.run(main())
    assert ended == ["main", "other"]
