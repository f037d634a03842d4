"""The workers that serve the sampler and the reward models."""

from rl_config import Serving
from rl_controller import ClassWithInitArgs
from rl_controller.replicas import ReplicaWorker
from rl_reward.models import Classifier
from rl_rollout import ReplicaPlan, SamplerRegistry, SamplerWorker
from rl_trainer.planning.lengths import longest_sequence
from rl_trainer.planning.plan import Plan
from rl_trainer.runtime.workers import Neighbours


def replica_worker(plan: Plan, serving: Serving, devices: range, neighbours: Neighbours) -> ClassWithInitArgs:
    """The worker for a replica on these devices, with its part of the plan."""
    part = ReplicaPlan(
        serving=serving,
        ranks=len(devices),
        sleeps=plan.placement.takes_turns(devices),
        max_tokens=longest_sequence(plan.config, serving),
        select_device=neighbours.device,
        cache_bytes=plan.cache_budget(serving, devices).bytes_on,
    )
    if serving.task == "classify" and not serving.capabilities.classifies:
        return ClassWithInitArgs(ClassifierWorker, part)
    backend = SamplerRegistry.get_sampler_cls(serving.backend)
    assert issubclass(backend, SamplerWorker), "External servers are placed on no devices"
    return ClassWithInitArgs(backend, part)


class ClassifierWorker(ReplicaWorker):
    """A sequence classifier on transformers, as a replica."""

    def __init__(self, plan: ReplicaPlan) -> None:
        self._classifier = Classifier(plan.serving.model, plan.select_device(), key=plan.serving.key)

    async def serve(self, request: list[int]) -> list[float]:
        return await self._classifier.classify(request)

    def progress(self) -> int:
        return self._classifier.progress

    async def sleep(self, keep_weights: bool) -> None:
        self._classifier.sleep()

    async def wake(self) -> None:
        self._classifier.wake()
