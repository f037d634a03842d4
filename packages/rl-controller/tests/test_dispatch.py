import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rl_controller import Batch, Dispatch
from rl_controller.dispatch import Call, split_call
from rl_controller.shares import share_rows

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)


def numbered(rows, grouped=False):
    tensors = {"number": torch.arange(rows), "ids": [[row] * (row % 3) for row in range(rows)]}
    if grouped:
        tensors["group_id"] = torch.arange(rows) % 3
    return Batch.from_dict(tensors, {"text": [str(row) for row in range(rows)]}, {"step": 4})


def test_one_to_all_never_splits():
    call = Call(([1, 2],), {"b": [3, 4]})
    calls, join = split_call(Dispatch.ONE_TO_ALL, call, 2)
    assert calls == [call, call]
    assert join(["x", "y"]) == ["x", "y"]


@pytest.mark.parametrize("mode", [Dispatch.ALL_TO_ALL, Dispatch.DP_COMPUTE])
def test_lists_give_each_rank_its_item(mode):
    calls, join = split_call(mode, Call(([1, 2],), {"b": [3, 4]}), 2)
    assert calls == [((1,), {"b": 3}), ((2,), {"b": 4})]
    assert join(["x", "y"]) == ["x", "y"]


@pytest.mark.parametrize("other", [5, "ab", [1, 2, 3]])
def test_other_arguments_pass_through_all_to_all_and_are_refused_by_dp_compute(other):
    call = Call(([1, 2], other), {})
    assert split_call(Dispatch.ALL_TO_ALL, call, 2).calls == [call, call]
    with pytest.raises(ValueError, match="list of 2 items"):
        split_call(Dispatch.DP_COMPUTE, call, 2)


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("rows", [0, 1, 5, 7])
def test_any_batch_divides_without_padding_and_returns_in_order(rows, ranks, grouped):
    batch = numbered(rows, grouped)
    calls, join = split_call(Dispatch.DP_COMPUTE_PROTO, Call((batch, "whole"), {"twin": numbered(rows)}), ranks)
    parts = [call.args[0] for call in calls]
    assert len(parts) == ranks
    assert sum(map(len, parts)) == rows
    assert max(map(len, parts)) == -(-rows // ranks)
    for part, call in zip(parts, calls, strict=True):
        assert call.args[1] == "whole"
        assert call.kwargs["twin"]["text"] == part["text"]

    joined = join([part.with_columns(double=2 * part["number"]) for part in parts])
    assert joined["double"].tolist() == [2 * row for row in range(rows)]
    assert (joined["text"], joined.meta_info) == (batch["text"], {"step": 4})
    assert joined.lengths("ids") == batch.lengths("ids")
    assert joined.flat("ids").tolist() == batch.flat("ids").tolist()


def test_metric_calls_keep_interleaved_groups_together_and_return_a_list():
    calls, join = split_call(Dispatch.DP_COMPUTE_METRIC, Call((numbered(7, grouped=True),), {}), 3)
    assert join([call.args[0]["number"].tolist() for call in calls]) == [[0, 3, 6], [1, 4], [2, 5]]


def test_results_of_another_size_are_joined_in_rank_order():
    calls, join = split_call(Dispatch.DP_COMPUTE_PROTO, Call((numbered(6, grouped=True),), {}), 3)
    assert join([call.args[0][::-2] for call in calls])["number"].tolist() == [3, 4, 5]


def test_proto_results_are_batches_or_all_none():
    _, join = split_call(Dispatch.DP_COMPUTE_PROTO, Call((numbered(2),), {}), 2)
    assert join([None, None]) is None
    with pytest.raises(TypeError, match="rank 1 returned dict"):
        join([numbered(1), {}])


def test_data_parallel_calls_need_batches_of_one_size():
    with pytest.raises(TypeError, match="needs a Batch"):
        split_call(Dispatch.DP_COMPUTE_PROTO, Call(([1, 2],), {}), 2)
    with pytest.raises(ValueError, match=r"\[2, 3\]"):
        split_call(Dispatch.DP_COMPUTE_METRIC, Call((numbered(2), numbered(3)), {}), 2)


@pytest.mark.parametrize(
    ("groups", "ranks", "shares"),
    [
        ([[0], [1], [2, 3]], 2, [[2, 3], [0, 1]]),
        ([[0, 1, 2, 3]], 2, [[0, 1], [2, 3]]),
        ([[0, 1], [2, 3], [4, 5]], 2, [[0, 1, 4], [2, 3, 5]]),
        ([[0, 1, 2, 3, 4, 5], [6, 7]], 2, [[0, 1, 2, 3], [4, 5, 6, 7]]),
    ],
)
def test_only_a_group_that_does_not_fit_is_divided(groups, ranks, shares):
    assert sorted(share_rows(groups, ranks)) == sorted(shares)


@seeded
@given(st.lists(st.integers(0, 5), max_size=30), st.integers(1, 8))
def test_every_row_goes_to_one_rank_and_no_rank_is_overloaded(group_ids, ranks):
    groups = [[row for row, other in enumerate(group_ids) if other == group_id] for group_id in set(group_ids)]
    shares = share_rows(groups, ranks)
    assert len(shares) == ranks
    assert sorted(row for share in shares for row in share) == list(range(len(group_ids)))
    assert max(map(len, shares)) == -(-len(group_ids) // ranks)
