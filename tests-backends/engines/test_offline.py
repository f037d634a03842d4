"""SFT's and DPO's loss and gradient on each engine and under each cut, against plain transformers."""

import random

import pytest
import torch
import torch.distributed as dist

import tiny
from engine_contract import LANGUAGE, Layout, Reference, assert_gradients, fsdp, over
from rl_controller import Batch
from rl_controller.shares import Outline, share_out
from rl_trainer.algorithms import coupled_loss, token_weights
from rl_trainer.algorithms.coupled import LinearLoss
from rl_trainer.algorithms.dpo import PreferenceLoss

ONLY = [LANGUAGE]
LAYOUTS = [
    fsdp(1, heads=ONLY),
    fsdp(1, "recurrent", heads=ONLY),
    fsdp(3, heads=ONLY),
    fsdp(2, "qwen2", sequence=2, heads=ONLY),
    Layout("megatron", 2, "llama", heads=ONLY),
    Layout("megatron", 2, "llama", {"pipeline": 2}, heads=ONLY),
    Layout("veomni", 2, "qwen3-moe", {"expert": 2}, heads=ONLY),
]
BETA, PAIRS = 0.3, 4


def pairs():
    """Uneven pairs in no order. Two have one prompt, and one has two rows for a side, as a rewriting template gives."""
    rng = random.Random(0)
    prompts = [tiny.random_ids(rng, n, n) for n in (1, 20, 9)]
    sides = [(group, chosen) for group in range(PAIRS) for chosen in (True, False)] + [(2, True)]
    rng.shuffle(sides)
    batch = tiny.weighted_batch([(prompts[group % 3], tiny.random_ids(rng, 2, 19)) for group, _ in sides], rng)
    groups, chosen = map(torch.tensor, zip(*sides, strict=True))
    return batch.with_columns(group_id=groups, chosen=chosen)


def plain_logprobs(model, batch):
    rows = zip(batch.rows("prompt_ids"), batch.rows("response_ids"), batch.rows("loss_mask"), strict=True)
    return [tiny.logprobs(model, prompt.tolist(), response.tolist()) * mask for prompt, response, mask in rows]


def plain_dpo(model, batch):
    margins = [0.0] * PAIRS
    rows = plain_logprobs(model, batch), batch.rows("ref_logprobs"), batch["group_id"], batch["chosen"]
    for logprobs, reference, group, chosen in zip(*rows, strict=True):
        margins[group] += (1 if chosen else -1) * BETA * (logprobs.sum() - reference.sum())
    return -torch.nn.functional.logsigmoid(torch.stack(margins)).mean()


def plain_sft(model, batch):
    return -torch.cat(plain_logprobs(model, batch)).sum() / batch.flat("loss_mask").sum()


def from_all_shares(engine, value):
    """The value of each data-parallel rank, in their order."""
    values = [(engine.data_parallel, value)] * (dist.get_world_size() if dist.is_initialized() else 1)
    if len(values) > 1:
        dist.all_gather_object(values, values[0])
    return [value for place, value in sorted(values, key=lambda pair: pair[0].rank) if place.collects]


def shares(engine, batch):
    return share_out([Outline.of(batch)], engine.data_parallel.size)


def backward(engine, batch, loss):
    own = batch[shares(engine, batch)[engine.data_parallel.rank]]
    return sum(from_all_shares(engine, engine.forward_backward(own, loss)["loss"]))


def score(engine, batch):
    rows = shares(engine, batch)
    own = batch[rows[engine.data_parallel.rank]]
    parts = from_all_shares(engine, own.with_tokens(scores=engine.forward(own).logprobs))
    return Batch.concat(parts)[torch.tensor([row for share in rows for row in share]).argsort()].flat("scores")


@over(LAYOUTS)
def test_losses_and_gradients_equal_transformers_under_every_cut(layout, head):
    def check():
        batch, reference = pairs(), Reference(layout.path, head)
        with torch.no_grad():
            near = torch.cat(plain_logprobs(reference.model, batch))
        noise = torch.randn(len(near), generator=torch.Generator().manual_seed(0))
        batch = batch.with_tokens(ref_logprobs=(near + noise) * batch.flat("loss_mask"), weights=-token_weights(batch))
        whole, preference = batch.select(), PreferenceLoss(BETA, PAIRS)
        whole.meta_info["whole_groups"] = True

        def coupled(engine):
            linear, loss, metrics = coupled_loss(batch, score(engine, batch), preference)
            backward(engine, linear, loss)
            return metrics["loss"]

        ways = [
            (plain_sft, lambda engine: backward(engine, batch, LinearLoss("weights"))),
            (plain_dpo, lambda engine: backward(engine, whole, preference.of_whole_pairs)),
            (plain_dpo, coupled),
        ]
        cuts = [{"max_tokens_per_micro_batch": tokens} for tokens in (24, 64, 4096)]
        cuts += [{"max_tokens_per_micro_batch": None, "micro_batch_size": rows * layout.devices} for rows in (1, 3)]
        for cut in cuts:
            engine = layout.engine(head, **cut)
            reference.model.zero_grad()
            # The gradient adds up over the ways, and is compared after each.
            for plain, way in ways:
                (wanted := plain(reference.model, batch)).backward()
                assert way(engine) == pytest.approx(wanted.item(), abs=1e-4), cut
                assert_gradients(engine, reference)
            del engine

    layout.run(check)


@over([fsdp(2, heads=ONLY), Layout("megatron", 1, "llama", heads=ONLY), Layout("veomni", 1, "llama", heads=ONLY)])
def test_a_loss_that_is_no_scalar_says_what_to_do(layout, head):
    def check():
        with pytest.raises(ValueError, match=r"a tensor of shape \(\d+,\) as its loss.*`\.sum\(\)`"):
            layout.engine(head).forward_backward(pairs(), lambda outputs, batch: (outputs.logprobs, {}))

    layout.run(check)
