"""What an engine says about a layout before anything is started."""

import pytest
import torch
from transformers import AutoConfig

import tiny
from rl_config import ConfigError, EngineConfig, LoraConfig, ModelConfig, ParallelConfig
from rl_controller.models import Device, load_info
from rl_engines import EngineRegistry, FsdpEngine

H100 = Device(torch.device("cuda"), 80 * 2**30, True)
QWEN3_8B = 8_190_735_360
SPLIT_MEGATRON = {"backend": "megatron", "devices": 2, "parallel": ParallelConfig(sequence=2)}
SHAPES = {
    "8B": {"model_type": "qwen3", "intermediate_size": 12288, "num_hidden_layers": 36, "num_key_value_heads": 8},
    "14B": {"model_type": "qwen3", "hidden_size": 5120, "intermediate_size": 17408, "num_hidden_layers": 40},
    "32B": {"model_type": "qwen3", "hidden_size": 5120, "intermediate_size": 25600, "num_hidden_layers": 64},
    "mixture": {"model_type": "qwen3_moe", "num_hidden_layers": 48},
}


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen3-8b")
    AutoConfig.for_model(**SHAPES["8B"]).save_pretrained(folder)
    return load_info(ModelConfig(path=str(folder)))


def estimate(info, devices, sequence=1, head="language_model", trainable=True, tokens=4096, **options):
    config = EngineConfig(devices=devices, parallel=ParallelConfig(sequence=sequence), options=options)
    return EngineRegistry.get_engine_cls(head, "fsdp", "cuda").estimate_memory(
        info, config, H100, torch.bfloat16, pass_tokens=tokens, response_tokens=tokens, trainable=trainable
    )


@pytest.mark.parametrize(
    ("family", "parallel", "settings", "message"),
    [
        ("llama", {"tensor": 2}, {}, "critic.parallel.tensor=2 is not available"),
        ("llama", {"pipeline": 2}, {}, "critic.parallel.pipeline=2 is not available"),
        ("qwen3-moe", {"expert": 2}, {}, "critic.parallel.expert=2 is not available"),
        ("llama", {"data": 2}, {}, "critic.parallel.data=2 can't be set"),
        ("llama", {"sequence": 3}, {}, "critic.parallel.sequence=3 must divide critic.devices=8"),
        ("llama", {"sequence": 8}, {}, "critic.parallel.sequence=8 exceeds the model's 4 attention heads"),
        ("recurrent", {"sequence": 2}, {}, "critic.parallel.sequence=2 .*FalconMambaMixer"),
        ("alibi", {"sequence": 2}, {}, "critic.parallel.sequence=2 .*can't be replaced"),
        ("llama", {}, {"options": {"shard_devices": 3}}, "critic.options.shard_devices=3 must divide critic.devices=8"),
        ("llama", {"sequence": 2}, {"micro_batch_size": 3}, "critic.micro_batch_size=3 .* which is 4"),
        ("llama", {}, {"micro_batch_size": 8, "max_tokens_per_micro_batch": 9}, "only one of"),
    ],
)
def test_layouts_are_refused_with_their_keys_and_values(family, parallel, settings, message):
    info = load_info(ModelConfig(path=tiny.model_path(family)))
    with pytest.raises(ConfigError, match=message):
        FsdpEngine.check(info, EngineConfig(devices=8, parallel=ParallelConfig(**parallel), **settings), "critic")


def test_state_is_divided_by_the_devices_that_hold_one_copy(large):
    one, eight = estimate(large, 1), estimate(large, 8)
    assert (one.weights, one.gradients, one.optimizer) == (6 * QWEN3_8B, 4 * QWEN3_8B, 8 * QWEN3_8B)
    assert eight.optimizer == QWEN3_8B
    assert QWEN3_8B / 2 < eight.weights < QWEN3_8B
    assert estimate(large, 64, shard_devices=8) == eight
    assert estimate(large, 64).max_tokens_per_micro_batch > eight.max_tokens_per_micro_batch


def test_a_frozen_model_and_a_value_model_take_less(large):
    frozen = estimate(large, 1, trainable=False)
    assert (frozen.weights, frozen.gradients, frozen.optimizer) == (2 * QWEN3_8B, 0, 0)
    assert estimate(large, 1, head="value_model").optimizer == 8 * (QWEN3_8B - 151936 * 4096 + 4097)


def test_under_lora_only_the_adapter_has_training_state(large):
    adapted = load_info(ModelConfig(path=large.config.name_or_path, lora=LoraConfig(rank=16)))
    count = 16 * 36 * (2 * 2 * 4096 + 2 * (4096 + 1024) + 3 * (4096 + 12288))
    one, eight = estimate(adapted, 1), estimate(adapted, 8)
    assert (one.weights, one.gradients, one.optimizer) == (2 * QWEN3_8B + 6 * count, 4 * count, 8 * count)
    assert eight.optimizer == count
    assert eight.gradients < count
    assert one.max_tokens_per_micro_batch > estimate(large, 1, gradient_checkpointing=False).max_tokens_per_micro_batch
    assert estimate(adapted, 1, trainable=False).weights == 2 * QWEN3_8B


@pytest.mark.parametrize("targets", [["proj"], ["q_proj", "lm_head"], ["gate_proj"]])
def test_a_lora_target_that_matches_nothing_is_refused_with_those_that_exist(targets):
    with pytest.raises(ConfigError, match=rf"model\.lora\.targets: {targets[-1]} .* k_proj, o_proj, q_proj, v_proj\."):
        load_info(ModelConfig(path=tiny.model_path("qwen3-moe"), lora=LoraConfig(rank=2, targets=targets)))


@pytest.mark.parametrize(
    ("family", "settings", "lends", "shares"),
    [
        ("llama", {}, True, True),
        ("llama", {"devices": 2}, False, True),
        ("sliding-window", {"offload_weights": True}, False, True),
        ("qwen3.5", {}, True, True),
        ("alibi", {}, True, False),
        ("llama", {"backend": "veomni"}, False, True),
        ("llama", {"backend": "megatron"}, False, True),
        ("llama", {"backend": "megatron", "options": {"input_format": "bshd"}}, False, False),
        ("llama", SPLIT_MEGATRON, False, False),
        ("llama", SPLIT_MEGATRON | {"options": {"transformer_engine": False}}, False, True),
    ],
)
def test_engines_say_whether_they_lend_their_model_and_share_prompts(family, settings, lends, shares):
    info, config = load_info(ModelConfig(path=tiny.model_path(family))), EngineConfig(**settings)
    engine = EngineRegistry.get_engine_cls("language_model", config.backend, "cpu")
    assert (engine.lends_model(config), engine.shares_prompts(info, config)) == (lends, shares)


def test_megatron_counts_an_adapter_in_place_of_the_models_state():
    engine, config = EngineRegistry.get_engine_cls("language_model", "megatron", "cpu"), EngineConfig()
    info = load_info(ModelConfig(path=tiny.model_path("qwen3-moe"), lora=LoraConfig(rank=2)))
    engine.check(info, config)
    memory = engine.estimate_memory(info, config, tiny.device(), torch.bfloat16, pass_tokens=8, response_tokens=8)
    trained = info.adapter.parameters
    assert memory.weights == 2 * info.parameters + 4 * trained
    assert (memory.gradients, memory.optimizer) == (4 * trained, 8 * trained)


def test_splitting_sequences_multiplies_the_budget(large):
    whole, split = estimate(large, 8, tokens=2048), estimate(large, 8, sequence=4, tokens=8192)
    assert split.max_tokens_per_micro_batch == 4 * whole.max_tokens_per_micro_batch
    assert split.activations == whole.activations


@pytest.mark.parametrize(
    ("model", "devices", "options", "recomputes"),
    [
        ("8B", 8, {}, False),
        ("8B", 64, {}, False),
        ("32B", 32, {}, True),
        # The same few tokens hide a gather within a node, and not one between nodes.
        ("14B", 16, {"shard_devices": 8}, False),
        ("14B", 16, {}, True),
        # Each token uses a tenth of what is gathered.
        ("mixture", 64, {}, True),
    ],
)
def test_passes_too_small_to_hide_their_gathers_grow_by_recomputing(tmp_path, model, devices, options, recomputes):
    AutoConfig.for_model(**SHAPES[model], head_dim=128).save_pretrained(tmp_path)
    info = load_info(ModelConfig(path=str(tmp_path)))
    chosen, kept, recomputed = (
        estimate(info, devices, gradient_checkpointing=choice, **options).max_tokens_per_micro_batch
        for choice in (None, False, True)
    )
    assert chosen == (recomputed if recomputes else kept)
    assert recomputed > 4 * kept


def test_the_estimate_covers_a_shorter_pass_that_is_not_recomputed(large):
    sizes = [estimate(large, 1, tokens=tokens).activations for tokens in (256, 512, 768, 1024, 4096)]
    assert sizes == sorted(sizes)


@pytest.mark.parametrize("checkpointing", [None, True])
def test_a_pass_at_the_chosen_budget_fits(large, checkpointing):
    memory = estimate(large, 8, tokens=10**6, gradient_checkpointing=checkpointing)
    assert 0.6 < (memory.weights + memory.gradients + memory.optimizer + memory.activations) / H100.memory_bytes < 0.8
