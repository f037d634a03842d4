"""What a run hands over: its model folder, the card in it, and the upload."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

import hub_server
import sources
import tiny
from projects import weights
from rl_config import ModelConfig, load_config
from rl_engines import FsdpEngine
from rl_trainer.export import loadable
from rl_trainer.run.checkpoints import Checkpoints

KEY = "sk-Zq81LmPw04XvTy72Rb"
SHORT = ("trainer.steps=1", "data.val=[]")


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with hub_server.serving(monkeypatch, tmp_path / "hub") as server:
        yield server


def exported(rl, *arguments):
    status, out, err = rl("export", "run", *arguments)
    assert status == 0, err
    return Path(out.splitlines()[0])


def test_at_a_rate_of_zero_a_run_leaves_its_source_and_a_card(rl, run, project):
    source = sources.publish(tiny.model_path("qwen3"), project / "source")
    run(f"model.path={source}", "model.dtype=bfloat16", "actor.optimizer.lr=0", *SHORT)
    moved = source.rename(project / "moved")
    status, _, err = rl("export", "run")
    assert (status, "--base" in err) == (2, True)
    for folder in (project / "run" / "model", exported(rl, "--base", "moved")):
        sources.assert_same_model(moved, folder, ["README.md"])
        assert (folder / "config.json").read_bytes() == (moved / "config.json").read_bytes()
    assert rl("export", "run", "--base", tiny.model_path("qwen3"))[0] == 2


def test_a_given_template_replaces_each_copy_of_the_sources(rl, run, project):
    source = shutil.copytree(tiny.model_path(), project / "source")
    (source / "chat_template.jinja").unlink()
    (source / "generation_config.json").unlink()
    for name, change in ("tokenizer_config", {"chat_template": tiny.TEMPLATE}), ("config", {"eos_token_id": 30}):
        file = source / f"{name}.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | change))
    (project / "own.jinja").write_text(own := tiny.TEMPLATE.replace("<s>", "<s>own "))
    run(f"model.path={source}", f"model.chat_template={project / 'own.jinja'}", *SHORT)
    (project / "own.jinja").write_text(tiny.TEMPLATE)
    for folder in (project / "run" / "model", exported(rl)):
        assert AutoTokenizer.from_pretrained(folder).chat_template == own
        assert json.loads((folder / "tokenizer_config.json").read_text())["chat_template"] == own
        assert json.loads((folder / "generation_config.json").read_text())["eos_token_id"] == [30, tiny.EOS]


def test_the_card_has_base_data_reward_settings_and_scores_and_nothing_private(hub, run, project, monkeypatch):
    files = {file.name: file.read_bytes() for file in Path(tiny.model_path()).iterdir()}
    files |= {"README.md": b"---\nlicense: mit\ntags: [old]\n---\nThe base.", "LICENSE": b"MIT", "x.gguf": b"other"}
    base = hub.repositories["nobody/tiny"] = hub_server.Repository(False, files)
    (project / "keyed.py").write_text("def score(completion, door):\n    return len(completion)\n")
    monkeypatch.setenv("DOOR", KEY)
    reward = f"reward.functions=[{{name: '{project}/keyed.py:score', weight: 2, kwargs: {{door: '${{oc.env:DOOR}}'}}}}]"
    history = run("model.path=nobody/tiny", reward)

    folder = project / "run" / "model"
    assert sources.files(folder) == files.keys() - {"x.gguf"}
    card = (folder / "README.md").read_text()
    metadata, settings = yaml.safe_load(card.split("---")[1]), yaml.safe_load(card.split("````")[1][4:])
    assert (metadata["license"], metadata["base_model"], "old" in metadata["tags"]) == ("mit", "nobody/tiny", False)
    assert (settings["actor"]["optimizer"]["lr"], settings["algorithm"]["name"]) == (1e-3, "grpo")
    scores = f"| `val/reward` | {history[0]['val/reward']:.4g} | {history[-1]['val/reward']:.4g} |"
    for wanted in (base.commit, "`train.jsonl` (6 rows", "`keyed.py:score` x 2", "| Base model | Step 2 |", scores):
        assert wanted in card
    assert KEY not in card
    assert str(project) not in card


def test_the_users_files_links_and_card_outlast_the_next_export(run, project):
    run(*SHORT)
    link, folder = project / "run" / "model", project / "big"
    link.symlink_to(link.rename(folder))
    (folder / "notes").mkdir()
    for name in ("notes/today.txt", "model.gguf", "model-00001-of-00002.safetensors"):
        (folder / name).write_text("mine")
    (folder / "elsewhere").symlink_to("nowhere")
    before = weights(folder)
    run("trainer.steps=2", "data.val=[]")
    assert link.is_symlink()
    assert not torch.equal(weights(folder), before)
    assert [(folder / name).read_text() for name in ("notes/today.txt", "model.gguf")] == ["mine", "mine"]
    assert (folder / "elsewhere").readlink() == Path("nowhere")
    assert not (folder / "model-00001-of-00002.safetensors").exists()

    card = (folder / "README.md").read_text()
    assert "after step 2" in card
    (folder / "README.md").write_text(edited := card.replace("## Settings", "## My settings"))
    assert not list(folder.glob("*.old*"))
    settings = (folder / "generation_config.json").read_text()
    for temperature in (1, 2):
        (folder / "generation_config.json").write_text(f'{{"temperature": {temperature}}}')
        run("trainer.steps=3", "data.val=[]")
    assert (folder / "README.md").read_text() == edited
    assert {file.name: file.read_text() for file in folder.glob("generation_config*")} == {
        "generation_config.json": settings,
        "generation_config.json.old1": '{"temperature": 1}',
        "generation_config.json.old2": '{"temperature": 2}',
    }


def test_a_project_that_is_its_own_base_moves_and_exports_no_private_file(rl, run, project):
    home = shutil.copytree(tiny.model_path(), project / "home")
    (home / "keys.env").write_text(KEY)
    run(f"model.path={home}", *SHORT, name="home/runs/a")
    moved = home.rename(project / "moved")
    status, _, err = rl("export", "moved/runs/a", "--output", "out")
    assert status == 0, err
    assert torch.equal(weights(project / "out"), weights(moved / "runs/a/model"))
    assert {file.name for file in (project / "out").iterdir()} == {
        file.name for file in Path(tiny.model_path()).iterdir()
    } | {"README.md"}
    shutil.copy(project / "out/model.safetensors", moved)
    status, _, err = rl("export", "moved/runs/a")
    assert (status, "is not the model" in err) == (2, True)


def test_the_best_step_is_exported_though_the_run_prunes_meanwhile(rl, run, project, monkeypatch):
    history = run("trainer.steps=3", "trainer.save_every=1", "trainer.eval_every=1", "trainer.keep_checkpoints=3")
    lines = [line | {"val/reward": score} for line, score in zip(history, (0.1, 0.2, 0.9, 0.3), strict=True)]
    (project / "run" / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    wanted, checkpoints = weights(exported(rl, "--step", "2", "--output", "second")), project / "run" / "checkpoints"
    write = FsdpEngine.export_checkpoint

    def prune_first(*arguments):
        Checkpoints(checkpoints).prune(3, 1, [])
        write(*arguments)

    monkeypatch.setattr(FsdpEngine, "export_checkpoint", prune_first)
    assert torch.equal(weights(exported(rl, "--step", "best")), wanted)
    assert Checkpoints(checkpoints).steps() == [2, 3]
    assert rl("export", "run", "--step", "worst")[0] == 2


def test_a_checkpoint_that_is_not_finite_is_not_exported(rl, run, project):
    run(*SHORT)
    engine = FsdpEngine(load_config(project / "config.yaml").model)
    engine.model.module.model.norm.weight.data[3] = float("inf")
    Checkpoints(project / "run" / "checkpoints").save(2, lambda folder: engine.save(folder / "actor"))
    status, out, err = rl("export", "run")
    assert (status, out) == (1, "")
    assert "model.norm.weight holds values that aren't finite" in err
    assert not any((project / "run" / "exports").iterdir())


def test_checkpoints_and_adapters_load_as_the_model_that_they_stand_for(run, project):
    run("model.lora.rank=2", *SHORT)
    result = project / "run" / "model"
    settings = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False, use_rslora=True)
    other = peft.get_peft_model(tiny.reference(tiny.model_path()), settings)
    other.save_pretrained(project / "other")
    shutil.copytree(result / "adapter", project / "alone")
    ours = ["run", "run/checkpoints/step-000001", "run/model/adapter", "alone"]
    wanted = dict.fromkeys(ours, sources.logits(result)) | {"other": other(sources.IDS).logits.detach()}
    for path, logits in wanted.items():
        config = load_config(project / "config.yaml", [f"model.path={project / path}"])
        with loadable(config):
            torch.testing.assert_close(sources.logits(config.model.path), logits, atol=1e-4, rtol=0)
            assert Path(config.model.path, "adapter", "adapter_config.json").is_file()
        assert (sources.logits(tiny.model_path()) - logits).abs().max() > 0.01
    assert not list(project.rglob(".model-*"))


def test_a_push_is_private_has_only_the_model_and_keeps_an_edited_card(hub, rl, run, project, snapshot, monkeypatch):
    run(*SHORT)
    own = snapshot(folder := exported(rl))
    (folder / "notes.txt").write_text("mine")
    assert rl("export", "run", "--push", "tuned")[:2] == (0, f"{folder}\n{hub.url}/me/tuned\n")
    assert hub.repositories["me/tuned"] == hub_server.Repository(True, own)

    theirs = {"README.md": b"Edited on the hub.", "plot.png": b"plot"}
    hub.repositories["me/tuned"].files |= theirs | {"model-00001-of-00002.safetensors": b"earlier"}
    exported(rl, "--push", "me/tuned", "--public")
    assert hub.repositories["me/tuned"] == hub_server.Repository(True, own | theirs)

    hub.repositories["me/open"] = hub_server.Repository(False)
    status, _, err = rl("export", "run", "--push", "me/open")
    assert (status, "is public" in err, hub.repositories["me/open"].files) == (2, True, {})
    exported(rl, "--push", "me/new", "--public")
    assert hub.repositories["me/new"] == hub_server.Repository(False, own)

    monkeypatch.setenv("HF_TOKEN", KEY)
    status, out, err = rl("export", "run", "--push", "me/tuned")
    assert (status, out, "upload failed" in err, KEY in err) == (1, f"{folder}\n", True, False)
    monkeypatch.delenv("HF_TOKEN")
    for arguments, message in ("--push me/x", "needs a token"), ("--push a/b/c", "owner/name"), ("--public", "--push"):
        status, _, err = rl("export", "run", *arguments.split())
        assert (status, message in err) == (2, True)


def test_a_models_own_code_is_of_its_revision_and_is_exported(hub, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    files = {file.name: file.read_bytes() for file in Path(tiny.model_path()).iterdir()}
    classes = {"AutoConfig": "modeling_own.OwnConfig", "AutoModelForCausalLM": "modeling_own.Own"}
    files["config.json"] = json.dumps(
        json.loads(files["config.json"]) | {"model_type": "own", "auto_map": classes}
    ).encode()
    files["modeling_own.py"] = (
        b"from transformers import LlamaConfig, LlamaForCausalLM\n"
        b"class OwnConfig(LlamaConfig):\n    model_type = 'own'\n"
        b"class Own(LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    commit = hub.repositories.setdefault("nobody/own", hub_server.Repository(False, files)).commit
    FsdpEngine(ModelConfig(path="nobody/own", revision=commit, trust_remote_code=True)).export(tmp_path / "export")
    assert hub.revisions == {commit}
    assert sources.files(tmp_path / "export") == files.keys()
    own = AutoModelForCausalLM.from_pretrained(tmp_path / "export", trust_remote_code=True)
    assert type(own).__name__ == "Own"
    assert torch.equal(own(sources.IDS).logits, sources.logits(tiny.model_path()))
