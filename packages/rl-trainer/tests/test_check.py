import json

import pytest
import torch
from transformers import Qwen3MoeConfig

import tiny
from rl_engines import Engine, FsdpEngine, TokenOutputs, inputs
from rl_engines.fsdp.engine import FsdpValueEngine

PPO = ["algorithm.name=ppo", "algorithm.kl_coef=0.1", "rollout.temperature=0.7", "actor.offload_weights=true"]
NAMES = {"logprob_max_diff", "grad_rel_diff", "sampler_logprob_max_diff", "value_max_diff", "critic_grad_rel_diff"}


@pytest.fixture
def check(rl):
    def run(*overrides):
        status, out, _ = rl("check", "config.yaml", "data.train=absent.jsonl", *overrides, "--json")
        return status, json.loads(out)

    return run


def test_a_sound_setup_passes_and_leaves_nothing_behind(check, rl, project):
    status, result = check(*PPO, "model.dtype=auto")
    assert (status, result["dtype"], result["shrunken"]) == (0, "float32", False)
    assert all(result[name] < 1e-4 for name in [*NAMES, "reference_logprob_max_diff"])
    assert rl("check", "config.yaml", "model.dtype=bfloat16")[1].count(" ok\n") == 3
    status, result = check(
        "trainer.mode=train_only", "model.lora.rank=2", f"algorithm.teacher={tiny.model_path('qwen3')}"
    )
    assert (status, set(result["limits"])) == (0, {"logprob_max_diff", "grad_rel_diff", "teacher_logprob_max_diff"})
    assert not (project / "run").exists()


def test_a_gradient_that_is_2_percent_too_large_fails(check, monkeypatch):
    def scaled(self, batch, loss, **options):
        return original(self, batch, lambda *arguments: (1.02 * loss(*arguments)[0], {}), **options)

    original = FsdpEngine.forward_backward
    monkeypatch.setattr(FsdpEngine, "forward_backward", scaled)
    status, result = check(*PPO)
    assert (status, result["failed"]) == (1, ["grad_rel_diff", "critic_grad_rel_diff"])
    assert result["grad_rel_diff"] == pytest.approx(0.02, rel=0.01)


def test_wrong_positions_in_the_engine_fail(check, monkeypatch):
    def unpositioned(*arguments, **options):
        laid_out = original(*arguments, **options)
        laid_out.keywords["position_ids"] = torch.arange(laid_out.ids.shape[1])[None]
        return laid_out

    original = inputs.packed
    monkeypatch.setattr(inputs, "packed", unpositioned)
    status, result = check(*PPO)
    assert (status, NAMES - set(result["failed"])) == (1, {"sampler_logprob_max_diff"})


def test_values_that_are_all_0_fail_in_bfloat16_too(check, monkeypatch):
    original = FsdpValueEngine.forward
    assert check("algorithm.name=ppo", "model.dtype=bfloat16")[0] == 0
    monkeypatch.setattr(FsdpValueEngine, "forward", lambda *a, **k: TokenOutputs(values=0 * original(*a, **k).values))
    assert check("algorithm.name=ppo", "model.dtype=bfloat16")[1]["failed"] == ["value_max_diff"]


def test_a_sync_that_sends_wrong_weights_fails(check, monkeypatch):
    original = FsdpEngine.named_weights
    monkeypatch.setattr(FsdpEngine, "named_weights", lambda self, master: ((n, 1.01 * w) for n, w in original(self)))
    status, result = check(*PPO)
    assert (status, result["failed"]) == (1, ["sampler_logprob_max_diff"])


def test_a_large_model_is_shrunk_without_its_weights(check, project):
    Qwen3MoeConfig(num_attention_heads=8, num_experts=16, head_dim=128).save_pretrained(project / "large")
    tiny.tokenizer().save_pretrained(project / "large")
    status, result = check("model.path=./large", "algorithm.name=ppo")
    assert (status, result["shrunken"]) == (0, True)
    assert result["limits"].keys() == NAMES


def test_rounding_that_changes_a_mixtures_routes_is_not_taken_for_a_wrong_gradient(check, project, monkeypatch):
    experts = {"num_experts": 32, "num_experts_per_tok": 2, "norm_topk_prob": True}
    Qwen3MoeConfig(num_attention_heads=2, num_key_value_heads=2, **experts).save_pretrained(project / "large")
    tiny.tokenizer().save_pretrained(project / "large")
    settings = ["model.path=./large", "model.dtype=bfloat16", "--shrink"]
    replayed = check(*settings, "algorithm.name=ppo")[1]
    assert max(replayed["grad_rel_diff"], replayed["critic_grad_rel_diff"]) < 0.1
    # An engine that can't replay is still checked, on its own routes.
    monkeypatch.setattr(FsdpEngine, "check_routing_replay", Engine.check_routing_replay)
    assert check(*settings)[1]["grad_rel_diff"] > 0.15
