import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rl_controller import Batch, Dispatch
from rl_controller.dispatch import Call, split_call, split_over_mesh
from rl_controller.remote import describe, stand_in
from rl_controller.shares import share_rows, share_tokens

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


def tokens(share, groups, prompts, responses):
    pieces = [[row for row in group if row in share] for group in groups]
    return sum(prompts[piece[0]] + sum(responses[row] for row in piece) for piece in pieces if piece)


@seeded
@given(st.lists(st.tuples(st.integers(0, 5), st.integers(1, 300)), max_size=40), st.integers(1, 6), st.integers(0, 60))
def test_shares_have_about_equal_tokens(rows, ranks, scale):
    ids, responses = [row[0] for row in rows], [row[1] for row in rows]
    prompts = [scale * group_id for group_id in ids]
    groups = [[row for row, other in enumerate(ids) if other == group_id] for group_id in set(ids)]
    shares = share_tokens(groups, prompts, responses, ranks)
    assert shares == share_tokens(groups, prompts, responses, ranks)
    assert len(shares) == ranks
    assert sorted(row for share in shares for row in share) == list(range(len(rows)))
    loads = [tokens(share, groups, prompts, responses) for share in shares]
    # Nothing finer than a row and its prompt can be moved, and each rank may add a copy of every prompt.
    even = sum(responses) / ranks + sum(prompts[group[0]] for group in groups)
    assert max(loads) <= 1.05**2 * (even + max(responses, default=0) + max(prompts, default=0))


@pytest.mark.parametrize(
    ("prompt", "responses", "group_ids", "shares"),
    [
        (1, [30, 100, 30, 30], [0, 1, 2, 3], [[0, 2, 3], [1]]),
        (10, [50, 52, 50, 48], [0, 0, 1, 1], [[0, 1], [2, 3]]),
        (10, [50, 50, 50, 50], [0, 0, 0, 0], [[0, 1], [2, 3]]),
        (1000, [5, 5, 5, 5], [0, 0, 0, 0], [[], [0, 1, 2, 3]]),
        (10, [9, 9, 9, 9], [0, 1, 2, 3], [[0, 1], [2, 3]]),
    ],
)
def test_a_group_is_divided_only_where_that_pays(prompt, responses, group_ids, shares):
    batch = Batch.from_dict(
        {"prompt_ids": [[0] * prompt] * len(responses), "response_ids": [[0] * length for length in responses]},
        {"group_id": group_ids, "row": range(len(responses))},
    )
    calls, _ = split_call(Dispatch.DP_COMPUTE_METRIC, Call((batch,), {}), 2)
    assert sorted(call.args[0]["row"] for call in calls) == shares


def test_consecutive_shares_for_other_processes_are_views():
    batch = numbered(5)
    calls, _ = split_call(Dispatch.DP_COMPUTE_PROTO, Call((batch,), {}), 2, copy=False)
    calls[1].args[0]["number"].zero_()
    calls[1].args[0].flat("ids").zero_()
    assert (batch["number"].tolist(), batch.flat("ids").tolist()) == ([0, 1, 2, 0, 0], [1, 2, 2, 0])


def test_a_mesh_shares_by_dp_rank_and_collects_in_dp_order():
    places = [(1, False), (0, True), (1, True), (0, False)]
    calls, join = split_over_mesh("actor", places, Call((numbered(5, grouped=True),), {}))
    assert [call.args[0]["number"].tolist() for call in calls] == [[1, 4], [0, 2, 3], [1, 4], [0, 2, 3]]
    assert join([None, calls[1].args[0], calls[2].args[0], None])["number"].tolist() == [0, 1, 2, 3, 4]
    assert join(list("abcd")) == ["b", "c"]
    for bad, message in ([(0, True), None], "rank 1 has not called"), ([(0, True), (0, True)], "has 2 ranks"):
        with pytest.raises(ValueError, match=message):
            split_over_mesh("actor", bad, Call((numbered(2),), {}))


def test_a_share_of_a_remote_batch_names_only_the_results_that_hold_its_rows():
    calls, join = split_call(Dispatch.DP_COMPUTE_PROTO, Call((numbered(6),), {}), 3)
    parts = [call.args[0].union(Batch(None, {"from": [f"rank{rank}"] * 2})) for rank, call in enumerate(calls)]
    remote = join([stand_in(describe(part), Batch.select, part) for part in parts])
    message = pickle.dumps(split_call(Dispatch.DP_COMPUTE_PROTO, Call((remote,), {}), 2).calls[1].args[0])
    assert b"rank0" not in message
    assert pickle.loads(message)["from"] == ["rank1", "rank2", "rank2"]
