"""Whole runs on a 4-bit base and from an adapter folder, and the plans for one GPU."""

import json
from pathlib import Path

import peft
import pytest
import torch

import hub_server
import published
import sources
import tiny
from rl_config import load_config
from rl_trainer import evaluate

EXAMPLES = Path(__file__).parents[1] / "examples" / "gpu"


def test_a_4_bit_base_learns_and_its_export_and_adapter_answer_as_it_did(run, project):
    settings = ["model={lora: {rank: 8}, quantization: nf4}", "rollout.samples_per_prompt=8"]
    history = run(*settings, "trainer.steps=25", "actor.optimizer.lr=2e-2")
    assert history[0]["val/reward"] < 0.3 < 0.8 < history[-1]["val/reward"]
    assert max(line["rollout/logprob_gap"] for line in history[1:]) < 1e-4
    result = project / "run" / "model"
    assert "not quantized" in (result / "README.md").read_text()
    assert "quantization_config" not in (result / "config.json").read_text()
    for path in (result, result / "adapter"):
        metrics = evaluate(load_config(project / "config.yaml", [*settings, f"model.path={path}"]))
        assert metrics["val/reward"] == history[-1]["val/reward"]


def test_a_run_from_an_adapter_resumes_exports_and_uploads_no_path(rl, run, project, monkeypatch, tmp_path):
    adapted = published.save_adapter(tiny.save_model(project / "base"), project / "adapter")
    published.change_config(project / "adapter", "adapter_config.json", base_model_name_or_path="base")
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template += "own "
    tokenizer.save_pretrained(project / "adapter")
    settings = [f"model.path={project / 'adapter'}", "model.lora.rank=4", "algorithm.kl_coef=0.1", "data.val=[]"]
    unbroken = run(*settings, name="unbroken")
    assert unbroken[-2]["actor/kl"] == pytest.approx(0, abs=1e-8)  # The reference is base and adapter.
    run(*settings, "trainer.steps=1")
    assert run(*settings)[-1] == unbroken[-1]
    assert (project / "run/model/chat_template.jinja").read_text() == tokenizer.chat_template

    with hub_server.serving(monkeypatch, tmp_path / "hub") as hub:
        assert rl("export", "run", "--push", "me/tuned")[0] == 0
    files = hub.repositories["me/tuned"].files
    assert json.loads(files["adapter/adapter_config.json"])["base_model_name_or_path"] == "base"
    assert not [name for name, contents in files.items() if str(project).encode() in contents]
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained(project / "run/exports/step-000002/adapter")
    torch.testing.assert_close(loaded(sources.IDS).logits, sources.logits(project / "run/model"), atol=1e-4, rtol=0)

    assert rl("export", "adapter", "--output", "merged")[0] == 0
    torch.testing.assert_close(sources.logits(project / "merged"), adapted(sources.IDS).logits, atol=1e-4, rtol=0)
    published.change_config(project / "adapter", "adapter_config.json", lora_alpha=30)
    status, _, errors = rl("train", "config.yaml", *settings, "trainer.steps=3")
    assert (status, "adapter_config.json differs" in errors) == (2, True)


@pytest.mark.parametrize(
    ("name", "without", "gigabytes", "host_gib"),
    [("16gb", "model.quantization=null", 16, 0), ("80gb", "actor.offload_optimizer=true", 80, 91.5)],
)
def test_8b_fits_one_gpu_only_with_its_setting(rl, name, without, gigabytes, host_gib):
    def plan(*overrides):
        status, output, errors = rl("plan", str(EXAMPLES / f"one-gpu-{name}.yaml"), *overrides, "--json")
        assert status == 0, errors
        return json.loads(output)

    planned, other = plan(), plan(without)
    assert (planned["fits"], planned["total_devices"], other["fits"]) == (True, 1, False)
    assert planned["memory"][0]["peak_gib"] * 2**30 < gigabytes * 1e9
    assert planned["host_gib"] == pytest.approx(host_gib, abs=0.1)
    assert ("actor.offload_optimizer=always" in other["remedies"]) == (name == "80gb")
