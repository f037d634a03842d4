"""The policy for HTTP requests that go wrong: which are tried again, and after how long."""

import email.utils
import math
import random
import time
from contextlib import suppress

FIRST_DELAY_SECONDS = 0.5
LONGEST_DELAY_SECONDS = 30.0
LONGEST_RETRY_AFTER_SECONDS = 300.0
"""A server that asks for a longer wait counts as down."""
# Five retries then span a minute, after which most rate limits start afresh.
_RATE_LIMIT_FACTOR = 4
# Not the global generator, whose state belongs to the run.
_JITTER = random.Random()


def is_temporary(status: int) -> bool:
    """Whether a request that got this status may go better next time. So may one that got no answer."""
    return status in (408, 429) or (status >= 500 and status != 501)


def retry_after(header: str | None) -> float:
    """The seconds that a `Retry-After` header asks for, as a number or as a date. 0 if it asks for none."""
    with suppress(ValueError):
        seconds = float(header or 0)
        return 0.0 if math.isnan(seconds) else max(seconds, 0.0)
    date = email.utils.parsedate_tz(header)
    return max(email.utils.mktime_tz(date) - time.time(), 0.0) if date else 0.0


def retry_delay(failures: int, status: int = 0, asked_seconds: float = 0.0) -> float:
    """The seconds to wait after a request's `failures`-th failure. `status` is 0 if it got no answer."""
    seconds = FIRST_DELAY_SECONDS * 2.0 ** min(max(failures - 1, 0), 16)
    if status == 429:
        seconds *= _RATE_LIMIT_FACTOR
    return max(min(seconds, LONGEST_DELAY_SECONDS) * _JITTER.uniform(1, 1.15), asked_seconds)
