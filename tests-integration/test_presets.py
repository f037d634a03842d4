"""Whole runs of each algorithm on a tiny model."""

import statistics
from typing import get_args

import pytest
import torch

import tiny
from projects import samples, weights
from rl_config import ConfigError
from rl_config.algorithm import OFFLINE, Preset
from rl_engines import FsdpEngine
from rl_trainer import TrainingError
from rl_trainer.run.files import read_lines

QUICK = ["data.val=[]", "trainer.prompts_per_step=4", "rollout.max_new_tokens=4"]


@pytest.fixture
def gradients(monkeypatch):
    seen, step = [], FsdpEngine.optimizer_step

    def note(engine, lr):
        seen.append(torch.cat([gradient.flatten() for _, gradient in engine.named_gradients()]))
        return step(engine, lr)

    monkeypatch.setattr(FsdpEngine, "optimizer_step", note)
    return seen


@pytest.mark.parametrize("updates", [1, 4])
@pytest.mark.parametrize("name", [name for name in get_args(Preset) if name not in OFFLINE])
def test_each_preset_raises_the_reward(run, name, updates):
    settings = [f"algorithm.name={name}", f"algorithm.updates_per_step={updates}", "rollout.samples_per_prompt=16"]
    if name == "dapo":
        # Nearly all samples reach this limit. At full size the penalty outweighs the reward, and stopping at once wins.
        settings.append("algorithm.overlong_penalty=0.05")
    history = run(*QUICK, *settings, "trainer.steps=6", f"actor.optimizer.lr={2e-2 if updates == 1 else 8e-3}")
    assert history[-1]["reward/mean"] > history[0]["reward/mean"] + 0.4
    assert (max(line["actor/clip_fraction"] for line in history) > 0) == (updates == 4)


@pytest.mark.parametrize("name", ["gspo", "cispo", "ppo"])
def test_no_term_of_the_loss_depends_on_the_cut_into_micro_batches(run, project, gradients, name):
    """In the second update the ratios and the KL have left their starting values."""
    policy = tiny.save_model(project / "policy", eos_token_id=[tiny.EOS, *range(30, 36)])
    settings = [f"model.path={policy}", "data.val=[]", "trainer.steps=1", "actor.optimizer={lr: 1e-2, eps: 1e-2}"]
    settings += [f"algorithm={{name: {name}, updates_per_step: 2, kl_coef: 0.5, entropy_coef: 0.1}}"]
    for budget in (1, 1000):
        roles = ["actor", "critic"][: 1 + (name == "ppo")]
        run(*settings, *(f"{role}.max_tokens_per_micro_batch={budget}" for role in roles), name=str(budget))
    half = len(gradients) // 2
    assert half == 2 * len(roles)
    assert min(gradient.norm() for gradient in gradients) > 0.01
    torch.testing.assert_close(gradients[:half], gradients[half:], atol=1e-4, rtol=1e-3)


def test_gap_masks_take_the_same_from_stale_samples_under_any_cut(run, project, gradients):
    """The second step's batch was sampled by the first one's weights."""
    settings = [*QUICK, "actor.optimizer={lr: 1e-2, eps: 1e-3}"]
    run(*settings, "trainer.mode=rollout_only", name="sampled")
    settings += ["trainer.mode=train_only", f"trainer.replay={project / 'sampled'}"]
    settings += ["algorithm.gap_masks=[{high: 2}, {level: seq-mean, high: 1.3}]"]
    single, whole = (run(*settings, f"actor.max_tokens_per_micro_batch={size}", name=str(size)) for size in (1, 1000))
    torch.testing.assert_close(gradients[:2], gradients[2:], atol=1e-4, rtol=1e-3)
    for name in ("rollout/masked_fraction", "rollout/masked_sample_fraction"):
        assert single[0][name] == 0 < single[1][name] == whole[1][name] < 1


def test_dapo_replaces_groups_without_signal_or_says_why_it_cannot(run, project):
    def only_some(completion, answer):
        return len(set(completion)) * (answer in "012")

    history = run(*QUICK, "algorithm.name=dapo", "rollout.samples_per_prompt=8", rewards=only_some)
    lines = read_lines(project / "run" / "samples" / "step-000001.jsonl")
    kept = [line for line in lines if line.get("kept", True)]
    assert len(kept) == history[0]["actor/trained_samples"] == 32 < len(lines)
    assert {line["answer"] for line in kept} <= set("012")
    assert history[0]["reward/mean"] == statistics.fmean(line["reward"] for line in lines)
    with pytest.raises(TrainingError, match=r"in 12 of 12 all samples got the same reward.*resample_rounds"):
        run(*QUICK, "algorithm={name: dapo, resample_rounds: 2}", rewards=lambda completion: 1, name="flat")


def test_dapos_penalty_shortens_responses_that_the_reward_would_lengthen(run):
    settings = [*QUICK, "algorithm.name=dapo", "rollout.samples_per_prompt=16", "actor.optimizer.lr=2e-2"]
    history = run(*settings, "trainer.steps=4", rewards=lambda completion: len(completion) / 100)
    assert history[-1]["response/length"] < 3.5 < history[0]["response/length"]


def test_a_resume_with_resampling_neither_loses_nor_repeats_a_prompt(run, project):
    def only_some(completion, answer):
        return len(set(completion)) * (answer in "0123")

    settings = [*QUICK, "algorithm.name=dapo", "trainer.steps=3"]
    run(*settings, "trainer.steps=1", rewards=only_some)
    assert run(*settings, rewards=only_some) == run(*settings, rewards=only_some, name="unbroken")
    assert len(samples(project / "run")) > 3 * 16
    assert samples(project / "run") == samples(project / "unbroken")


def test_a_users_advantage_and_loss_take_the_place_of_ours(run, project, gradients):
    (project / "parts.py").write_text(
        "def centred(rewards, groups):\n"
        "    return [r - rewards[groups == g].mean() for r, g in zip(rewards, groups)]\n"
        "def doubled(logprobs, advantages):\n"
        "    return -2 * advantages * logprobs\n"
        "def odd(logits): ...\n"
    )
    run(*QUICK, "trainer.steps=1", "algorithm.advantage=dr_grpo", name="ours")
    run(
        *QUICK,
        "trainer.steps=1",
        f"algorithm={{advantage: '{project}/parts.py:centred', loss: '{project}/parts.py:doubled'}}",
    )
    torch.testing.assert_close(gradients[1], 2 * gradients[0])
    with pytest.raises(ConfigError, match=r"algorithm\.loss .* takes `logits`\. It may take: logprobs"):
        run(f"algorithm.loss={project}/parts.py:odd", name="odd")


def test_an_entropy_bonus_alone_raises_the_entropy(run):
    history = run(
        *QUICK, "algorithm.entropy_coef=1", "actor.optimizer.lr=1e-2", "trainer.steps=3", rewards=lambda completion: 0
    )
    assert history[0]["actor/loss"] == pytest.approx(-history[0]["actor/entropy"], rel=1e-5)
    assert history[0]["actor/entropy"] + 0.1 < history[-1]["actor/entropy"]


def test_a_teacher_alone_draws_the_student_to_it(run, project, capsys):
    teacher = tiny.model_path("qwen3")
    settings = [f"algorithm.teacher={teacher}", "reward.functions=[]", "rollout.samples_per_prompt=16"]
    history = run(*settings, "trainer.steps=10", "actor.optimizer.lr=1e-2", "trainer.eval_temperature=1")

    def divergence(path):
        own, wanted = (
            tiny.distributions(tiny.reference(p), [1, 23, 41, 9], [2, 45, 3, 41, 7]) for p in (path, teacher)
        )
        return (own.exp() * (own - wanted)).sum(-1).mean()

    assert divergence(project / "run" / "model") < 0.8 * divergence(tiny.model_path())
    assert history[-1]["actor/teacher_kl"] < 0.8 * history[1]["actor/teacher_kl"]
    assert history[-1]["val/teacher_kl"] < history[0]["val/teacher_kl"]
    assert f"teacher_kl {history[-1]['actor/teacher_kl']:.3f}  " in capsys.readouterr().err
    with pytest.raises(ConfigError, match=r"^algorithm\.teacher: .*another vocabulary"):
        run(f"algorithm.teacher={tiny.save_model(project / 'few', vocab_size=tiny.VOCAB - 1)}", name="other")


def test_a_teacher_need_not_have_the_layers_that_lora_targets(run):
    settings = [f"algorithm.teacher={tiny.model_path('gpt2')}", "model.lora.rank=2", "model.lora.targets=q_proj"]
    assert run(*QUICK, *settings, "trainer.steps=1")[-1]["actor/teacher_kl"] > 0


def test_with_lora_the_reference_is_the_model_without_its_adapter_and_a_resume_is_exact(run, project, monkeypatch):
    engines, build = [], FsdpEngine.__init__
    monkeypatch.setattr(FsdpEngine, "__init__", lambda *a, **k: (engines.append(1), build(*a, **k))[1])
    settings = ["model.lora.rank=4", "algorithm.kl_coef=0.1", "actor.optimizer.lr=2e-2", "trainer.steps=3"]
    unbroken = run(*settings, name="unbroken")
    assert len(engines) == 1
    assert abs(unbroken[1]["actor/kl"]) < 1e-7 < 1e-3 < unbroken[3]["actor/kl"]
    run(*settings, "trainer.steps=2", "trainer.eval_every=0")
    assert run(*settings)[-1] == unbroken[-1]
    assert torch.equal(weights(project / "run" / "model"), weights(project / "unbroken" / "model"))
    assert (project / "run" / "model" / "adapter" / "adapter_config.json").is_file()
    # This sampler has weights of its own, and follows the merged ones.
    apart = run(*settings, "actor.offload_weights=true", name="apart")
    assert max(line["rollout/logprob_gap"] for line in apart[1:]) < 1e-4


def test_routing_replay_reaches_later_updates_and_needs_experts(run, gradients):
    settings = [*QUICK, "trainer.steps=1", "algorithm.updates_per_step=2", "actor.optimizer.lr=3e-2"]
    for replay in ("false", "true"):
        run(*settings, f"model.path={tiny.model_path('qwen3-moe')}", f"algorithm.routing_replay={replay}", name=replay)
    torch.testing.assert_close(gradients[2], gradients[0], atol=1e-5, rtol=1e-4)
    assert (gradients[3] - gradients[1]).norm() > 0.01 * gradients[1].norm()
    with pytest.raises(ConfigError, match=r"algorithm\.routing_replay"):
        run("algorithm.routing_replay=true")
