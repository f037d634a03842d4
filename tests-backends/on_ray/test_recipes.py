"""The recipes that need Kubernetes or Slurm, as far as they can be read. tests-backends/hosts runs the plain one."""

import re
import shlex
from pathlib import Path

import ray
import yaml

from rl_config import load_config

PAGE = (Path(__file__).parents[2] / "docs" / "clusters.md").read_text()


def recipe(heading):
    return re.search(rf"### {heading}\n.*?```\w+\n(.*?)```", PAGE, re.DOTALL)[1]


def test_kuberay_makes_a_token_and_has_the_devices_that_its_command_wants():
    job = yaml.safe_load(recipe("KubeRay"))["spec"]
    cluster = job["rayClusterSpec"]
    # KubeRay refuses authOptions without a rayVersion.
    assert (cluster["authOptions"], cluster["rayVersion"]) == ({"mode": "token"}, ray.__version__)
    config = load_config(None, shlex.split(job["entrypoint"])[3:])
    (workers,) = cluster["workerGroupSpecs"]
    gpus = workers["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"]
    assert (config.cluster.devices_per_node, config.actor.devices) == (gpus, gpus * workers["replicas"])


def test_slurm_has_a_token_before_the_first_start():
    script = recipe("Slurm")
    assert script.index("export RAY_AUTH_TOKEN=") < script.index("ray start")
