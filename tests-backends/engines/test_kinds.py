"""Each kind of layer on two ranks, under LoRA, as a critic and inside a wrapper, against plain transformers."""

import pytest
import torch
from transformers import AutoModelForImageTextToText

import published
import tiny
from engine_contract import (
    LANGUAGE,
    VALUE,
    Layout,
    Reference,
    assert_gradients,
    assert_outputs,
    backward,
    fsdp,
    over,
    share,
)
from families import MAIN
from rl_config import LoraConfig
from rl_rollout import LocalSampler
from sampling import mixed_requests, sample

ONLY = {"heads": [LANGUAGE]}


def assert_equal(engine, reference):
    batch = tiny.uneven_batch(0)
    assert_outputs(engine, reference, share(engine, batch))
    backward(engine, reference.head, seed=0)
    reference.backward(batch)
    assert_gradients(engine, reference)


@over(
    [
        *(fsdp(2, family, **ONLY) for family in MAIN),
        *(fsdp(2, family, sequence=2, gradient_checkpointing=True, **ONLY) for family in [*MAIN, "llama4"]),
        # Three ranks divide neither the heads nor the channels.
        *(fsdp(3, family, sequence=3, **ONLY) for family in ("qwen3.5", "gpt-oss")),
        fsdp(2, "nemotron-h", heads=[VALUE]),
        fsdp(1, "qwen3.5", heads=[VALUE]),
    ]
)
def test_outputs_and_gradients_equal_transformers(layout, head):
    def check():
        engine = layout.engine(head)
        assert engine._weights.model.declined is None
        assert_equal(engine, Reference(layout.path, head))

    layout.run(check)


@pytest.mark.fsdp
@pytest.mark.parametrize("family", ["qwen3.5", "gpt-oss", "nemotron-h", "lfm2"])
def test_an_adapter_trains_and_is_sampled_on_the_fast_path(family):
    engine = fsdp(1, family, gradient_checkpointing=True).engine(LANGUAGE, lora=LoraConfig(rank=3))
    assert engine.model.declined is None
    before = engine.forward(batch := tiny.uneven_batch(0)).logprobs
    backward(engine, LANGUAGE, seed=0)
    engine.optimizer_step()
    assert not torch.allclose(engine.forward(batch).logprobs, before, atol=1e-2)

    merged = Reference(tiny.model_path(family), LANGUAGE)
    assert not merged.model.load_state_dict(dict(engine.named_weights()), strict=False).unexpected_keys
    assert_outputs(engine, merged, batch)
    assert_samples(engine.model, merged.model)


@pytest.mark.fsdp
@pytest.mark.parametrize("family", published.WRAPPERS)
def test_a_wrappers_language_model_takes_the_fast_path(tmp_path, family):
    path = published.save_wrapper(tmp_path, family)
    engine = Layout("fsdp", 1, folder=path).engine(LANGUAGE)
    assert engine.model.declined is None
    reference = AutoModelForImageTextToText.from_pretrained(path, dtype=torch.float32, attn_implementation="eager")
    batch = tiny.uneven_batch(0)
    rows = zip(batch.rows("prompt_ids"), batch.rows("response_ids"), strict=True)
    wanted = torch.cat([tiny.logprobs(reference, prompt.tolist(), response.tolist()) for prompt, response in rows])
    torch.testing.assert_close(engine.forward(batch).logprobs, wanted * batch.flat("loss_mask"), atol=1e-4, rtol=0)
    assert_samples(engine.model, reference)


def assert_samples(model, reference):
    requests = mixed_requests()[:5]
    for request, generation in zip(requests, sample(LocalSampler(model), requests), strict=True):
        wanted = tiny.logprobs(reference, request.prompt_ids, generation.ids, request.params.temperature)
        torch.testing.assert_close(torch.tensor(generation.logprobs), wanted, atol=1e-4, rtol=0)
