import json
import select
import socket

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import DeepseekV3Config, Gemma3TextConfig, GPT2Config, Qwen3Config, Qwen3MoeConfig

import tiny
from projects import PLACEMENTS
from rl_config import ConfigError, load_config
from rl_trainer.planning.floors import Floors, StepSize
from rl_trainer.planning.hardware import Hardware
from rl_trainer.planning.placement import place
from rl_trainer.planning.plan import Plan
from rl_trainer.planning.rates import Rates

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


def test_the_chosen_budget_leaves_room_for_the_critic(plan, large):
    sizes = [*large, "actor.devices=8", "rollout.max_new_tokens=2000"]
    (alone,), (beside,) = (plan(*sizes, f"algorithm.name={name}")["memory"] for name in ("grpo", "ppo"))
    assert beside["parts_gib"]["activations"] < alone["parts_gib"]["activations"] - 4
    (apart,) = plan(*sizes, "algorithm.name=ppo", "critic.options.head_chunk_tokens=512")["memory"]
    assert apart["parts_gib"]["runtime"] == 2 * beside["parts_gib"]["runtime"]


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

    out = rl(
        "plan",
        "config.yaml",
        *large,
        "algorithm.name=sft",
        "data.max_tokens=30000",
        "model.lora.rank=8",
        "cluster.device_memory_gib=12",
    )[1]
    assert "data.max_tokens=" in out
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


@pytest.fixture
def planned_for(project, monkeypatch):
    """Gives the plan, and the device that it is for."""
    monkeypatch.chdir(project)

    def make(*overrides):
        config = load_config("config.yaml", overrides)
        return Plan.of(config), Hardware.described(config).device

    return make


def test_auto_is_planned_for_the_gpus_described_whatever_is_installed_here(plan, rl, large, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("rl_config.serving.find_spec", lambda name: None)
    auto = [*large, "rollout.backend=auto"]
    planned = plan(*auto, "actor.devices=8")
    assert planned["backends"] == {"rollout": "vllm"}
    assert "rollout.backend=local" in planned["notes"][0]
    assert plan(*auto, "model.lora.rank=8", "model.quantization=nf4")["backends"] == {"rollout": "local"}
    assert "vLLM's range" in rl("plan", "config.yaml", *auto, "rollout.temperature=3")[2]
    assert "set cluster.device=cuda" in rl("plan", "config.yaml", "cluster.address=auto", "cluster.device=auto")[1]


def test_vllm_has_room_for_new_weights_and_keeps_its_graphs_while_it_sleeps(planned_for, large):
    def phases(*overrides, at=0):
        planned, device = planned_for(*large, "actor.devices=8", "rollout.backend=vllm", *overrides)
        return planned.estimator(device).phases(at)

    embedding, gib = 2 * 151936 * 4096, 2**30
    shared, eager = phases(), phases("rollout.options.enforce_eager=true")
    assert (shared["sync"]["weights"] - shared["sampling"]["weights"], shared["sync"]["cache"]) == (5 * embedding, 0)
    assert (shared["actor"]["runtime"], eager["actor"]["runtime"]) == (4 * gib, 3 * gib)
    assert phases("rollout.parallel.tensor=2")["actor"]["runtime"] == 4.5 * gib

    # On devices of its own the cache stays through a sync, so by default it leaves room for one.
    apart = ["cluster.colocate=false", "cluster.device_memory_gib=30"]
    alone = phases(*apart, at=8)
    assert alone["sync"]["cache"] == alone["sampling"]["cache"] > 4 * gib
    assert sum(alone["sync"].values()) <= 28 * gib
    greedy = phases(*apart, "rollout.memory_fraction=0.3", at=8)
    assert sum(greedy["sampling"].values()) < 30 * gib < sum(greedy["sync"].values())
    assert "sync" not in phases(*apart, "trainer.mode=rollout_only")


def test_a_cache_smaller_than_one_sequence_is_refused_with_the_fraction_that_does(plan, planned_for, rl, large):
    settings = [*large, "actor.devices=8", "rollout.backend=vllm", "rollout.max_new_tokens=30000"]
    status, _, err = rl("plan", "config.yaml", *settings, "rollout.memory_fraction=0.053")
    assert (status, "raise it to 0.054 or more" in err) == (2, True)
    assert plan(*settings, "rollout.memory_fraction=0.054")["fits"]
    # A worker refuses it too, since only it may know its device. Left to itself, it takes enough.
    planned, device = planned_for(*settings, "rollout.memory_fraction=0.053")
    with pytest.raises(ConfigError, match="one whole sequence"):
        planned.cache_budget(planned.placement.sampler, range(1)).bytes_on(device)
    planned, device = planned_for(*settings, "cluster.device_memory_gib=36")
    assert planned.cache_budget(planned.placement.sampler, range(1)).bytes_on(device) >= 31024 * 147456


@pytest.mark.parametrize(
    ("model", "overrides", "token_bytes"),
    [
        ("large", "", 147456),
        ("large", "rollout.options.kv_cache_dtype=fp8", 147456 / 2),
        # Each device has at least one of the 8 key heads.
        ("large", "rollout.parallel.tensor=16 rollout.parallel.pipeline=2", 147456 / 8 / 2),
        ("latent", "rollout.parallel.tensor=8", 2 * (512 + 64) * 2),
        # Five of six layers hold only their window and one batch.
        ("windowed", "rollout.options.max_num_batched_tokens=2048", (1 + 5 * 3072 / 32768) * 2 * 1024 * 2),
    ],
)
def test_one_sequence_takes_what_vllm_keeps_of_it(planned_for, large, project, model, overrides, token_bytes):
    DeepseekV3Config(num_hidden_layers=2, max_position_embeddings=32768).save_pretrained(project / "latent")
    Gemma3TextConfig(num_hidden_layers=6, sliding_window=1024).save_pretrained(project / "windowed")
    settings = [f"model.path=./{model}", "rollout.backend=vllm", "trainer.mode=rollout_only", "rollout.devices=32"]
    planned, device = planned_for(*large, *settings, f"rollout.max_new_tokens={32768 - 1024}", *overrides.split())
    least = planned.estimator(device).least_cache(planned.placement.sampler)
    assert 32768 * token_bytes < least < 1.01 * 32768 * token_bytes


def test_a_steps_time_is_estimated_from_the_floors(plan, rl, large):
    sizes = ["trainer.prompts_per_step=64", "rollout.samples_per_prompt=8", "rollout.max_new_tokens=256"]
    settings = [*large, *sizes, "data.max_prompt_tokens=93", "model.lora.rank=0", "actor.offload_optimizer=always"]

    def seconds(*overrides):
        return plan(*settings, *overrides)["estimated_seconds"]

    # The floors of the shape 8B on the workload gsm8k.
    one = seconds()
    assert one == pytest.approx({"sampling": 3.5, "training": 7.8, "step": 11.3}, abs=0.06)
    assert seconds("--tflops=400", "--gb-per-second=1500")["step"] == pytest.approx(2 * one["step"])
    assert seconds("algorithm.kl_coef=0.1")["training"] == pytest.approx(4 / 3 * one["training"])
    assert seconds("algorithm.epochs_per_step=2")["training"] == pytest.approx(7 / 3 * one["training"])
    # The sampler's routes come with the batch, and only the trainer's own cost a pass.
    mixture = [f"model.path={tiny.model_path('qwen3-moe')}", "--tflops=0.001"]
    free, given, recorded = (
        seconds(*mixture, f"algorithm.routing_replay={routes}")["training"] for routes in ("false", "sampler", "true")
    )
    assert (given, recorded) == pytest.approx((free, 4 / 3 * free))
    # One at a time, each of 512 x 256 tokens reads the 15 GB of weights that multiply it.
    alone = seconds("rollout.options.max_sequences=1")["sampling"]
    assert alone == pytest.approx(512 * 256 * 15.1e9 / 3000e9, rel=0.05)
    assert seconds("rollout.backend=local", "rollout.memory_fraction=0.01")["sampling"] > 4 * one["sampling"]
    # Each replica reads all the weights, so 8 don't sample 8 times as fast.
    ahead = seconds("actor.devices=8", "cluster.colocate=false", "algorithm.max_staleness=1")
    assert ahead["training"] == pytest.approx(one["training"] / 8)
    assert ahead["step"] == ahead["sampling"] > one["sampling"] / 3

    out = rl("plan", "config.yaml", *settings)[1]
    assert all(text in out for text in ("Estimated time", "11 s or more", "800 TFLOP/s", "--tflops"))
    assert rl("plan", "config.yaml", "--tflops=0")[0] == rl("plan", "config.yaml", "--gb-per-second=nan")[0] == 2


def test_a_token_of_a_mixture_costs_only_its_own_experts(planned_for, project):
    sizes = {"num_hidden_layers": 48, "num_attention_heads": 32, "head_dim": 128, "max_position_embeddings": 64}
    Qwen3MoeConfig(**sizes).save_pretrained(project / "mixture")
    info = planned_for("model.path=./mixture")[0].policy
    operations = Floors(info, StepSize(1, 1, 0, 1), 2).forward_seconds(Rates(1, 1))
    # Qwen3-30B-A3B, whose 3.3 billion active parameters include an embedding of 0.3.
    assert (info.parameters, operations) == pytest.approx((30.5e9, 2 * 3.03e9), rel=0.01)
