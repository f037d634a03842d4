"""Runs and plans go by what a sampler declares, and workers by their part of the plan."""

import ast
import copy
import pickle
from pathlib import Path

import pytest

import plain_sampler
import rl_config
import rl_trainer
import tiny
from projects import reward_model
from rl_config import SAMPLERS, ConfigError, load_config
from rl_trainer.planning import plan as planning
from rl_trainer.planning.plan import Plan
from rl_trainer.planning.requirements import check_requirements
from rl_trainer.planning.wanted import REWARDS_ONLY
from rl_trainer.runtime.launch import start_roles


@pytest.fixture
def installed(tmp_path, monkeypatch):
    plain_sampler.install(tmp_path, monkeypatch)


def test_another_packages_sampler_follows_the_actor(run, installed):
    history = run("rollout.backend=plain", "actor.optimizer.lr=2e-2", "data.val=[]", "trainer.steps=3")
    assert [line["actor/grad_norm"] > 0 and line["rollout/logprob_gap"] < 1e-4 for line in history] == [True] * 3


def test_the_plan_goes_by_what_a_sampler_declares(project, installed):
    def placed(*overrides):
        return Plan.of(load_config(project / "config.yaml", overrides)).placement

    assert (placed("rollout.backend=plain").inline, placed("rollout.backend=plain").fused) == (True, range(1))
    assert (placed("rollout.backend=apart").inline, placed("rollout.backend=apart").has_guests) == (False, True)
    with pytest.raises(ConfigError, match=r"rollout\.backend=sleepless can't sleep.*cluster\.colocate=false"):
        placed("rollout.backend=sleepless")
    assert placed("rollout.backend=sleepless", "cluster.colocate=false").total_devices == 2


def test_no_code_but_the_table_compares_a_backends_name():
    found = []
    for package in (rl_config, rl_trainer):
        for file in Path(package.__file__).parent.rglob("*.py"):
            for node in ast.walk(ast.parse(file.read_text())):
                if isinstance(node, ast.Compare) and "backend" in ast.unparse(node):
                    constants = [part.value for part in ast.walk(node) if isinstance(part, ast.Constant)]
                    found += [f"{file.name}:{node.lineno}" for value in constants if value in SAMPLERS]
    assert found == []


def test_reward_models_alone_need_no_policy_and_no_sampler(project):
    reward_model(project / "critic")
    overrides = ["model.path=null", "rollout.backend=external", f"reward.models={project / 'critic'}"]
    config = load_config(project / "config.yaml", overrides)
    check_requirements(config, REWARDS_ONLY)
    with start_roles(Plan.of(config, REWARDS_ONLY)) as roles:
        assert (roles.engines, roles.sampler) == ({}, None)
        assert len(roles.wait(roles.reward_model(0).classify([5, 6]))) == 1


def test_starting_changes_no_config_and_no_worker_plans_again(project, monkeypatch):
    config = load_config(project / "config.yaml", ["algorithm.name=ppo", "algorithm.kl_coef=0.1", "model.dtype=auto"])
    before, plan = copy.deepcopy(config), Plan.of(config)
    monkeypatch.delattr(planning, "load_info")
    with start_roles(plan) as roles:
        assert set(roles.engines) == {"actor", "reference", "critic"}
        assert roles.engines["critic"].describe()[1] > 0
    assert config == before


def test_a_workers_part_of_the_plan_holds_numbers_for_the_device_that_it_finds(project):
    plan = Plan.of(load_config(project / "config.yaml", ["algorithm.kl_coef=0.1"]))
    (actor, info), (reference, _) = plan.engines
    device, parts = tiny.device(), [plan.engine_plan(actor), plan.engine_plan(reference)]
    # In float32, a frozen model has 4 bytes for each weight. One that trains also has two moments.
    assert [part.others.on(device) for part in parts] == [4 * info.parameters, 12 * info.parameters]
    budget = plan.cache_budget(plan.placement.sampler, range(1))
    assert budget.bytes_on(device) == (device.memory_bytes - 16 * info.parameters) // 2
    assert b"transformers" not in pickle.dumps([parts, budget])


@pytest.mark.parametrize("backend", ["vllm", "external"])
@pytest.mark.parametrize("name", ["sft", "dpo"])
def test_a_run_without_a_sampler_needs_nothing_of_one(project, name, backend):
    config = load_config(project / "config.yaml")
    config.algorithm.name, config.rollout.backend = name, backend
    check_requirements(config)
    placement = Plan.of(config).placement
    assert (placement.inline, placement.servings, placement.external) == (True, [], None)
