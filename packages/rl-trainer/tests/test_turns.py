"""The order in which the actor and a sampler in another process give up and take a GPU that they share."""

from dataclasses import replace

import pytest
import torch

from projects import write_project
from rl_config import load_config
from rl_controller import ClassWithInitArgs, WorkerGroup
from rl_controller.replicas import ReplicaSet
from rl_trainer.planning.plan import Plan
from rl_trainer.runtime.events import Events
from rl_trainer.runtime.roles import Roles, Served
from rl_trainer.runtime.sync import StreamSync
from rl_trainer.runtime.workers import EngineWorker, Neighbours


class Recorder:
    """A replica that notes what it is asked."""

    def __init__(self, order):
        self._order = order

    def __getattr__(self, name):
        async def note(*_):
            self._order.append(name)

        return note


@pytest.mark.parametrize("weights", [False, True])
@pytest.mark.parametrize("optimizer", [False, True])
def test_the_actor_frees_its_cache_before_the_sampler_takes_memory(tmp_path, monkeypatch, weights, optimizer):
    settings = [f"actor.offload_weights={weights}", f"actor.offload_optimizer={optimizer}"]
    plan, order = Plan.of(load_config(write_project(tmp_path) / "config.yaml", settings)), []

    class OnAGpu(EngineWorker):
        """Its engine is real and on the CPU. It calls CUDA as it would on a GPU."""

        def __init__(self):
            shared = replace(plan.engine_plan(plan.engines[0][0]), shares_device=True, inline=False)
            super().__init__(shared, Neighbours(plan.config.cluster))
            self._device = replace(self._device, place=torch.device("cuda", 0))
            self.engine.offload = lambda **what: order.append("offload " + "+".join(filter(what.get, what)))

    monkeypatch.setattr(torch.accelerator, "empty_cache", lambda: order.append("empty"))
    monkeypatch.setattr(torch.cuda, "ipc_collect", lambda: order.append("collect"))
    events, replica = Events(), Recorder(order)
    with WorkerGroup(cls_with_init=ClassWithInitArgs(OnAGpu)) as actor:
        sync = StreamSync(actor, {0: range(1)}, [replica])
        roles = Roles(events, {"actor": actor}, Served(ReplicaSet("rollout", [replica]), [0]), [], sync)
        roles.take_devices_for("actor", keep_weights=False).optimizer_step(1e-3)
        roles.publish(1)
    events.close()
    at_rest = "+".join(["weights"] * weights + ["optimizer"] * optimizer)
    before = ["sleep", *["offload optimizer"] * optimizer, "check", "collect", "empty"]
    assert order == [*before, "receive", *[f"offload {at_rest}"] * bool(at_rest), "collect", "empty", "wake"]
