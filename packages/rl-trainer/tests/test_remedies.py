"""What `rl plan` advises for a run that won't fit."""

import functools
import itertools

import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from transformers import Qwen3Config, Qwen3MoeConfig

from rl_config import ConfigError, ModelConfig, load_config
from rl_controller.models import load_info
from rl_trainer.planning import remedies, summary
from rl_trainer.planning.drawing import draw
from rl_trainer.planning.hardware import Hardware, with_sampler_there
from rl_trainer.planning.plan import Plan

QWEN = {"num_attention_heads": 32, "head_dim": 128, "vocab_size": 151936}
SHAPES = {
    "8B": Qwen3Config(**QWEN, hidden_size=4096, intermediate_size=12288, num_hidden_layers=36, num_key_value_heads=8),
    "32B": Qwen3Config(**QWEN, hidden_size=8192, intermediate_size=98304, num_hidden_layers=12, num_key_value_heads=8),
    "mixture": Qwen3MoeConfig(**QWEN, num_hidden_layers=12),
}
_INFOS = {}


def read(model: ModelConfig):
    """Building a model's skeleton takes longer than all else in a plan."""
    if repr(model) not in _INFOS:
        _INFOS[repr(model)] = load_info(model)
    return _INFOS[repr(model)]


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shapes")
    for name, shape in SHAPES.items():
        shape.save_pretrained(folder / name)

    def load(shape, *overrides):
        cluster = {"device": "cuda", "device_memory_gib": 79, "devices_per_node": 8}
        return load_config({"model": {"path": str(folder / shape)}, "cluster": cluster}, " ".join(overrides).split())

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("torch.cuda.is_available", lambda: False)
        patch.setattr(remedies, "load_info", read)
        patch.setattr("rl_trainer.planning.plan.load_info", read)
        yield load


def advised(config):
    """The printed lines, without their comments."""
    verdict = draw(summary.summarize(config)).partition("any one of these lines:\n")[2]
    return [line.partition("#")[0].strip() for line in verdict.splitlines()]


def devices_that_fit(config):
    """How many devices the run takes, or None if it won't fit."""
    hardware = Hardware.described(config)
    plan = Plan.of(with_sampler_there(config, hardware))
    plan.check("cuda")
    return plan.placement.total_devices if plan.fits(hardware.device) else None


@pytest.mark.parametrize(
    ("shape", "overrides", "first"),
    [
        ("8B", "", "actor.offload_optimizer=always"),
        ("8B", "cluster.device_memory_gib=39", "model.lora.rank=16 rollout.backend=local"),
        ("8B", "cluster.device_memory_gib=15", "model.lora.rank=16 model.quantization=nf4"),
        ("8B", "actor.backend=megatron", "actor.backend=fsdp actor.offload_optimizer=always"),
        (
            "8B",
            "actor.devices=2 model.lora.rank=8 cluster.device_memory_gib=15",
            "model.quantization=nf4 actor.devices=1",
        ),
        (
            "8B",
            "actor.devices=8 rollout.max_new_tokens=16000 actor.options.gradient_checkpointing=false",
            "actor.options.gradient_checkpointing=true",
        ),
        (
            "8B",
            "actor.devices=8 cluster.device_memory_gib=22.5 rollout.backend=local actor.offload_optimizer=always "
            "data.max_prompt_tokens=512 rollout.max_new_tokens=2048 actor.options.gradient_checkpointing=true",
            "actor.max_tokens_per_micro_batch=2560",
        ),
        (
            "32B",
            "actor.devices=8 trainer.mode=rollout_only rollout.backend=local cluster.device_memory_gib=39",
            "rollout.backend=vllm rollout.parallel.tensor=2",
        ),
    ],
)
def test_the_first_remedy_keeps_the_hardware(config, shape, overrides, first):
    assert advised(config(shape, overrides))[0] == first


def test_each_remedy_says_what_it_costs_and_the_last_takes_the_fewest_devices(config):
    planned = summary.summarize(config("8B"))
    assert planned["remedy_costs"] == [
        "takes 92 GiB of host memory for each device",
        "trains an adapter",
        "takes 2 devices",
    ]
    assert "No settings were found" in draw(summary.summarize(config("8B", "cluster.device_memory_gib=1")))


RUNS = st.tuples(
    st.sampled_from(sorted(SHAPES)),
    st.sampled_from([15, 23, 39, 79]).map("cluster.device_memory_gib={}".format),
    st.sampled_from([1, 2, 4, 8, 16]).map("actor.devices={}".format),
    st.sampled_from(["", "actor.backend=megatron", "model.lora.rank=8", "actor.offload_weights=true"]),
    st.sampled_from(["", "actor.options.gradient_checkpointing=false", "actor.max_tokens_per_micro_batch=65536"]),
    st.sampled_from(["algorithm.name=sft data.max_tokens=16000", "algorithm.name=dpo"])
    | st.tuples(
        st.sampled_from(["", "algorithm.name=ppo", "algorithm.kl_coef=0.1"]),
        st.sampled_from(["", "rollout.backend=local", "rollout.backend=vllm"]),
        st.sampled_from(["", "cluster.colocate=false", "rollout.memory_fraction=0.7"]),
        st.sampled_from([512, 4096, 30000]).map("rollout.max_new_tokens={}".format),
    ).map(" ".join),
)
PLAIN_SETTINGS = [
    " ".join(choice)
    for choice in itertools.product(
        ["actor.backend=fsdp actor.options.gradient_checkpointing=true actor.max_tokens_per_micro_batch=null"],
        ["actor.offload_optimizer=true", "actor.offload_optimizer=always"],
        ["actor.offload_weights=false", "actor.offload_weights=true"],
        ["", "rollout.backend=local rollout.memory_fraction=null"],
    )
]


@settings(max_examples=20, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(RUNS)
def test_each_printed_remedy_fits_and_more_devices_come_first_only_if_no_setting_would_do(config, run):
    changed = functools.partial(config, *run)
    try:
        assume(not devices_that_fit(changed()))
    except ConfigError:
        assume(False)
    had = Plan.of(changed()).placement.total_devices
    counts = [devices_that_fit(changed(line)) for line in advised(changed())]
    assert all(counts)
    if counts and counts[0] <= had:
        return
    for overrides in PLAIN_SETTINGS:
        try:
            assert not devices_that_fit(changed(overrides)), overrides
        except ConfigError:
            continue
