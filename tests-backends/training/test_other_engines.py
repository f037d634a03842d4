"""Whole PPO runs through Megatron-Core and VeOmni, against the same runs on the fsdp engine in one process."""

import functools
import json
import shutil

import pytest
import torch

import tiny
from projects import run_project, weights, write_project
from rl_config import load_config
from rl_trainer.commands.check.compare import check_run

megatron, veomni = pytest.mark.megatron, pytest.mark.veomni
# The model is tied. A smaller epsilon would turn the rounding of gradients near 0 into whole steps.
PPO = ["algorithm.name=ppo", "algorithm.kl_coef=0.1", "critic.warmup_steps=1", "trainer.steps=3"]
PPO += ["trainer.prompts_per_step=4", "algorithm.updates_per_step=2", "actor.optimizer={lr: 1e-2, eps: 1e-2}"]
PIPELINED_CRITIC = "actor.devices=2 critic.backend=megatron critic.parallel.pipeline=2"


@pytest.fixture
def project(tmp_path):
    return write_project(tmp_path)


@pytest.fixture
def run(project):
    return functools.partial(run_project, project, *PPO)


@pytest.mark.parametrize(
    "overrides",
    [
        pytest.param(f"{PIPELINED_CRITIC} critic.options.input_format=bshd", marks=[megatron, pytest.mark.variant]),
        pytest.param(
            "actor.devices=2 actor.backend=megatron actor.parallel.pipeline=2 actor.options.input_format=thd",
            marks=megatron,
        ),
        pytest.param("actor.devices=2 critic.backend=veomni critic.parallel.sequence=2", marks=veomni),
    ],
)
def test_ppo_on_2_ranks_equals_ppo_inline(run, project, overrides):
    wanted = run(name="inline")
    assert run(*overrides.split()) == [pytest.approx(line, abs=2e-4) for line in wanted]
    torch.testing.assert_close(*(weights(project / name / "model") for name in ("run", "inline")), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "backend", [pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("megatron", "veomni")]
)
def test_a_resumed_run_equals_an_unbroken_one_and_another_engine_can_take_over(run, project, backend):
    unbroken = run(f"actor.backend={backend}", name="unbroken")
    run(f"actor.backend={backend}", "trainer.steps=2", "trainer.eval_every=1")
    shutil.copytree(project / "run", project / "moved")

    def training(history):
        return [{key: value for key, value in line.items() if not key.startswith("val/")} for line in history]

    assert training(run(f"actor.backend={backend}")) == training(unbroken)
    assert torch.equal(weights(project / "run" / "model"), weights(project / "unbroken" / "model"))
    assert run(name="moved")[-1] == pytest.approx(unbroken[-1], abs=2e-4)


@megatron
@pytest.mark.parametrize(("family", "rank"), [("deepseek", 4), ("glm", 0)])
def test_ppo_with_shared_experts_resumes_and_ends_as_on_the_fsdp_engine(run, project, family, rank):
    model = [f"model.path={tiny.model_path(family)}", f"model.lora.rank={rank}", "data.val=[]"]
    wanted = run(*model, name="fsdp")
    run(*model, "actor.backend=megatron", "trainer.steps=2")
    history = run(*model, "actor.backend=megatron")
    assert history == [pytest.approx(line, abs=2e-4) for line in wanted]
    assert history[-1]["actor/grad_norm"] > 0
    assert history[-1]["rollout/logprob_gap"] < 1e-4
    torch.testing.assert_close(*(weights(project / name / "model") for name in ("run", "fsdp")), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "overrides",
    [
        pytest.param("actor.backend=megatron actor.devices=2 actor.parallel.tensor=2", marks=megatron),
        pytest.param("actor.backend=veomni actor.devices=2 actor.parallel.sequence=2", marks=veomni),
    ],
)
def test_rl_check_passes(project, overrides):
    result = check_run(load_config(project / "config.yaml", ["algorithm.name=ppo", *overrides.split()]), shrink=True)
    assert len(result["limits"]) == 5
    assert all(result[name] < 1e-4 for name in result["limits"]), json.dumps(result)
