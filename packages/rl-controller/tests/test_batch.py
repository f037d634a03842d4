import copy
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict

from rl_controller import Batch, DataProto, Trajectory, columns

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=25)
row_lengths = st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), max_size=9)


def trajectory(index=0, prompt=2, response=3, **changes):
    ids = [100 * index + position for position in range(response)]
    fields = {
        "prompt_ids": [index] * prompt,
        "response_ids": ids,
        "loss_mask": [token % 2 == 0 for token in ids],
        "logprobs": [-token / 4 for token in ids],
        "versions": [(0, index)],
        "finish_reason": "length" if index % 2 else "stop",
        "group_id": 7 - index % 3,
        "episode_id": index,
        "row": {"question": f"q{index}"},
        "columns": {"routes": [[token, -token] for token in ids]},
    }
    return Trajectory(**fields | changes)


def build(lengths):
    """A batch, and the same rows as plain dictionaries."""
    trajectories = [trajectory(index, *pair) for index, pair in enumerate(lengths)]
    same_name = ["prompt_ids", "response_ids", "loss_mask", "group_id", "episode_id", "truncated", "row", "versions"]
    rows = [
        {name: getattr(t, name) for name in same_name} | {"sampler_logprobs": t.logprobs} | t.columns
        for t in trajectories
    ]
    return Batch.from_trajectories(trajectories), rows


def plain(batch):
    columns = dict(batch.non_tensor_batch)
    for name, column in batch.batch.items():
        columns[name] = [row.tolist() for row in batch.rows(name)] if column.is_nested else column.tolist()
    return [{name: values[row] for name, values in columns.items()} for row in range(len(batch))]


@pytest.fixture
def batch():
    return build([(2, 3), (1, 0), (4, 1), (2, 2)])[0]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("loss_mask", [True]),
        ("logprobs", []),
        ("columns", {"columns": [1]}),
        ("versions", [(2, 0), (0, 1)]),
        ("versions", [(0, 0), (4, 1)]),
        ("finish_reason", "abort"),
    ],
)
def test_trajectory_names_the_bad_field(name, value):
    with pytest.raises(ValueError, match=name):
        trajectory(**{name: value})


@seeded
@given(row_lengths, st.integers(1, 11))
def test_chunk_and_concat_round_trip(lengths, chunks):
    batch, rows = build(lengths)
    parts = batch.chunk(chunks)
    sizes = [len(part) for part in parts]
    assert len(parts) == chunks
    assert max(sizes) - min(sizes) <= 1
    assert [row for part in parts for row in plain(part)] == rows
    assert plain(Batch.concat(parts)) == rows


@seeded
@given(row_lengths, st.integers(1, 11))
def test_split_matches_list_slices(lengths, size):
    batch, rows = build(lengths)
    assert [plain(part) for part in batch.split(size)] == [rows[i : i + size] for i in range(0, len(rows), size)]


@seeded
@given(row_lengths, st.data())
def test_selection_matches_lists(lengths, data):
    batch, rows = build(lengths)
    count = len(rows)
    cut = data.draw(st.slices(count))
    indices = data.draw(st.lists(st.integers(-count, count - 1), max_size=12)) if count else []
    mask = data.draw(st.lists(st.booleans(), min_size=count, max_size=count))
    assert plain(batch[cut]) == rows[cut]
    assert plain(batch[indices]) == plain(batch[torch.tensor(indices)]) == [rows[i] for i in indices]
    assert plain(batch[indices][::-1]) == [rows[i] for i in reversed(indices)]
    kept = [row for row, keep in zip(rows, mask, strict=True) if keep]
    assert plain(batch[mask]) == plain(batch[torch.tensor(mask, dtype=torch.bool)]) == kept


@seeded
@given(row_lengths)
def test_pickle_and_deepcopy_round_trip(lengths):
    batch, rows = build(lengths)
    batch.meta_info["step"] = 3
    for clone in pickle.loads(pickle.dumps(batch)), copy.deepcopy(batch):
        assert plain(clone) == rows
        assert clone.meta_info == {"step": 3}
        clone.flat("response_ids").fill_(-1)
    assert plain(batch) == rows


def test_a_pickle_carries_only_its_own_rows():
    large = torch.zeros(1000, 100)
    whole = Batch.from_dict({"dense": large, "response_ids": list(large)})
    views = whole[:2].with_columns(dense=large[:2]).with_tokens(score=large.flatten()[:200])
    for small in whole[:2], whole.chunk(100)[3], views:
        assert len(pickle.dumps(small)) < large.nbytes / 20


@pytest.mark.parametrize("lengths", [[], [(0, 0)], [(2, 3)]])
def test_column_types_do_not_depend_on_the_rows(lengths):
    batch, _ = build(lengths)
    names = ["prompt_ids", "response_ids", "group_id", "episode_id", "loss_mask", "truncated", "sampler_logprobs"]
    assert [batch[name].dtype for name in names] == [torch.int64] * 4 + [torch.bool] * 2 + [torch.float32]


def test_ragged_columns_store_no_padding(batch):
    assert batch["response_ids"].layout == torch.jagged
    assert batch.flat("response_ids").tolist() == [0, 1, 2, 200, 300, 301]
    assert batch.lengths("response_ids") == [3, 0, 1, 2]
    assert batch.flat("routes").shape == (6, 2)
    assert batch[[]].flat("routes").shape == (0, 2)


def test_from_dict_tells_ragged_from_dense():
    batch = DataProto.from_dict(
        {"lists": [[], [1, 2]], "tensors": [[], torch.ones(2, 3, dtype=torch.int8)], "numbers": [0.5, 1.5]},
        {"text": ("a", "b")},
    )
    assert batch.flat("lists").dtype == torch.int64
    assert (batch.flat("tensors").dtype, batch.flat("tensors").shape) == (torch.int8, (2, 3))
    assert batch["numbers"].tolist() == [0.5, 1.5]
    assert batch["text"] == ["a", "b"]
    assert ("text" in batch, "lists" in batch, "other" in batch) == (True, True, False)


def test_constructor_packs_nested_tensors_with_holes():
    padded = torch.arange(8).view(2, 4)
    holes = torch.nested.narrow(padded, 1, torch.tensor([1, 0]), torch.tensor([2, 1]), layout=torch.jagged)
    batch = Batch(TensorDict({"ids": holes}, batch_size=[2]), {}, {})
    assert (batch.flat("ids").tolist(), batch.lengths("ids")) == ([1, 2, 4], [2, 1])


def test_a_batch_needs_no_tensors():
    assert Batch(None, {"text": ["a", "b", "c"]}, {})[1:]["text"] == ["b", "c"]


def test_groups_are_found_by_id(batch):
    assert batch.groups() == [[0, 3], [1], [2]]
    assert Batch.from_dict(non_tensors={"group_id": ["b", "a", "b"]}).groups() == [[0, 2], [1]]


def test_with_tokens_cuts_like_the_response_and_keeps_gradients(batch):
    values = torch.arange(6.0, requires_grad=True)
    scored = batch.with_tokens(score=values * 2)
    assert [row.tolist() for row in scored.rows("score")] == [[0, 2, 4], [], [6], [8, 10]]
    assert copy.deepcopy(scored).flat("score").tolist() == [0, 2, 4, 6, 8, 10]
    scored[[3]].flat("score").sum().backward()
    assert values.grad.tolist() == [0, 0, 0, 0, 2, 2]


def test_batches_cross_inference_mode(batch):
    with torch.inference_mode():
        inside = batch[[0, 3]].with_tokens(score=torch.ones(5))
    assert Batch.concat(inside.chunk(2)).to("cpu").flat("score").tolist() == [1] * 5


def test_select_and_union(batch):
    batch = batch.with_columns(reward=torch.tensor([1, torch.nan, 0, 1]))
    left = batch.select(["response_ids", "reward"], [])
    assert set(plain(left)[0]) == {"response_ids", "reward"}
    assert set(plain(left.union(batch[:]))[0]) == set(plain(batch)[0])


def test_to_moves_every_tensor(batch):
    moved = batch.to("meta")
    assert {column.device.type for column in moved.batch.values()} == {"meta"}
    assert moved["response_ids"].offsets().is_meta


def test_concat_ignores_the_columns_of_empty_batches_and_merges_metadata(batch):
    batch.meta_info.update(rank=1, step=2)
    joined = Batch.concat([Batch(meta_info={"rank": 0}), batch])
    assert plain(joined) == plain(batch)
    assert joined.meta_info == {"rank": 0, "step": 2}


def test_results_are_independent_of_the_original(batch):
    batch.meta_info["step"] = 1
    before = copy.deepcopy(batch)
    with_own_tensors = [batch[:], *batch.chunk(1), *batch.split(9), Batch.concat([batch])]
    for result in with_own_tensors:
        result.flat("response_ids").zero_()
        result["group_id"].zero_()
    for result in [
        *with_own_tensors,
        batch.select(),
        batch.to("cpu"),
        batch.union(Batch.from_dict({"extra": torch.ones(4)}, meta_info={"other": 1})),
        batch.with_columns(group_id=torch.ones(4)),
        batch.with_tokens(loss_mask=torch.ones(6)),
        Batch(batch.batch, batch.non_tensor_batch, batch.meta_info),
    ]:
        result.meta_info["step"] = 2
        result.batch["added"] = torch.ones(4)
        result["row"].clear()
    assert plain(batch) == plain(before)
    assert batch.meta_info == {"step": 1}


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda b: Batch.from_dict({"a": torch.ones(2), "b": [[1]]}), ValueError, "'b' has 1 rows.* 2"),
        (lambda b: Batch(b.batch, {"text": ["a"]}), ValueError, "'text' has 1 rows.* 4"),
        (lambda b: Batch(b.batch, {"text": "abcd"}), ValueError, "'text' is a single str"),
        (lambda b: Batch.from_dict({"text": ["a"]}), ValueError, "'text' is not numeric"),
        (lambda b: Batch.from_dict({"a": [torch.ones(1, 2), torch.ones(1, 3)]}), ValueError, "'a'"),
        (lambda b: b.with_columns(reward=torch.ones(3)), ValueError, "'reward' has 3 rows"),
        (lambda b: b.with_columns(reward=torch.tensor(1)), ValueError, "'reward' is a single number"),
        (lambda b: b.with_columns(row=torch.ones(4)), ValueError, "'row' is given both"),
        (lambda b: b.with_tokens(score=torch.ones(4)), ValueError, "'score'.* 6 response tokens"),
        (lambda b: b.union(Batch.from_dict({"a": [1]})), ValueError, "'a' has 1 rows"),
        (lambda b: b.union(b.with_tokens(loss_mask=torch.ones(6))), ValueError, "'loss_mask' differs"),
        (lambda b: b.union(Batch(None, {"row": [0] * 4})), ValueError, "'row' differs"),
        (lambda b: Batch.concat([b, b.with_columns(a=torch.ones(4))]), ValueError, "'a' is missing"),
        (lambda b: Batch.concat([b, b.with_columns(routes=torch.ones(4))]), ValueError, "'routes' is ragged in some"),
        (lambda b: Batch.concat([]), ValueError, "no batches"),
        (lambda b: Batch.from_trajectories([trajectory(), trajectory(columns={})]), ValueError, "'routes' is missing"),
        (lambda b: Batch.from_trajectories([trajectory(columns={"loss_mask": [1] * 3})]), ValueError, "built-in"),
        (lambda b: b.flat("group_id"), ValueError, "'group_id' is not ragged"),
        (lambda b: b.chunk(0), ValueError, "at least 1"),
        (lambda b: b.split(-1), ValueError, "at least 1"),
        (lambda b: b["rewards"], KeyError, "'rewards'.*response_ids"),
        (lambda b: b[4], IndexError, "out of range"),
        (lambda b: b[[0.5]], TypeError, "list of indices"),
        (lambda b: b[[4]], IndexError, "4"),
        (lambda b: b[[True]], IndexError, "mask"),
    ],
)
def test_mistakes_are_named(batch, action, error, message):
    with pytest.raises(error, match=message):
        action(batch)


@pytest.mark.parametrize("seed", range(8))
def test_rows_copied_in_runs_are_those_picked_one_by_one(seed, monkeypatch):
    random = np.random.default_rng(seed)

    def part(size):
        lengths = random.integers(0, 4, size).tolist()
        wide = [torch.randn(length, 2, 3).bfloat16() for length in lengths]
        flags = [torch.rand(length) > 0.5 for length in lengths]
        return Batch.from_dict({"wide": wide, "flags": flags, "dense": torch.randn(size, 2)})

    parts = [part(size) for size in random.integers(1, 6, 1 + seed % 3)]
    starts = random.integers(0, total := sum(map(len, parts)), 4)
    rows = [row for start in starts for row in range(start, min(start + 3, total))]
    expected = Batch.concat(parts)[rows]
    monkeypatch.setattr(columns, "_HUGE_PAGE_BYTES", 0)
    monkeypatch.setattr(columns, "_RUN_BYTES", 0)
    found = Batch._join(parts, rows)
    for name in ("wide", "flags", "dense"):
        assert found[name].dtype == expected[name].dtype
        assert columns.equal(found[name], expected[name])
