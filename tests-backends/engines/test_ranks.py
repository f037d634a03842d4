"""The other tests here assert inside ranks, so they are only as good as the report of a rank's failure."""

import multiprocessing
import os
import time

import pytest

import ranks

pytestmark = pytest.mark.fsdp


@pytest.mark.parametrize(
    ("action", "seconds", "message"),
    [
        (lambda: 1 / 0, 30, "(?s)Rank 1 of 2 failed.*ZeroDivisionError"),
        (lambda: os._exit(3), 30, "exit code 3"),
        (lambda: None, 0.5, r"Ranks \[0.* still running"),
    ],
)
def test_a_failure_is_reported_and_no_rank_is_left(action, seconds, message):
    with pytest.raises(ranks.RankFailure, match=message):
        ranks.run(2, lambda: action() if os.environ["RANK"] == "1" else time.sleep(60), seconds=seconds)
    assert not multiprocessing.active_children()
