"""`trainer.resume_from`."""

import json
import shutil

import pytest

import tiny
from projects import samples, weights
from rl_config import ConfigError
from rl_engines import FsdpEngine
from rl_trainer import train

IN_ORDER = "data.shuffle=false", "rollout.samples_per_prompt=2"


def answers(folder):
    return "".join(line["answer"] for line in samples(folder)[::2])


def test_with_the_same_settings_a_branch_equals_its_parent_and_leaves_it_untouched(run, project, snapshot):
    settings = "trainer={steps: 4, save_every: 2}", "algorithm={kl_coef: 0.1, kl_in: reward, kl_target: 1e-9}"
    parent, before = run(*settings), snapshot(project / "run")
    branch = run(*settings, f"trainer.resume_from={project}/run/checkpoints/step-000002", name="branch")
    assert (branch[0]["step"], "val/reward" in branch[0], branch[1:]) == (2, True, parent[3:])
    assert weights(project / "branch" / "model").equal(weights(project / "run" / "model"))
    assert snapshot(project / "run") == before
    assert "Earlier training: up to step 2" in (project / "branch" / "model" / "README.md").read_text()


def test_a_branch_takes_new_settings_keeps_its_place_in_the_data_and_resumes_by_itself(rl, run, project):
    run(*IN_ORDER, "algorithm={kl_coef: 0.1, kl_in: reward, kl_target: 1}")
    changed = [*IN_ORDER, "trainer.prompts_per_step=3", "actor.optimizer.lr=5e-3", "reward.functions=exact_match"]
    changed += ["algorithm={kl_coef: 0.3, kl_in: reward, kl_target: 1}"]
    with pytest.raises(ConfigError, match=f"trainer.resume_from={project}/run"):
        run(*changed)
    line = run(*changed, "trainer.steps=3", f"trainer.resume_from={project}/run", name="branch")[-1]
    assert (line["step"], line["actor/lr"], line["actor/kl_coef"], line["reward/mean"]) == (3, 5e-3, 0.3, 0)

    shutil.copytree(project / "run", project / "other")
    with pytest.raises(ConfigError, match="didn't begin at"):
        run(*changed, "trainer.steps=4", f"trainer.resume_from={project}/other", name="branch")
    shutil.rmtree(project / "run")
    run(*changed, "trainer.steps=4", f"trainer.resume_from={project}/run", name="branch")
    assert answers(project / "branch") == "450123"
    assert rl("export", "branch")[0] == 0


def test_other_data_starts_at_its_first_row_and_the_parents_model_may_be_the_reference(rl, run, project):
    run(*IN_ORDER)
    settings = [*IN_ORDER, "data.train=val.jsonl", "model.path=./run/model", "algorithm.kl_coef=0.1", "trainer.steps=3"]
    status, output, errors = rl("train", "config.yaml", *settings, "trainer={resume_from: run, output_dir: branch}")
    assert (status, "val/reward: " in output) == (0, True), errors
    assert answers(project / "branch") == "01"


def test_what_does_not_fit_is_refused_before_anything_loads(run, project, monkeypatch):
    run()
    run("model.lora.rank=2", name="lora")
    swapped = shutil.copytree(tiny.model_path(), project / "swapped")
    tokenizer = json.loads((swapped / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (swapped / "tokenizer.json").write_text(json.dumps(tokenizer))
    monkeypatch.setattr(FsdpEngine, "__init__", lambda *_, **__: pytest.fail("A model was loaded."))
    pairs = {"data": {"train": str(project / "pairs.jsonl")}, "algorithm": {"name": "dpo"}}
    (project / "pairs.jsonl").write_text(json.dumps({"prompt": "a", "chosen": "b", "rejected": "c"}))
    branch = {"steps": 3, "resume_from": str(project / "run"), "output_dir": str(project / "branch")}
    with pytest.raises(ConfigError, match=r"DPO's reference is model.path.*run/model"):
        train(pairs | {"model": {"path": tiny.model_path()}, "trainer": branch})
    for parent, setting, message in [
        ("run", f"model.path={swapped}", "its tokenizer doesn't give 'a' the id"),
        ("run", f"model.path={tiny.model_path('qwen2')}", "don't fit model.path"),
        ("run", f"model.path={tiny.save_model(project / 'wide', intermediate_size=64)}", "has the shape"),
        ("run", "model.lora.rank=2", "model.lora.rank=0"),
        ("lora", "model.lora={rank: 2, alpha: 9}", "model.lora.alpha"),
        ("lora", f"model={{path: {project}/run/model, lora: {{rank: 2}}}}", "an adapter needs its base"),
        ("run", "trainer.steps=2", "trainer.steps=4"),
        ("run", f"trainer.output_dir={project}/run", "Choose another trainer.output_dir"),
        ("run", f"trainer.output_dir={project}/run/inside", "outside it"),
        ("run/model", "trainer.seed=1", "name it as model.path"),
        ("run/checkpoints/step-000001", "trainer.seed=1", "no checkpoint of step 1"),
    ]:
        with pytest.raises(ConfigError, match=message):
            run("trainer.steps=3", f"trainer.resume_from={project / parent}", setting, name="branch")
        assert not (project / "branch").exists()
