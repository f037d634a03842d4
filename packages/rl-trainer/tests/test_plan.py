import json
import select
import socket

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import GPT2Config, Qwen3Config

from projects import PLACEMENTS
from rl_config import ConfigError, load_config
from rl_trainer.planning.placement import place

GPUS = [
    "rollout.backend=local",
    "cluster.device=cuda",
    "cluster.device_memory_gib=80",
    "cluster.devices_per_node=8",
    "model.dtype=auto",
]


@pytest.fixture
def plan(rl):
    def run(*overrides):
        status, out, err = rl("plan", "config.yaml", *overrides, "--json")
        assert status == 0, err
        return json.loads(out)

    return run


@pytest.fixture
def large(project):
    """The shape of Qwen3-8B, with no weights and no tokenizer."""
    sizes = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_key_value_heads": 8}
    Qwen3Config(**sizes, vocab_size=151936, num_attention_heads=32, head_dim=128).save_pretrained(project / "large")
    return ["model.path=./large", *GPUS]


@pytest.mark.parametrize(("overrides", "total", "offset", "training", "sampling"), PLACEMENTS)
def test_the_table_of_placements(plan, overrides, total, offset, training, sampling):
    planned = plan("actor.devices=16", *GPUS, *overrides.split())
    assert (planned["total_devices"], planned["rollout_offset"]) == (total, offset)
    assert planned["replicas"] == {"rollout": len(sampling)}
    assert [len(node) for node in planned["nodes"]] == [8] * (total // 8)
    devices = [roles for node in planned["nodes"] for roles in node]
    assert devices == [["actor"] * (index in training) + ["rollout"] * (index in sampling) for index in range(total)]


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.integers(1, 40),
    st.none() | st.integers(0, 40),
    st.sampled_from(["full", "rollout_only", "train_only"]),
    st.sampled_from(["auto", "external"]),
    st.booleans(),
    st.sampled_from(["auto", "ray", "inline"]),
    st.integers(1, 9),
)
def test_every_accepted_config_gives_each_worker_a_device(actor, rollout, mode, backend, colocate, executor, per_node):
    settings = {"actor": {"devices": actor}, "rollout": {"devices": rollout, "backend": backend}}
    settings |= {"trainer": {"mode": mode}, "cluster": {"colocate": colocate, "executor": executor}}
    try:
        placement = place(load_config(settings))
    except ConfigError:
        assert executor == "inline"
        return
    nodes = placement.nodes(per_node)
    devices = [device for node in nodes for device in node]
    assert devices == list(range(placement.total_devices)) != []
    assert all(0 < len(node) <= per_node for node in nodes)
    assert len(placement.actor) == (0 if mode == "rollout_only" else actor)
    assert len(placement.rollout) == (0 if mode == "train_only" or backend == "external" else rollout or actor)
    assert {*placement.actor, *placement.rollout} <= set(devices)
    assert set(placement.colocated) == set(placement.actor) & set(placement.rollout)
    assert colocate or not placement.colocated
    assert len(devices) == 1 or not placement.inline


def test_a_plan_opens_no_data_reward_or_replay_and_contacts_no_server(plan, project):
    missing = ["data.train=absent.jsonl", "reward.functions=absent.py:score"]
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
        servers = [f"cluster.address={address}", "rollout.backend=external", f"rollout.urls=http://{address}"]
        assert plan(*missing, *servers)["replicas"] == {"rollout": 1}
        assert not select.select([server], [], [], 0)[0]
    assert plan(*missing, "trainer.mode=train_only", "trainer.replay=absent")["total_devices"] == 1
    assert not (project / "run").exists()


def test_training_state_is_sharded_and_the_samplers_weights_are_not(plan, large):
    planned = plan(*large, "actor.devices=8", "rollout.devices=4", "cluster.colocate=false")
    (actor, rollout), gib = planned["memory"], planned["parameters"] / 2**30
    assert planned["parameters"] == 8_190_735_360
    assert (actor["devices"], rollout["devices"], planned["fits"]) == ([0, 7], [8, 11], True)
    assert actor["parts_gib"]["optimizer"] == pytest.approx(8 * gib / 8, rel=0.01)
    assert rollout["parts_gib"]["weights"] == pytest.approx(2 * gib, rel=0.01)
    # One prompt and its 4 samples, at 2 bytes for each of 36 x 2 x 1024 numbers a token.
    assert rollout["parts_gib"]["cache"] == pytest.approx((1024 + 4 * 10) * 147456 / 2**30, rel=0.01)


def test_a_model_that_no_sampler_can_hold_is_said_to_be_so(rl, large):
    assert "Each sampler holds the whole model" in rl("plan", "config.yaml", *large, "cluster.device_memory_gib=12")[1]


def test_the_chosen_budget_leaves_room_for_the_critic(plan, large):
    sizes = [*large, "actor.devices=8", "rollout.max_new_tokens=2000"]
    (alone,), (beside,) = (plan(*sizes, f"algorithm.name={name}")["memory"] for name in ("grpo", "ppo"))
    assert beside["parts_gib"]["activations"] < alone["parts_gib"]["activations"] - 4
    (apart,) = plan(*sizes, "algorithm.name=ppo", "critic.options.head_chunk_tokens=512")["memory"]
    assert apart["parts_gib"]["runtime"] == 2 * beside["parts_gib"]["runtime"]


@pytest.mark.parametrize(
    ("overrides", "key"),
    [
        ("actor.devices=1", "actor.devices"),
        ("actor.devices=8 rollout.max_new_tokens=16000 actor.options.gradient_checkpointing=false", "checkpointing"),
    ],
)
def test_what_will_not_fit_comes_with_settings_that_do(plan, rl, large, overrides, key):
    planned = plan(*large, *overrides.split())
    assert not planned["fits"]
    assert any(key in remedy for remedy in planned["remedies"])
    for remedy in planned["remedies"]:
        assert plan(*large, *overrides.split(), *remedy.split())["fits"]
    out = rl("plan", "config.yaml", *large, *overrides.split())[1]
    assert all(text in out for text in ("won't fit", planned["remedies"][0], "node 0", "[AR]", "gradients"))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("cluster.executor=inline actor.devices=2", "actor.devices=2"),
        ("cluster.executor=inline cluster.address=auto", "cluster.address"),
        ("actor.devices=2 actor.parallel.pipeline=2", "actor.backend=megatron can run this model in this layout"),
        ("actor.backend=veomni model.path=./gpt2", "actor.backend=fsdp can run this model in this layout"),
        ("actor.backend=megatron actor.devices=3 actor.parallel.pipeline=3", "With data parallelism alone"),
        ("actor.devices=4 actor.options.shard_devices=3", "shard_devices=3"),
    ],
)
def test_a_layout_that_cannot_run_is_refused(rl, project, overrides, message):
    GPT2Config(n_layer=2).save_pretrained(project / "gpt2")
    status, _, err = rl("plan", "config.yaml", *overrides.split())
    assert status == 2
    assert message in err


def test_replicas_are_devices_over_tensor_pipeline_and_data_for_sampler_and_reward_models(plan, rl, large):
    layout = "parallel: {tensor: 2, pipeline: 2, data: 2}"
    models = f"reward.models=[{{path: ./large, devices: 24, {layout}}}, {{path: ./large, {layout}}}, ./absent]"
    settings = [*large, "actor.devices=16", "rollout.backend=auto", "rollout.parallel.tensor=4", models]
    planned = plan(*settings)
    assert planned["replicas"] == {"rollout": 4, "reward.0": 3, "reward.1": 2, "reward.2": 16}
    assert (planned["total_devices"], planned["uncounted"]) == (40, ["reward.models.2.path"])
    shared, standalone = planned["memory"]
    assert (shared["roles"], standalone["roles"]) == (["actor", "rollout", "reward.1", "reward.2"], ["reward.0"])
    assert standalone["parts_gib"]["weights"] == pytest.approx(2 * 7.568e9 / 4 / 2**30, rel=0.01)
    assert "[AR12]" in rl("plan", "config.yaml", *settings)[1]


def test_sft_and_dpo_have_no_sampler_and_are_sized_by_their_rows(plan, rl, project, large):
    (project / "config.yaml").write_text("{}")
    large.remove("rollout.backend=local")

    def planned(name, *overrides):
        sizes = ["actor.devices=8", "trainer.prompts_per_step=8", "data.max_tokens=512"]
        return plan(*large, *sizes, f"algorithm.name={name}", *overrides)

    def activations(*arguments):
        return planned(*arguments)["memory"][0]["parts_gib"]["activations"]

    sft, dpo = planned("sft"), planned("dpo")
    assert (sft["replicas"], sft["backends"], sft["total_devices"]) == ({"rollout": 0}, {}, 8)
    assert [usage["roles"] for usage in sft["memory"] + dpo["memory"]] == [["actor"], ["actor", "reference"]]
    # Each device has one row, or one pair.
    assert activations("dpo") == pytest.approx(activations("sft", "data.max_tokens=1023"), rel=0.01)
    assert activations("dpo") == pytest.approx(activations("sft", "trainer.prompts_per_step=16"), rel=0.01)
    assert activations("sft") < activations("dpo") - 1

    out = rl("plan", "config.yaml", *large, "algorithm.name=sft", "cluster.device_memory_gib=1")[1]
    assert "Lower data.max_tokens," in out
    assert "rollout" not in out


def test_every_option_of_the_local_sampler_holds_for_vllm_too(plan, large):
    for backend in ("local", "vllm"):
        assert plan(*large, f"rollout.backend={backend}", "rollout.options.max_sequences=4")["backends"]
        with pytest.raises(ConfigError, match=r"rollout\.options\.max_sequences must be at least 1"):
            load_config(None, [f"rollout.backend={backend}", "rollout.options.max_sequences=0"])


def test_a_teacher_is_counted_and_lora_needs_no_reference(plan, large):
    def usage(*overrides):
        return plan(*large, "actor.devices=8", *overrides)["memory"][0]

    alone, taught, adapted = (
        usage(),
        usage("algorithm.teacher=./large"),
        usage("model.lora.rank=8", "algorithm.kl_coef=1"),
    )
    assert taught["parts_gib"]["weights"] > alone["parts_gib"]["weights"] + 1.9
    assert ("teacher" in taught["roles"], adapted["roles"]) == (True, ["actor", "rollout"])
    assert adapted["parts_gib"]["optimizer"] < alone["parts_gib"]["optimizer"] / 100
