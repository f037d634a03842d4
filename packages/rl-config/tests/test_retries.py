import email.utils
import time

import pytest

from rl_config.support.retries import is_temporary, retry_after, retry_delay


def test_only_what_may_pass_is_tried_again():
    assert all(map(is_temporary, [408, 429, 500, 502, 503, 504, 529]))
    assert not any(map(is_temporary, [301, 400, 401, 404, 422, 501]))


def test_delays_double_up_to_a_limit_and_are_never_less_than_the_server_asks():
    for arguments, least in [((1,), 0.5), ((3, 503), 2), ((1, 429), 2), ((10_000,), 30), ((1, 503, 90), 90)]:
        assert least <= retry_delay(*arguments) <= least * 1.15


def test_retry_after_is_seconds_or_a_date():
    assert [retry_after(header) for header in ("7", None, "", "soon", "-3", "nan")] == [7, 0, 0, 0, 0, 0]
    assert retry_after(email.utils.formatdate(time.time() + 100, usegmt=True)) == pytest.approx(100, abs=10)
