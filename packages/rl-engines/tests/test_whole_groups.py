"""Cuts that keep groups whole, and loss functions that return the wrong thing."""

import random

import pytest
import torch

import tiny
from rl_config import EngineConfig, ModelConfig
from rl_controller.shares import Outline, share_out
from rl_engines import EngineRegistry
from rl_engines.micro_batches import cut_packed, cut_padded, cut_rows, packed_tokens, sequences_of


def build(**settings):
    model = ModelConfig(path=tiny.model_path(), dtype="float32")
    return EngineRegistry.new("language_model", model, EngineConfig(**settings), tiny.device())


def grouped_batch(rng):
    """Groups of 1 to 4 rows, in no order. Some groups have the same prompt, or even the same rows."""
    prompts, responses = ([tiny.random_ids(rng, 1, 30) for _ in range(count)] for count in (3, 6))
    groups = [(number, rng.choice(prompts)) for number in range(rng.randint(1, 8))]
    rows = [(number, prompt, rng.choice(responses)) for number, prompt in groups for _ in range(rng.randint(1, 4))]
    rng.shuffle(rows)
    batch = tiny.weighted_batch([row[1:] for row in rows], rng)
    batch = batch.with_columns(group_id=torch.tensor([row[0] for row in rows]))
    batch.meta_info["whole_groups"] = True
    return batch


@pytest.mark.parametrize("seed", range(40))
def test_no_cut_and_no_share_parts_a_group_and_only_a_group_alone_exceeds_a_limit(seed):
    batch = grouped_batch(rng := random.Random(seed))
    sequences, budget, size = sequences_of(batch, tiny.VOCAB), rng.randint(20, 200), rng.randint(1, 6)
    cuts = [
        (cut_packed(sequences, budget, rng.randint(1, 200)), lambda own: packed_tokens(own) <= budget),
        (cut_padded(sequences, budget), lambda own: len(own) * max(each.length for each in own) <= budget),
        (cut_rows(sequences, size), lambda own: len(own) <= size),
        (share_out([Outline.of(batch)], rng.randint(2, 5)), lambda own: True),
        (share_out([Outline.of(batch.select(["group_id"]))], rng.randint(2, 5)), lambda own: True),
    ]
    for parts, fits in cuts:
        assert sorted(row for part in parts for row in part) == list(range(len(batch)))
        groups = [set(batch["group_id"][part].tolist()) for part in parts]
        assert sum(map(len, groups)) == len(batch.groups())
        for part, own in zip(parts, groups, strict=True):
            assert len(own) <= 1 or fits([sequences[row] for row in part])


def test_an_engine_says_which_groups_it_keeps_whole_within_its_limits():
    by_tokens, by_rows = build(max_tokens_per_micro_batch=40), build(micro_batch_size=2)
    assert [by_tokens.keeps_whole(2, tokens) for tokens in (20, 21)] == [True, False]
    assert [by_rows.keeps_whole(rows, 100) for rows in (2, 3)] == [True, False]


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda x: None, "returned None, but it must return a pair"),
        (lambda x: x.sum(), r"returned a tensor of shape \(\).*`return loss, \{\}`"),
        (lambda x: (x.sum(), x.sum()), r"returned \(Tensor, Tensor\)"),
        (lambda x: (x, {}), "must be a scalar tensor"),
        (lambda x: (x.sum().item(), {}), "a value of type float as its loss"),
        (lambda x: (x.detach().sum(), {}), "has no gradient"),
        (lambda x: (x.sum(), {"each": x}), "metric 'each' is a tensor of shape"),
    ],
)
def test_a_loss_function_that_returns_the_wrong_thing_is_told_what_to_do(loss, message):
    with pytest.raises(ValueError, match=message):
        build().forward_backward(tiny.uneven_batch(0), lambda outputs, batch: loss(outputs.logprobs))
