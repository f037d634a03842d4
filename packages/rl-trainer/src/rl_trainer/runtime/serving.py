"""The workers that serve the sampler and the reward models."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from torch import Tensor

from rl_config import Config, RolloutConfig, Serving, renaming
from rl_controller import ClassWithInitArgs, Execute, register
from rl_controller.models import Device, load_model, load_tokenizer
from rl_controller.replicas import ReplicaWorker
from rl_controller.transport import Source, open_receiver
from rl_reward.models import Classifier
from rl_rollout import Generation, LocalSampler, Request
from rl_trainer.planning.placement import place
from rl_trainer.planning.plan import Plan
from rl_trainer.runtime.workers import Neighbours

Prepare = Callable[[], tuple[Device, int]]


def replica_worker(config: Config, serving: Serving, devices: range, neighbours: Neighbours) -> ClassWithInitArgs:
    prepare = partial(_prepare, config, serving, devices.start, neighbours)
    if serving.backend == "vllm":
        from rl_rollout.vllm.worker import VllmWorker

        longest = config.data.max_prompt_tokens + config.rollout.max_new_tokens
        # Only the context limits the prompts that an agent or an environment writes, or that a reward model reads.
        bounded = serving.name == "rollout" and not (config.rollout.agent or config.rollout.environment)
        sleeps = place(config).takes_turns(devices)
        return ClassWithInitArgs(VllmWorker, serving, prepare, longest if bounded else None, sleeps)
    if serving.task == "classify":
        return ClassWithInitArgs(ClassifierWorker, serving, prepare)
    return ClassWithInitArgs(SamplerWorker, serving, prepare, len(devices))


def _prepare(config: Config, serving: Serving, index: int, neighbours: Neighbours) -> tuple[Device, int]:
    """This process's device, and the bytes that the cache may take there."""
    device = neighbours.device(config)
    return device, Plan.of(config).estimator(device).cache_limit(serving, index)


class SamplerWorker(ReplicaWorker):
    """The local sampler, alone or in the actor's processes. There, each of the first `ranks` is a replica."""

    def __init__(self, serving: Serving, prepare: Prepare, ranks: int) -> None:
        self._idle = self.rank >= ranks
        if self._idle:
            return
        actor: Any = self.get_fused_worker_by_name("actor")
        self._lent = actor.engine.model if actor else None
        device, cache = prepare()
        with renaming("model.path" if serving.name == "rollout" else f"{serving.key}.path"):
            model = self._lent or load_model(serving.model, device)
        settings = RolloutConfig(options=serving.options, memory_fraction=cache / model.device.memory_bytes)
        # Only the policy has stop strings, which need it.
        tokenizer = load_tokenizer(serving.model) if serving.name == "rollout" else None
        self._sampler = LocalSampler(model, settings, tokenizer)

    async def serve(self, request: Request) -> Generation:
        return await self._sampler.generate(request)

    def progress(self) -> int:
        return self._sampler.progress

    def take(self, weights: Iterable[tuple[str, Tensor]], version: int) -> None:
        if not self._idle:
            self._sampler.load_weights(None if self._lent else weights, version)

    @register(execute_mode=Execute.RANK_ZERO)
    async def abort(self) -> None:
        self._sampler.abort()

    @register(execute_mode=Execute.RANK_ZERO)
    async def sleep(self, keep_weights: bool) -> None:
        self._sampler.abort()
        if not self._lent:
            self._sampler.sleep(keep_weights)

    @register(execute_mode=Execute.RANK_ZERO)
    async def wake(self) -> None:
        self._sampler.wake()

    @register(execute_mode=Execute.RANK_ZERO)
    async def connect(self, sources: list[Source]) -> None:
        self._receiver = open_receiver(sources[0], self._sampler.model.device.place)

    @register(execute_mode=Execute.RANK_ZERO)
    async def receive(self, version: int) -> None:
        self.take(self._receiver.receive(), version)

    def close(self) -> None:
        for name in ("_sampler", "_lent"):
            vars(self).pop(name, None)


class ClassifierWorker(ReplicaWorker):
    def __init__(self, serving: Serving, prepare: Prepare) -> None:
        self._classifier = Classifier(serving.model, prepare()[0], key=serving.key)

    async def serve(self, request: list[int]) -> list[float]:
        return await self._classifier.classify(request)

    def progress(self) -> int:
        return self._classifier.progress

    @register(execute_mode=Execute.RANK_ZERO)
    async def sleep(self, keep_weights: bool) -> None:
        self._classifier.sleep()

    @register(execute_mode=Execute.RANK_ZERO)
    async def wake(self) -> None:
        self._classifier.wake()
