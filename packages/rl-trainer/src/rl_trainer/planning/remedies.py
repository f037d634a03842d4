"""Overrides with which a run that is too large would fit. Each has been planned, and the cheapest are first."""

import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from rl_config import DEFAULT_SAMPLER, GPU_SAMPLER, Config, ConfigError, EngineConfig, ModelConfig, lookup, with_values
from rl_config.checks import check_config
from rl_controller.models import ModelInfo, load_info
from rl_trainer.planning.hardware import Hardware, with_sampler_there
from rl_trainer.planning.lengths import largest_step, length_keys
from rl_trainer.planning.plan import Plan

Overrides = dict[str, str | int | None]

_SHORTEST = 256
_LORA_RANK = 16


@dataclass(frozen=True)
class Remedy:
    overrides: str
    """As they are typed."""
    cost: str
    """What it takes or changes besides speed. Mostly that is nothing."""


def remedies(config: Config, plan: Plan) -> list[Remedy]:
    """Settings that leave the result as it is; an adapter; shorter sequences if nothing else helps; more devices.

    `plan` is that of `config` on the hardware that it describes.
    """
    search, engines = _Search(config, plan), list(_engines(plan))
    adapters = [engine | adapter for adapter in _adapters(plan) for engine in engines]
    found = search.savings_alone() or search.first(engines)
    found += search.first(adapters)
    shorter = list(_shorter(config))
    for start in [*engines, *adapters] if shorter else []:
        if not found and search.first([start | shorter[-1]]):
            found += search.first(start | lengths for lengths in shorter)
    found += search.first(_more_devices(config))
    described = (Remedy(" ".join(_typed(overrides)), search.cost(overrides)) for overrides in found)
    return list(dict.fromkeys(described))


class _Search:
    """Plans a config with some overrides after another."""

    def __init__(self, config: Config, plan: Plan) -> None:
        self._config, self._plan = config, plan
        self._hardware = Hardware.described(config)
        self._infos = {repr(model.model): info for model, info in plan.engines} | {repr(config.model): plan.policy}
        self._excesses: dict[frozenset[str], float] = {}

    def savings_alone(self) -> list[Overrides]:
        """Each saving that is enough. Of several values for the same keys, the first."""
        enough: dict[frozenset[str], Overrides] = {}
        for saving in _savings(self._plan, self._hardware):
            if frozenset(saving) not in enough and not self._excess(saving):
                enough[frozenset(saving)] = saving
        return [self._pruned(saving) for saving in enough.values()]

    def first(self, starts: Iterable[Overrides]) -> list[Overrides]:
        """The first of `starts` that savings can make fit, with those that it needs. Empty if there is none."""
        for start in starts:
            if self._excess(start) < math.inf and (fitting := self._descend(start)) is not None:
                return [self._pruned(fitting)]
        return []

    def cost(self, overrides: Overrides) -> str:
        changed, hardware = self._planned(overrides)
        costs = []
        if "model.lora.rank" in overrides:
            costs.append("trains an adapter")
        if "model.quantization" in overrides:
            costs.append("rounds the base to 4 bits")
        if overrides.keys() & length_keys(self._config):
            costs.append("allows only shorter sequences")
        sampler = changed.placement.sampler
        if "rollout.backend" in overrides and sampler and sampler.capabilities.library:
            costs.append(f"needs the {sampler.capabilities.library} extra")
        if "always" in overrides.values():
            host_gib = changed.estimator(hardware.device).host_bytes() / 2**30
            costs.append(f"takes {host_gib:.0f} GiB of host memory for each device")
        if changed.placement.total_devices > self._plan.placement.total_devices:
            costs.append(f"takes {changed.placement.total_devices} devices")
        if changed.placement.total_devices == 1 < self._plan.placement.total_devices:
            costs.append("uses only one device")
        return ", ".join(costs)

    def _descend(self, start: Overrides) -> Overrides | None:
        """Makes or takes back one saving at a time, for as long as that helps. One can stand in another's way."""
        savings, chosen = list(_savings(*self._planned(start))), start
        while self._excess(chosen):
            before = chosen
            for saving in savings:
                if saving.items() <= chosen.items():
                    trial = start | {key: value for key, value in chosen.items() if key not in saving}
                else:
                    trial = chosen | saving
                if self._excess(chosen) and self._excess(trial) < self._excess(chosen):
                    chosen = trial
            if chosen is before:
                return None
        return chosen

    def _pruned(self, overrides: Overrides) -> Overrides:
        """Without those that aren't needed."""
        for key in reversed(overrides):
            fewer = {other: value for other, value in overrides.items() if other != key}
            if not self._excess(fewer):
                return self._pruned(fewer)
        return overrides

    def _excess(self, overrides: Overrides) -> float:
        """0 if the run fits, and infinite if it is refused."""
        if (key := frozenset(_typed(overrides))) not in self._excesses:
            try:
                changed, hardware = self._planned(overrides)
                self._excesses[key] = changed.excess(hardware.device)
            except ConfigError:
                self._excesses[key] = math.inf
        return self._excesses[key]

    def _planned(self, overrides: Overrides) -> tuple[Plan, Hardware]:
        config = _changed(self._config, overrides)
        hardware = Hardware.described(config)
        changed = Plan.of(with_sampler_there(config, hardware), read=self._read)
        changed.check(hardware.device.kind)
        return changed, hardware

    def _read(self, model: ModelConfig) -> ModelInfo:
        if repr(model) not in self._infos:
            self._infos[repr(model)] = load_info(model)
        return self._infos[repr(model)]


def _savings(plan: Plan, hardware: Hardware) -> Iterator[Overrides]:
    """Changes that may save memory, and leave the result and the number of devices as they are. The cheapest first."""
    config, placement, sampler = plan.config, plan.placement, plan.placement.sampler
    per_node = hardware.devices_per_node
    trained = [model for model, _ in plan.engines if model.trainable]
    if sampler and config.rollout.memory_fraction:
        yield {"rollout.memory_fraction": None}
    for model in trained:
        for name in ("max_tokens_per_micro_batch", "micro_batch_size"):
            if getattr(model.engine, name):
                yield {f"{model.role}.{name}": None}
        for name in ("head_chunk_tokens", "shard_devices"):
            if model.engine.options.get(name):
                yield {f"{model.role}.options.{name}": None}
        if not model.engine.options.get("gradient_checkpointing"):
            yield {f"{model.role}.options.gradient_checkpointing": True}
    for name in ("offload_optimizer", "offload_weights"):
        for model in trained:
            if not getattr(model.engine, name):
                yield {f"{model.role}.{name}": True}
    for model, info in plan.engines:
        if model.trainable and not model.engine.micro_batch_size:
            step = largest_step(config, info)
            for sequences in (4, 1):
                yield {f"{model.role}.max_tokens_per_micro_batch": sequences * (step.prompt_tokens + step.new_tokens)}
    if sampler:
        if sampler.capabilities.preallocates_cache:
            yield {"rollout.options.max_sequences": 64}
        # On a CPU, splitting a replica leaves the machine's memory as full.
        splits = sampler.capabilities.splits_replicas or hardware.device.kind != "cpu"
        backend: Overrides = {} if sampler.capabilities.splits_replicas else {"rollout.backend": GPU_SAMPLER}
        for size in _doublings(sampler.parallel.tensor, min(len(placement.rollout), per_node)) if splits else ():
            yield backend | {"rollout.parallel.tensor": size}
    for name in ("sequence", "expert", "tensor", "pipeline") if trained else ():
        most = min(config.actor.devices, per_node) if name == "tensor" else config.actor.devices
        for size in _doublings(getattr(config.actor.parallel, name), most):
            yield {f"actor.parallel.{name}": size}
    if sampler and trained and placement.total_devices > len(placement.actor):
        both = max(placement.actor.stop, placement.rollout.stop)
        yield {"cluster.colocate": True, "actor.devices": both, "rollout.devices": None}
    if sampler and not sampler.capabilities.borrows_model:
        yield {"rollout.backend": DEFAULT_SAMPLER}
    for model in trained:
        if model.engine.offload_weights:
            yield {f"{model.role}.offload_weights": False}  # The sampler may then run the actor's weights.
        if model.engine.offload_optimizer != "always":
            yield {f"{model.role}.offload_optimizer": "always"}


def _engines(plan: Plan) -> Iterator[Overrides]:
    """The actor's own engine; then the default one, which has the most ways to save memory."""
    yield {}
    default: Overrides = {"actor.backend": EngineConfig().backend}
    default |= {f"actor.parallel.{name}": 1 for name in ("tensor", "pipeline", "expert")}
    changes = {key: value for key, value in default.items() if lookup(plan.config, key) != value}
    if plan.engines and changes:
        yield changes


def _adapters(plan: Plan) -> Iterator[Overrides]:
    model = plan.config.model
    if not plan.engines or model.quantization:
        return
    adapter: Overrides = {} if model.lora.rank else {"model.lora.rank": _LORA_RANK}
    if adapter:
        yield adapter
    # A 4-bit base is for one device, where the sampler shares it.
    quantized: Overrides = {"model.quantization": "nf4", "actor.offload_weights": False, "actor.devices": 1}
    if plan.placement.sampler:
        quantized |= {"rollout.backend": DEFAULT_SAMPLER, "rollout.devices": None, "cluster.colocate": True}
    yield adapter | quantized


def _shorter(config: Config) -> Iterator[Overrides]:
    """The limits on a sequence, halved again and again."""
    lengths = {key: lookup(config, key) for key in length_keys(config)}
    while (longest := max(lengths.values())) > _SHORTEST:
        lengths = {key: min(length, max(longest // 2, _SHORTEST)) for key, length in lengths.items()}
        yield {**lengths}


def _more_devices(config: Config) -> Iterator[Overrides]:
    counts = {"actor.devices": config.actor.devices, "rollout.devices": config.rollout.devices}
    plain: Overrides = {"model.quantization": None} if config.model.quantization else {}  # It is for one device.
    for factor in _doublings(1, 64):
        yield {key: count * factor for key, count in counts.items() if count} | plain


def _doublings(size: int, most: int) -> Iterator[int]:
    while (size := 2 * size) <= most:
        yield size


def _changed(config: Config, overrides: Overrides) -> Config:
    """As `load_config` would give it, which takes ten times as long as a plan."""
    changed = with_values(config, {key: value for key, value in overrides.items() if ".options." not in key})
    for key, value in overrides.items():
        section, is_option, name = key.partition(".options.")
        if is_option:
            owner = lookup(changed, section)
            owner.options = {**(owner.options or {}), name: value}
    check_config(changed)
    return changed


def _typed(overrides: Overrides) -> list[str]:
    return [f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in overrides.items()]
