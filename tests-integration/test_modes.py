"""Sampling and training apart, offloading, and exporting a checkpoint."""

import json

import pytest
import torch
from tokenizers import AddedToken
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import tiny
from projects import assert_rewards, judge, reward_model, samples, set_reward, weights
from rl_config import ClusterConfig, ConfigError
from rl_controller.models import Device
from rl_engines import FsdpEngine
from rl_rollout import LocalSampler

SAMPLE = "trainer.mode=rollout_only"


@pytest.fixture
def replay(run, project, monkeypatch):
    """Overrides that train on the batches of two steps, which were sampled with no engine."""
    with monkeypatch.context() as patch:
        patch.delattr(FsdpEngine, "__init__")
        history = run(SAMPLE, name="sampled")
    assert [line["step"] for line in history if "val/reward" in line] == [0]
    assert not (project / "sampled" / "model").exists()
    return ["trainer.mode=train_only", f"trainer.replay={project / 'sampled'}"]


def test_a_saved_batch_trains_as_a_fresh_one_does_with_no_sampler_data_or_reward(run, replay, project, monkeypatch):
    fresh = run("trainer.steps=1", "data.val=[]", name="fresh")
    monkeypatch.delattr(LocalSampler, "__init__")
    nothing = ["data.train=[]", "reward.functions=[]"]
    assert run(*replay, *nothing, "trainer.steps=1") == fresh
    assert torch.equal(weights(project / "run" / "model"), weights(project / "fresh" / "model"))
    resumed = run(*replay, *nothing)
    assert resumed == run(*replay, name="unbroken")
    assert resumed[1]["rollout/staleness"] == 1
    samples = [(project / name / "samples" / "step-000002.jsonl").read_text() for name in ("run", "sampled")]
    assert samples[0] == samples[1] != ""


def test_a_sampling_run_resumes(run, project):
    run(SAMPLE, "trainer.steps=1")
    assert run(SAMPLE) == run(SAMPLE, name="unbroken")
    assert sorted(file.name for file in (project / "run" / "batches").iterdir()) == [
        "step-000001.safetensors",
        "step-000002.safetensors",
    ]


def test_a_replay_that_does_not_suit_is_refused(run, replay, project):
    other = tiny.save_model(project / "other")
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens([AddedToken("new")])
    tokenizer.save_pretrained(other)
    for override, message in [
        ("trainer.steps=3", "trainer.steps is 3, but trainer.replay has batches only up to step 2"),
        ("rollout.temperature=0.5", "rollout.temperature is 0.5, but trainer.replay has 1.0"),
        ("trainer.prompts_per_step=1", "trainer.prompts_per_step is 1"),
        (f"trainer.replay={project}", "has no saved batches"),
        (f"trainer.output_dir={project / 'sampled'}", "Choose another trainer.output_dir"),
        (f"model.path={other}", "another vocabulary"),
    ]:
        with pytest.raises(ConfigError, match=message):
            run(*replay, override)
    last = project / "sampled" / "batches" / "step-000002.safetensors"
    last.write_bytes(last.read_bytes()[:-9])
    with pytest.raises(ConfigError, match=r"step-000002\.safetensors is damaged"):
        run(*replay)
    assert not (project / "run").exists()


def test_offloading_gives_the_sampler_its_own_weights_and_changes_no_result(run, monkeypatch):
    naps, sleep = [], LocalSampler.sleep
    monkeypatch.setattr(LocalSampler, "sleep", lambda self, keep: (naps.append(self), sleep(self, keep)))
    common = ["algorithm.kl_coef=0.1", "actor.optimizer.lr=1e-2"]
    shared = run(*common, name="shared")
    assert not naps
    assert run(*common, "actor.offload_weights=true", "actor.offload_optimizer=true") == shared
    assert len(naps) == 3  # for two updates and the export


@pytest.mark.parametrize("setting", ["auto", "bfloat16"])
def test_an_export_keeps_the_masters_and_loads_in_the_type_that_was_validated(rl, run, project, setting):
    run(f"model.dtype={setting}", "trainer.steps=1")
    wanted = Device.select(ClusterConfig(device="cpu")).compute_dtype(setting)
    for folder in (project / "run" / "model", rl("export", "run")[1].strip()):
        assert AutoModelForCausalLM.from_pretrained(folder).dtype == wanted
        assert not torch.equal(weights(folder), weights(folder).bfloat16().float())


def test_an_export_keeps_the_template_and_every_stop_id(rl, run, project):
    GenerationConfig(eos_token_id=[tiny.EOS, 30]).save_pretrained(tiny.save_model(project / "policy"))
    run(f"model.path={project / 'policy'}", "trainer.steps=1", "data.val=[]")
    for folder in (project / "run" / "model", rl("export", "run")[1].strip()):
        assert AutoModelForCausalLM.from_pretrained(folder).generation_config.eos_token_id == [tiny.EOS, 30]
        assert AutoTokenizer.from_pretrained(folder).chat_template == tiny.TEMPLATE


def test_export_writes_any_whole_checkpoint(rl, run, project, snapshot):
    run("trainer.save_every=1")
    run("trainer.steps=1", name="short")
    status, out, _ = rl("export", "run")
    assert (status, out) == (0, f"{project / 'run' / 'exports' / 'step-000002'}\n")
    assert snapshot(out.strip()).keys() == snapshot(project / "run" / "model").keys()
    assert torch.equal(weights(out.strip()), weights(project / "run" / "model"))
    assert rl("export", "run/checkpoints/step-000001", "--output", "early")[0] == 0
    assert torch.equal(weights(project / "early"), weights(project / "short" / "model"))

    for arguments, message in [
        ("run --output early", "not an empty folder"),
        ("run --step 7", "only of 1, 2"),
        ("run/checkpoints/step-000001 --step 2", "contradicts"),
        ("early", "not a run folder"),
    ]:
        status, _, err = rl("export", *arguments.split())
        assert status == 2
        assert message in err


@pytest.mark.parametrize("staleness", [0, 1])
def test_a_colocated_reward_model_and_judge_take_turns_with_sampler_and_actor(rl, run, project, staleness):
    direct, (asking, verdict) = reward_model(project / "critic"), judge(tiny.model_path("qwen3"))
    set_reward(project, models=[{"path": "./critic"}, {"path": tiny.model_path("qwen3"), "judge": asking}])
    run("actor.offload_weights=true", f"algorithm.max_staleness={staleness}", "trainer.steps=3")
    assert_rewards(lines := samples(project / "run"), direct, verdict)
    out = rl("score", "config.yaml", "run/samples/step-000001.jsonl", "model.path=null", "--json")[1]
    rescored = [json.loads(line)["reward"] for line in out.splitlines()]
    assert rescored == pytest.approx([line["reward"] for line in lines[:8]], abs=1e-4)
