"""A Ray cluster on several hosts, started with the recipe in docs/clusters.md, and runs of `rl train` on it."""

import contextlib
import json
import re
import shlex
import shutil
import tempfile
from pathlib import Path

import pytest

import tiny
from network import network
from projects import weights, write_project
from rl_controller.ray.head import quiet_variables

PAGE = Path(__file__).parents[1] / "docs" / "clusters.md"
# With an epsilon this large, Adam moves each weight by a tenth of its gradient.
BY_GRADIENT = ["actor.optimizer={lr: 1e5, eps: 1e6, max_grad_norm: null}", "trainer.prompts_per_step=3", "data.val=[]"]
# With one device on each host, every rank is on another. Ray gives a dead host up after 20 s, not its usual 65.
_HARDWARE = {"RAY_OVERRIDE_RESOURCES": '{"CPU": 1}', "RAY_health_check_timeout_ms": 1000}


def recipe():
    """The commands in their order: once, on every node, on the first, on the others, and the run."""
    block = re.search(r"### A running Ray cluster.*?```sh\n(.*?)```", PAGE.read_text(), re.DOTALL)[1]
    return [line for line in block.splitlines() if not line.startswith("#")]


class Cluster:
    """Ray on a network's hosts. The first is the head."""

    def __init__(self, network):
        self.network, self.hosts, self.shared = network, network.hosts, network.shared
        once, self._everywhere, self._first, self._other, self._train = recipe()
        for host in self.hosts:
            host.variables |= quiet_variables(host.folder / "tmp" / "home") | {"HOME": "/tmp/home"}
            host.variables |= {"SHARED": self.shared, "FIRST_NODE": self.hosts[0].address, "THIS_NODE": host.address}
            host.variables |= _HARDWARE | {"HF_HUB_OFFLINE": 1, "RAY_START_HOOK": "ray_start_hook.stay_inside"}
            # A test may install something for one host there.
            paths = ["/tmp/site", host.variables.get("PYTHONPATH"), str(Path(__file__).parent)]
            host.variables["PYTHONPATH"] = ":".join(filter(None, paths))
        self.hosts[0].run(once)
        for host in self.hosts:
            self.start_ray(host)

    def start_ray(self, host):
        script = self._first if host is self.hosts[0] else self._other
        # Ray's processes would keep a pipe open.
        host.run(f"{self._everywhere}\n{script} >/tmp/ray-start.log 2>&1 || ! cat /tmp/ray-start.log")

    def working(self):
        """The hosts on which a worker runs."""
        return [host for host in self.hosts if any(re.match(r"ray::\w*Host", name) for name in host.programs())]

    def new_project(self):
        """A project in the shared folder, with its model."""
        project = write_project(Path(tempfile.mkdtemp(prefix="project-", dir=self.shared)))
        config = json.loads((project / "config.yaml").read_text())
        config["model"]["path"] = str(shutil.copytree(tiny.model_path(), project / "policy"))
        (project / "config.yaml").write_text(json.dumps(config))
        return project

    def start(self, script, cwd="/", on=0, **variables):
        """A script on one host, in a shell that is prepared as the recipe says."""
        return self.hosts[on].start(f"{self._everywhere}\n{script}", cwd, **variables)

    @contextlib.contextmanager
    def training(self, project, *overrides, name="run", on=0, **variables):
        """The recipe's `rl train`, while it runs. It has one training device unless `overrides` say otherwise."""
        settings = ["actor.devices=1", f"trainer.output_dir={project / name}", *overrides]
        with self.start(f"exec {self._train} {shlex.join(settings)}", project, on, **variables) as process:
            try:
                yield Run(process)
            finally:
                if process.poll() is None:
                    for member in process.children():
                        member.kill()

    def train(self, project, *overrides, name="run", **options):
        """Runs to the end, and returns the metrics without the timings."""
        with self.training(project, *overrides, name=name, **options) as run:
            run.ends_with(0)
        return history(project / name)


class Run:
    """A command that is running. `said` is what has been read of its output."""

    def __init__(self, process):
        self.process, self.said = process, ""

    def until(self, pattern):
        for line in self.process.stdout:
            self._note(line)
            if re.search(pattern, line):
                return line
        raise AssertionError(f"It ended without saying {pattern!r}:\n{self.said}")

    @contextlib.contextmanager
    def paused_after(self, step):
        """The driver stands still inside, so that the run can't end meanwhile."""
        self.until(rf"^step +{step}\b")
        (driver,) = self.process.children()
        driver.suspend()
        try:
            yield
        finally:
            driver.resume()
            self.process.resume()  # nsenter stops when its child does.

    def ends_with(self, status):
        for line in self.process.stdout:
            self._note(line)
        assert self.process.wait() == status, self.said
        return self.said

    def _note(self, line):
        print(line, end="")  # For the report of a test that runs out of time.
        self.said += line


def history(run):
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [{key: value for key, value in line.items() if not key.startswith("time/")} for line in lines]


def assert_same_training(run, reference):
    """For runs with `BY_GRADIENT`. The distance that each weight has moved is a sum of its gradients."""
    assert history(run) == [pytest.approx(line, abs=1e-4) for line in history(reference)]
    assert max(line.get("rollout/logprob_gap", 0) for line in history(run)) < 1e-4
    start = weights(tiny.model_path())
    moved, wanted = (weights(folder / "model") - start for folder in (run, reference))
    error, largest = (moved - wanted).abs().max(), wanted.abs().max()
    print(f"{run.name}: weights differ by {error:.1e}, which is {error / largest:.1e} of the largest move")
    # So far that a sampler with old weights would show.
    assert largest > 0.01
    assert error < 1e-4 * min(largest, 1)


@contextlib.contextmanager
def cluster(folder, count=4):
    with network(folder, count) as hosts:
        yield Cluster(hosts)
