"""Describe where a reward function failed, leaving out the frames that only lead to it."""

import asyncio
import importlib
import os
import traceback
from collections.abc import Iterable
from typing import Any

OUR_FOLDER = os.path.dirname(__file__) + os.sep
_MACHINERY = (OUR_FOLDER, "<frozen ", *(os.path.dirname(str(m.__file__)) + os.sep for m in (asyncio, importlib)))


def own_frames(frames: Iterable[traceback.FrameSummary]) -> traceback.StackSummary:
    return traceback.StackSummary.from_list([frame for frame in frames if not frame.filename.startswith(_MACHINERY)])


def own_traceback(error: BaseException) -> str:
    report = traceback.TracebackException.from_exception(error)
    report.stack = own_frames(report.stack)
    return "".join(report.format()).rstrip()


def waiting_at(coroutine: Any) -> str:
    """The chain of `await`s in which a coroutine is suspended."""
    frames = []
    while frame := getattr(coroutine, "cr_frame", None):
        frames.append((frame, frame.f_lineno))
        coroutine = coroutine.cr_await
    return "".join(own_frames(traceback.StackSummary.extract(frames)).format()).rstrip()


def dumped_at(dump: str) -> str:
    """The reward's part of a faulthandler dump, which lists the innermost frame first."""
    frames: list[str] = []
    for line in dump.splitlines():
        if OUR_FOLDER in line:
            break
        if line.startswith("  File ") and not any(part in line for part in _MACHINERY):
            frames.insert(0, line)
    return "\n".join(frames[-10:])


def located(message: str, where: str) -> str:
    return f"{message}, at:\n{where}" if where else message
