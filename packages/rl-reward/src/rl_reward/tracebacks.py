"""Describe where a reward function failed, leaving out the frames that only lead to it."""

import os
import traceback
from collections.abc import Iterable
from typing import Any

from rl_config.support.process import MACHINERY

OUR_FOLDER = os.path.dirname(__file__) + os.sep
_MACHINERY = (OUR_FOLDER, *MACHINERY)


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
