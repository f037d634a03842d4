"""The plan of a run: `rl plan` prints it, and `rl train` carries it out."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self, cast

import torch

from rl_config import (
    BACKENDS,
    Config,
    ConfigError,
    ModelConfig,
    ParallelConfig,
    Serving,
    is_offline,
    renaming,
)
from rl_controller.models import Device, ModelInfo, load_info
from rl_engines import EngineRegistry
from rl_trainer.planning.memory import Estimator, Parts, cache_budget
from rl_trainer.planning.placement import Placement, place
from rl_trainer.planning.sizing import CacheBudget, Held
from rl_trainer.planning.trained import TrainedModel, by_process, trained_models
from rl_trainer.planning.wanted import Wanted


@dataclass(frozen=True)
class Usage:
    """Neighbouring devices with the same roles, and what each holds at its fullest."""

    devices: range
    roles: tuple[str, ...]
    phase: str
    parts: Parts

    @property
    def peak(self) -> int:
        return sum(self.parts.values())


@dataclass(frozen=True, kw_only=True)
class EnginePlan:
    """An engine worker's part of the plan."""

    model: TrainedModel
    temperature: float
    others: Held
    """What the other engines keep on the device during this one's turn."""
    shares_device: bool
    """Whether another process computes on the device between its turns."""
    inline: bool


@dataclass(frozen=True)
class Plan:
    """The roles of a run with their backends and devices. Making and using it leaves `config` as it is."""

    config: Config
    placement: Placement
    policy: ModelInfo
    engines: list[tuple[TrainedModel, ModelInfo]]

    @classmethod
    def of(
        cls, config: Config, wanted: Wanted | None = None, *, read: Callable[[ModelConfig], ModelInfo] | None = None
    ) -> Self:
        """Reads the models' configurations, and nothing else. `wanted` defaults to what `config` calls for."""
        wanted, read = wanted or Wanted.of(config), read or load_info
        placement = place(config, wanted)
        # Where only reward models run, there is no policy.
        policy = cast(ModelInfo, read(config.model) if wanted.engines or wanted.sampler else None)
        models = trained_models(config) if wanted.engines else []
        engines = []
        for model in models:
            with renaming(model.key):
                engines.append((model, info := policy if model.model == config.model else read(model.model)))
            if info.vocab_size < policy.vocab_size:
                raise ConfigError(
                    f"{model.key}: {model.model.path} has another vocabulary than the policy: "
                    f"{info.vocab_size} ids, not {policy.vocab_size}."
                )
        return cls(config, placement, policy, engines)

    def check(self, kind: str) -> None:
        """Refuses a model or layout that an engine can't run on this kind of device, and names those that could."""
        for model, info in self.engines:
            if model.role != "reference" and (refusal := _refusal(model, info, kind)):
                whose = f"For {model.key}={model.model.path}: " * (model.role == "teacher")
                raise ConfigError(f"{whose}{refusal} {_alternatives(model, info, kind)}")
            if model.role == "actor" and self.config.algorithm.routing_replay:
                engine = EngineRegistry.get_engine_cls(model.model_type, model.engine.backend, kind)
                engine.check_routing_replay(info, model.engine)

    def roles(self, device: int) -> tuple[str, ...]:
        training = [model.role for model, _ in self.engines if device in self.placement.actor]
        return (*training, *(name for name, devices in self.placement.served.items() if device in devices))

    def engine_plan(self, model: TrainedModel) -> EnginePlan:
        at_temperature = model.model_type == "language_model" and not is_offline(self.config)
        processes = len(by_process([model for model, _ in self.engines]))
        return EnginePlan(
            model=model,
            temperature=self.config.rollout.temperature if at_temperature else 1.0,
            others=self._held(lambda estimator: estimator.held_beside(model.role)),
            shares_device=processes > 1 or self.placement.has_guests,
            inline=self.placement.inline,
        )

    def cache_budget(self, serving: Serving, devices: range) -> CacheBudget:
        """For the replica on these devices."""
        return cache_budget(self.config, serving, devices.start, self._held)

    def _held(self, count: Callable[[Estimator], int]) -> Held:
        """Weights and the optimizer's state depend on a device's kind and types, and not on its memory."""
        by_device = {}
        for kind, bfloat16 in itertools.product(("cpu", "cuda"), (False, True)):
            # An engine may exist for one kind of device alone. A worker on the other then says so.
            with contextlib.suppress(ConfigError):
                by_device[kind, bfloat16] = count(self.estimator(Device(torch.device(kind), 2**40, bfloat16)))
        return Held(by_device)

    def estimator(self, device: Device) -> Estimator:
        return Estimator(self.config, self.placement, device, self.policy, self.engines)

    def usage(self, device: Device) -> list[Usage]:
        usages = []
        for roles, devices in self._alike():
            if phases := self.estimator(device).phases(devices.start):
                phase = max(phases, key=lambda name: sum(phases[name].values()))
                usages.append(Usage(devices, roles, phase, phases[phase]))
        return usages

    def fits(self, device: Device) -> bool:
        return not self.excess(device)

    def excess(self, device: Device) -> int:
        """The bytes that are too many, added up over each phase of each kind of device. 0 if the run fits."""
        estimator = self.estimator(device)
        phases = (parts for _, devices in self._alike() for parts in estimator.phases(devices.start).values())
        return sum(max(sum(parts.values()) - device.memory_bytes, 0) for parts in phases)

    def _alike(self) -> Iterator[tuple[tuple[str, ...], range]]:
        """Each run of devices that have the same roles."""
        for roles, run in itertools.groupby(range(self.placement.total_devices), self.roles):
            devices = list(run)
            yield roles, range(devices[0], devices[-1] + 1)


def _refusal(model: TrainedModel, info: ModelInfo, kind: str, **changes: Any) -> str | None:
    engine = dataclasses.replace(model.engine, **changes)
    try:
        EngineRegistry.get_engine_cls(model.model_type, engine.backend, kind).check(info, engine, _section(model))
    except ConfigError as error:
        return str(error)
    return None


def _section(model: TrainedModel) -> str:
    return "critic" if model.role == "critic" else "actor"


def _alternatives(model: TrainedModel, info: ModelInfo, kind: str) -> str:
    def able(**changes: Any) -> str:
        return " or ".join(name for name in names if not _refusal(model, info, kind, backend=name, **changes))

    names = [name for name in BACKENDS if name != model.engine.backend]
    if others := able(options={}):
        return f"{_section(model)}.backend={others} can run this model in this layout."
    names = list(BACKENDS)
    if others := able(options={}, parallel=ParallelConfig(), micro_batch_size=None):
        return f"With data parallelism alone, {_section(model)}.backend={others} can run this model."
    return "No other engine can run it either."
