"""A short run of each feature that one GPU can run. They fail without one, unless RL_DRY_RUN is set."""

import logging
import math
import os
import shutil

import pytest

import projects
import tiny
from rl_config import load_config
from rl_trainer.commands.check.compare import check_run

DRY = bool(os.environ.get("RL_DRY_RUN"))
# Many of these share the GPU at once.
DEVICE = [f"cluster.device={'cpu' if DRY else 'cuda'}", "cluster.device_memory_gib=4", "model.dtype=bfloat16"]
# Sizes that the fast kernels take, and weights small enough for bfloat16 to stay close to float32.
SIZES = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "initializer_range": 0.03}
STEPS = ["trainer.steps=3", "trainer.prompts_per_step=4", "rollout.max_new_tokens=24", "rollout.backend=local"]
# Above the rounding of bfloat16. At the project's rate, a sampler that missed an update is further off.
GAP = 0.05
ENVIRONMENT = """
class Twice:
    def reset(self):
        self.turns = 0

    def step(self, text):
        self.turns += 1
        return "go on", len(set(text)) / 10, self.turns == 2
"""


@pytest.fixture
def project(tmp_path):
    return projects.write_project(tmp_path)


@pytest.fixture
def train(project, caplog):
    """Trains a new model, checks what holds for every run, and returns the steps' metrics."""

    def train(*overrides, family="qwen3", gap=GAP, **changes):
        path = project / family
        if not path.exists():
            tiny.save_model(path, family, **SIZES | changes)
        steps = projects.run_project(project, f"model.path={path}", *DEVICE, *STEPS, *overrides)[1:]
        assert all(math.isfinite(step["actor/loss"]) and 0 < step["actor/grad_norm"] < math.inf for step in steps)
        assert max(step["rollout/logprob_gap"] for step in steps) < gap
        assert not projects.weights(project / "run" / "model").equal(projects.weights(path))
        # A fast path that gives way only says so, and the run goes on.
        backends = ("rl_controller.models", "rl_engines", "rl_rollout")
        warnings = [own for own in caplog.records if own.levelno >= logging.WARNING and own.name.startswith(backends)]
        assert [warning.getMessage() for warning in warnings] == []
        return steps

    return train


def test_rl_check(project):
    path = tiny.save_model(project / "model", "qwen3", **SIZES)
    settings = [f"model.path={path}", *DEVICE, "rollout.backend=local", "algorithm.name=ppo"]
    assert not check_run(load_config(project / "config.yaml", settings), shrink=False)["failed"]


def test_grpo(train):
    steps = train("algorithm={kl_coef: 0.1, entropy_coef: 0.01}", "rollout={temperature: 0.8, top_p: 0.9, top_k: 20}")
    assert steps[-1]["actor/kl"] > steps[0]["actor/kl"]


def test_other_presets(train, project):
    for name in ("dapo", "gspo", "cispo", "rloo", "remax", "reinforce_pp"):
        train(f"algorithm={{name: {name}, updates_per_step: 2}}", "trainer.steps=1")
        shutil.rmtree(project / "run")


def test_ppo(train):
    steps = train("algorithm={name: ppo, kl_coef: 0.1, kl_in: reward}")
    assert all(0 < step["critic/grad_norm"] < math.inf for step in steps)


def test_distillation(train, project):
    teacher = tiny.save_model(project / "teacher", "llama", **SIZES)
    assert train(f"algorithm.teacher={teacher}")[0]["actor/teacher_kl"] > 0


def test_experts(train):
    # Every token goes to every expert, so that rounding can't change the route.
    sizes = {"moe_intermediate_size": 128, "num_experts_per_tok": 4}
    train("algorithm={routing_replay: true, updates_per_step: 2}", family="qwen3-moe", **sizes)


def test_the_samplers_routes(train):
    train("algorithm.routing_replay=sampler", family="qwen3-moe", moe_intermediate_size=128)


# These are large enough to be compiled. The recurrent ones fail without fla-core, since doing without is a warning.
WIDE = {"intermediate_size": 512 if DRY else 16384}


def test_windows(train):
    train(family="gemma3", query_pre_attn_scalar=64, **WIDE)


def test_soft_caps(train):
    train(family="softcap", query_pre_attn_scalar=64, **WIDE)


def test_sinks(train):
    # Every token goes to every expert, so that rounding can't change the route.
    train(family="gpt-oss", num_experts_per_tok=4, intermediate_size=128 if DRY else 4096)


def test_delta_net(train):
    train(family="qwen3.5", linear_key_head_dim=128, linear_value_head_dim=128, **WIDE)


def test_mamba2(train):
    train(family="nemotron-h", mamba_head_dim=64, ssm_state_size=128, intermediate_size=512 if DRY else 40960)


def test_short_convolutions(train):
    train(family="lfm2", **WIDE)


def test_lora(train):
    # Large enough to be compiled, with and without the adapter.
    steps = train("model.lora.rank=8", "algorithm.kl_coef=0.1", intermediate_size=512 if DRY else 16384)
    assert steps[-1]["actor/kl"] > steps[0]["actor/kl"]


def test_nf4(train):
    # Its embedding makes it large enough to be compiled.
    settings = ["model={lora: {rank: 8}, quantization: nf4}", "algorithm.kl_coef=0.1"]
    steps = train(*settings, vocab_size=tiny.VOCAB if DRY else 65536)
    assert steps[-1]["actor/kl"] > steps[0]["actor/kl"]


def test_masters_on_the_host(train):
    train("actor.offload_optimizer=always", "algorithm.name=ppo")


def test_offloading(train):
    train("actor={offload_weights: true, offload_optimizer: true}", "algorithm.kl_coef=0.1")


def test_staleness(train):
    ahead = ["algorithm.max_staleness=1", "rollout.options.max_sequences=12", "actor.optimizer.lr=1e-5"]
    assert max(step["rollout/staleness"] for step in train(*ahead, gap=0.2)) == 1


def test_reward_model(train, project):
    score = projects.reward_model(project / "classifier")
    projects.set_reward(project, models=[{"path": "classifier", "dtype": "float32"}])
    train()
    projects.assert_rewards(projects.samples(project / "run"), score)


def test_environment(train, project):
    (project / "twice.py").write_text(ENVIRONMENT)
    stops = [tiny.EOS, *range(30, 36)]
    train(f"rollout.environment={project}/twice.py:Twice", "rollout.max_new_tokens=64", eos_token_id=stops)
    assert any(len(sample.get("messages", ())) >= 3 for sample in projects.samples(project / "run"))


def test_resume(train, project):
    unbroken = train("trainer={steps: 2, save_every: 1}")[1]
    shutil.rmtree(project / "run" / "checkpoints" / "step-000002")
    resumed = train()[1]
    assert resumed["reward/mean"] == unbroken["reward/mean"]
    assert resumed["actor/grad_norm"] == pytest.approx(unbroken["actor/grad_norm"], rel=1e-3)


def test_ray(train):
    train("cluster.executor=ray")


def test_megatron(train):
    train("actor.backend=megatron")


@pytest.mark.parametrize("rank", [0, 4])
def test_megatron_with_latent_attention_and_shared_experts(train, rank):
    heads = {"qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128, "q_lora_rank": 64, "kv_lora_rank": 64}
    # Every token goes to every expert, so that rounding can't change the route.
    sizes = {"moe_intermediate_size": 128, "num_experts_per_tok": 4, **heads}
    train("actor.backend=megatron", f"model.lora.rank={rank}", family="stored-buffer", **sizes)


def test_veomni(train):
    train("actor.backend=veomni")
