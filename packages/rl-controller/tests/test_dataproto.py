"""The methods that users of verl know."""

import numpy as np
import pytest
import torch

from rl_controller import DataProto, pad_dataproto_to_divisor, unpad_dataproto


@pytest.fixture
def data():
    ids = torch.nested.nested_tensor([torch.arange(length) for length in (1, 3, 2)], layout=torch.jagged)
    columns = {"x": torch.arange(3), "ids": ids, "uid": np.array(["a", "b", "c"], dtype=object)}
    return DataProto.from_single_dict(columns, meta_info={"step": [1]})


def rows(data):
    """The rows as letters, once the columns are seen to agree."""
    numbers = data.batch["x"].tolist()
    assert data.lengths("ids") == [(1, 3, 2)[number] for number in numbers]
    assert data.non_tensor_batch["uid"].tolist() == ["abc"[number] for number in numbers]
    return "".join(data.non_tensor_batch["uid"])


def test_picking_rows_keeps_arrays_as_arrays(data):
    assert rows(data.slice(1)) == "bc"
    assert rows(data.slice(None, None, 2)) == "ac"
    assert rows(data.select_idxs(np.arange(3)[::-1])) == "cba"
    assert rows(data.select_idxs(data.non_tensor_batch["uid"] == "b")) == "b"
    assert rows(data.select_idxs([])) == ""
    assert rows(data.repeat()) == "aabbcc"
    assert rows(data.repeat(2, interleave=False)) == "abcabc"
    assert rows(DataProto.concat(data.chunk(2)).union(data)) == "abc"


def test_a_number_picks_one_row(data):
    row = data[-2]
    assert (row.batch["x"].item(), row.batch["ids"].tolist()) == (1, [0, 1, 2])
    assert (row.non_tensor_batch, row.meta_info) == ({"uid": "b"}, {"step": [1]})
    assert [row.non_tensor_batch["uid"] for row in data] == ["a", "b", "c"]


def test_pop_rename_and_reorder_act_in_place(data):
    data.reorder(torch.tensor([2, 0, 1]))
    assert rows(data) == "cab"
    data.batch["y"] = torch.ones(3)
    assert data.rename(["x", "y"], ["y", "x"]).rename("uid", "name") is data
    taken = data.pop(["y"], ["name"], ["step"])
    assert (taken["y"].tolist(), taken["name"].tolist(), taken.meta_info) == ([2, 0, 1], list("cab"), {"step": [1]})
    assert (set(data.batch.keys()), data.non_tensor_batch, data.meta_info) == ({"x", "ids"}, {}, {})


def test_select_can_copy_the_objects(data):
    data.select(deepcopy=True).meta_info["step"].append(2)
    data.select().meta_info["step"].append(3)
    assert data.meta_info == {"step": [1, 3]}


def test_the_iterator_covers_each_epoch_and_shuffles_by_seed(data):
    def shuffled(seed):
        return "".join(map(rows, data.make_iterator(3, 6, seed, {"shuffle": True})))

    assert list(map(rows, data.make_iterator(2, epochs=2))) == ["ab", "c", "ab", "c"]
    assert shuffled(1) == shuffled(1) != shuffled(2)


def test_to_tensordict_holds_everything(data):
    whole = data.to_tensordict()
    assert (whole["x"].tolist(), list(whole["uid"]), whole["step"]) == ([0, 1, 2], list("abc"), [1])


@pytest.mark.parametrize(("divisor", "padded"), [(3, "abc"), (4, "abca"), (8, "abcabcab")])
def test_padding_repeats_rows_and_comes_off(data, divisor, padded):
    longer, added = pad_dataproto_to_divisor(data, divisor)
    assert (rows(longer), rows(unpad_dataproto(longer, added))) == (padded, "abc")


def test_large_columns_are_gathered_like_small_ones():
    values = torch.arange(2**21, dtype=torch.int32)
    ids = values.tensor_split([0, 5, 2**20])
    data = DataProto.from_dict({"x": values.view(4, 2, -1), "ids": ids, "small": torch.arange(4)})
    for order in [3, 0, 1, 1, 2], [0], []:
        for picked in data[order], DataProto._join(data.chunk(3), order):
            assert torch.equal(picked["x"], data["x"][order])
            assert torch.equal(picked.flat("ids"), torch.cat([values[:0], *(ids[row] for row in order)]))
            assert (picked.lengths("ids"), picked["small"].tolist()) == ([len(ids[row]) for row in order], order)


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda d: d.pop(["x", "absent"]), KeyError, "absent"),
        (lambda d: d.rename("absent", "y"), KeyError, "absent"),
        (lambda d: d.rename("x", "uid"), ValueError, "the same name"),
        (lambda d: d.rename(["x"], []), ValueError, "1 old_keys but 0"),
        (lambda d: d.union(DataProto(None, {"uid": np.array(list("abd"))})), ValueError, "'uid' differs"),
        (lambda d: DataProto.from_dict({"x": torch.ones(2, 2)}, num_batch_dims=2), ValueError, "num_batch_dims"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(data, action, error, message):
    with pytest.raises(error, match=message):
        action(data)
    assert rows(data) == "abc"
