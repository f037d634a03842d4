"""Writes a small project with a run folder of each kind, as the source on the path does.

python format_runs.py tests-integration/formats/VERSION

Run it once with the source that brings a new format version, and never again for that folder. In `expected` is what
that source itself made of each run when it went on to step 4. Paths are written as if the project were at /project.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import projects
import tiny

RUNS = {
    "whole": ["algorithm={name: ppo, kl_coef: 0.1, kl_in: reward, kl_target: 0.01, kl_horizon: 10}"],
    "lora": ["model.lora={rank: 2, targets: [v_proj]}", "algorithm.kl_coef=0.1"],
    "sampled": ["trainer.mode=rollout_only"],
}
SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 4}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        project = projects.write_project(Path(scratch))
        tiny.save_model(project / "base", num_hidden_layers=1, **SIZES)
        config = json.loads((project / "config.yaml").read_text())
        config["model"]["path"], config["actor"]["optimizer"]["lr"] = "./base", 1e-2
        config["trainer"]["keep_checkpoints"] = 1
        (project / "config.yaml").write_text(json.dumps(config, indent=2) + "\n")
        (expected := project / "expected").mkdir()

        def keep(name, history):
            (expected / f"{name}.json").write_text(json.dumps(history) + "\n")
            if (weights := project / "further/model/model.safetensors").exists():
                shutil.copy(weights, expected / f"{name}.safetensors")
            shutil.rmtree(project / "further")

        for name, settings in RUNS.items():
            projects.run_project(project, *settings, name=name)
            shutil.copytree(project / name, project / "further")
            keep(name, projects.run_project(project, *settings, "trainer.steps=4", name="further"))
        replay = "trainer.mode=train_only", f"trainer.replay={project / 'sampled'}"
        keep("replayed", projects.run_project(project, *replay, name="further"))

        for file in [*project.rglob("*.yaml"), *project.rglob("*.json"), *project.rglob("*.md")]:
            file.write_text(file.read_text().replace(scratch, "/project"))
        shutil.copytree(project, sys.argv[1], ignore=shutil.ignore_patterns("report.html", ".lock", "__pycache__"))
