"""The plan of a run: `rl plan` prints it, and `rl train` carries it out."""

import contextlib
import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self, cast

import torch

from rl_config import (
    BACKENDS,
    ClusterConfig,
    Config,
    ConfigError,
    ParallelConfig,
    Serving,
    episode_keys,
    is_offline,
    load_config,
    renaming,
)
from rl_controller.models import Device, ModelInfo, load_info
from rl_engines import EngineRegistry
from rl_trainer.planning.memory import Estimator, Parts, cache_budget, parameters_of
from rl_trainer.planning.placement import Placement, place
from rl_trainer.planning.sizing import CacheBudget, Held
from rl_trainer.planning.trained import TrainedModel, by_process, trained_models
from rl_trainer.planning.wanted import Wanted

_SAMPLED_LENGTHS = ["data.max_prompt_tokens", "rollout.max_new_tokens"]


@dataclass(frozen=True)
class Hardware:
    device: Device
    devices_per_node: int
    assumed: tuple[str, ...] = ()
    """The settings for which a common value stands in, since this machine can't tell."""

    @classmethod
    def described(cls, config: Config) -> Self:
        """What `cluster` says, and for the rest this machine. No cluster is asked."""
        cluster = config.cluster
        if cluster.device == "cuda" and not torch.cuda.is_available():
            device = Device(torch.device("cuda"), int((cluster.device_memory_gib or 80) * 2**30), native_bfloat16=True)
            unset = [name for name in ("device_memory_gib", "devices_per_node") if getattr(cluster, name) is None]
            return cls(device, cluster.devices_per_node or 8, tuple(f"cluster.{name}" for name in unset))
        device, total = Device.select(cluster), place(config).total_devices
        per_node = cluster.devices_per_node or (total if device.kind == "cpu" else torch.cuda.device_count())
        return cls(share_of_host(device, cluster, min(per_node, total) if cluster.address else total), per_node)


def share_of_host(device: Device, cluster: ClusterConfig, processes: int) -> Device:
    """CPU devices on one machine share its memory."""
    if device.kind != "cpu" or cluster.device_memory_gib:
        return device
    return dataclasses.replace(device, memory_bytes=device.memory_bytes // processes)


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
    def of(cls, config: Config, wanted: Wanted | None = None) -> Self:
        """Reads the models' configurations, and nothing else. `wanted` defaults to what `config` calls for."""
        wanted = wanted or Wanted.of(config)
        placement = place(config, wanted)
        # Where only reward models run, there is no policy.
        policy = cast(ModelInfo, load_info(config.model) if wanted.engines or wanted.sampler else None)
        models = trained_models(config) if wanted.engines else []
        engines = []
        for model in models:
            with renaming(model.key):
                engines.append((model, info := policy if model.model == config.model else load_info(model.model)))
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
        held = self._held(lambda estimator: estimator.held_while_serving(serving, devices.start))
        return cache_budget(self.config, serving, held)

    def longest_sequence(self, serving: Serving) -> int | None:
        """The most tokens of a prompt with its response. None: as many as the model's context holds."""
        rollout = self.config.rollout
        # Nothing else limits the prompts that an agent or an environment writes, or that a reward model reads.
        if serving.name != "rollout" or episode_keys(self.config) & {"agent", "environment"}:
            return None
        return self.config.data.max_prompt_tokens + rollout.max_new_tokens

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
        for roles, run in itertools.groupby(range(self.placement.total_devices), self.roles):
            devices = list(run)
            if phases := self.estimator(device).phases(devices[0]):
                phase = max(phases, key=lambda name: sum(phases[name].values()))
                usages.append(Usage(range(devices[0], devices[-1] + 1), roles, phase, phases[phase]))
        return usages

    def fits(self, device: Device) -> bool:
        return all(usage.peak <= device.memory_bytes for usage in self.usage(device))

    def remedies(self) -> list[str]:
        """Overrides with which the run would fit: each that is enough alone, or else one combination that is."""
        changes = list(_savings(self.config))
        if alone := [change for change in changes if self._fits_with([change])]:
            # Of several values for one key, the first is the smallest change.
            return list(reversed({change.partition("=")[0]: change for change in reversed(alone)}.values()))
        for count in range(2, len(changes) + 1):
            if self._fits_with(needed := changes[:count]):
                for change in changes[: count - 1]:
                    if self._fits_with(fewer := [other for other in needed if other != change]):
                        needed = fewer
                return [" ".join(needed)]
        return []

    def _fits_with(self, overrides: list[str]) -> bool:
        try:
            config = load_config(copy.deepcopy(self.config), overrides)
            engines = [(model, info) for model, (_, info) in zip(trained_models(config), self.engines, strict=True)]
            changed, device = Plan(config, place(config), self.policy, engines), Hardware.described(config).device
            changed.check(device.kind)
        except ConfigError:
            return False
        return changed.fits(device)

    def summary(self, hardware: Hardware) -> dict[str, Any]:
        """What `rl plan --json` prints."""
        placement, device, fits = self.placement, hardware.device, self.fits(hardware.device)
        servers = len(self.config.rollout.urls) if placement.external else 0
        models = {s.key: s.model for s in placement.servings if s.name != "rollout"}
        return {
            "total_devices": placement.total_devices,
            "rollout_offset": placement.rollout_offset,
            "replicas": {"rollout": servers} | {name: len(replicas) for name, replicas in placement.replicas.items()},
            "backends": {serving.name: serving.backend for serving in placement.servings},
            "uncounted": [f"{key}.path" for key, m in models.items() if not parameters_of(m.path, m.trust_remote_code)],
            "executor": "inline" if placement.inline else "ray",
            "device": device.kind,
            "device_memory_gib": _gib(device.memory_bytes),
            "assumed": list(hardware.assumed),
            "parameters": self.policy.parameters,
            "quantized_parameters": self.policy.quantized_parameters,
            "host_gib": _gib(self.estimator(device).host_bytes()),
            "nodes": [
                [list(self.roles(index)) for index in node] for node in placement.nodes(hardware.devices_per_node)
            ],
            "memory": [
                {
                    "devices": [usage.devices[0], usage.devices[-1]],
                    "roles": list(usage.roles),
                    "fullest_in": usage.phase,
                    "peak_gib": _gib(usage.peak),
                    "parts_gib": {name: _gib(size) for name, size in usage.parts.items()},
                }
                for usage in self.usage(device)
            ],
            "length_keys": ["data.max_tokens"] if is_offline(self.config) else _SAMPLED_LENGTHS,
            "fits": fits,
            "remedies": [] if fits else self.remedies(),
        }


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


def _savings(config: Config) -> Iterator[str]:
    """Changes that may save memory and leave the result as it is, the least costly first."""
    samples = Wanted.of(config).sampler
    if samples and config.rollout.memory_fraction:
        yield "rollout.memory_fraction=null"
    for model in trained_models(config):
        if model.trainable:
            for change in (
                "max_tokens_per_micro_batch=null",
                "micro_batch_size=null",
                "options.gradient_checkpointing=true",
                "offload_optimizer=true",
                "offload_weights=true",
                "offload_optimizer=always",
            ):
                yield f"{model.role}.{change}"
    if samples:
        yield "cluster.colocate=false"
    for factor in (2, 4, 8, 16, 32):
        yield f"actor.devices={config.actor.devices * factor}"
    for factor in (2, 4, 8):
        yield f"actor.parallel.sequence={config.actor.parallel.sequence * factor}"
        if samples:
            yield f"rollout.parallel.tensor={config.rollout.parallel.tensor * factor}"


def _gib(size: int) -> float:
    return round(size / 2**30, 3)
