"""The memory that a run needs on each device, from the model's configuration alone."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial

import torch
from transformers import AutoConfig, AutoModel

from rl_config import Config, ConfigError, ModelConfig, Serving
from rl_config.checks import data_size
from rl_controller.models import NF4_BYTES, Device, ModelInfo, load_info, loading
from rl_controller.models.vision import Tower
from rl_engines import Engine, EngineMemory, EngineRegistry
from rl_rollout import rows_that_fit
from rl_trainer.planning.lengths import largest_step, longest_sequence
from rl_trainer.planning.placement import Placement
from rl_trainer.planning.replica import ReplicaNeeds, kept_asleep
from rl_trainer.planning.sizing import RUNTIME_BYTES, CacheBudget, Held, room_beside
from rl_trainer.planning.trained import TrainedModel, by_process

Parts = dict[str, int]
"""Bytes for `weights`, `gradients`, `optimizer`, `activations`, `cache` and `runtime`."""


@dataclass(frozen=True)
class Estimator:
    """No data is read, so each prompt and each response is taken to be as long as the settings allow."""

    config: Config
    placement: Placement
    device: Device
    policy: ModelInfo
    engines: list[tuple[TrainedModel, ModelInfo]]

    @property
    def shares_weights(self) -> bool:
        """Whether the sampler runs the actor's own model."""
        sampler = self.placement.sampler
        if not (sampler and self.placement.fused and sampler.capabilities.borrows_model):
            return False
        return self._class(self.engines[0][0]).lends_model(self.config.actor)

    def phases(self, index: int) -> dict[str, Parts]:
        """What device `index` holds at the height of each phase of a step in which it takes part."""
        phases, placement = {}, self.placement
        trains = index in placement.actor
        guests = [serving for serving in placement.servings if index in placement.served[serving.name]]
        for serving in guests:
            held = _total(self._resting(trains), self._served_weights(serving, trains))
            name = "sampling" if serving.name == "rollout" else serving.name
            cache = {"cache": self._cache(serving, index)}
            phases[name] = _total(held, cache, {"activations": self._serving_activations(serving)})
            if serving.name == "rollout" and trains:
                # The cache sleeps. The actor's weights leave only once the sampler has its own.
                staying = self._engine(*self.engines[0], self.device).weights - self._idle(*self.engines[0])["weights"]
                phases["sync"] = _total(held, {"weights": staying + self._reload(serving)})
            elif reload := self._reload(serving):
                phases["sync"] = _total(held, cache, {"weights": reload})
        for model, info in self.engines if trains else []:
            others = [self._idle(other, size) for other, size in self.engines if other is not model]
            phases[model.role] = _total(self._active(model, info), *others)
        processes = len(by_process([model for model, _ in self.engines])) if trains else 0
        if not placement.inline or not processes:
            processes += len(guests) - (index in placement.fused)
        runtime = {"runtime": processes * RUNTIME_BYTES[self.device.kind]}
        runtime["runtime"] += sum(kept_asleep(serving) for serving in guests if self._preallocates(serving))
        return {name: _total(parts, runtime) for name, parts in phases.items()}

    def held_beside(self, role: str) -> int:
        """Bytes that the other engines keep on a device during this one's turn."""
        others = _total(*(self._idle(model, info) for model, info in self.engines if model.role != role))
        return sum(others.values())

    def host_bytes(self) -> int:
        """What `offload_optimizer=always` keeps in host memory for each device that trains."""
        return sum(self._engine(model, info, self.device).host for model, info in self.engines)

    def held_while_serving(self, serving: Serving, index: int) -> int:
        """Bytes of the served model's weights and of idle engines, on device `index`."""
        trains = index in self.placement.actor
        return sum(_total(self._resting(trains), self._served_weights(serving, trains)).values())

    def least_cache(self, serving: Serving) -> int:
        """Bytes without which the replica doesn't start. The `local` one goes over its limit for a sequence instead."""
        needs = self._needs(serving)
        return needs.least_cache if needs else 0

    def beside_cache(self, serving: Serving, index: int) -> int:
        """Bytes for taking new weights, on a device where the cache stays meanwhile."""
        return 0 if index in self.placement.actor else self._reload(serving)

    def samples_at_once(self, serving: Serving, index: int) -> int:
        """How many of the policy's samples one replica decodes together, when they are half way through."""
        step, size = largest_step(self.config, self.policy), self._dtype.itemsize
        limit = cache_budget(self.config, serving, index, self._here).bytes_on(self.device)
        each = self.policy.cache_bytes(step.prompt_tokens, size) / step.samples
        each += self.policy.cache_bytes(step.new_tokens // 2, size, spans=serving.capabilities.frees_behind_windows)
        fitting = max(int(limit * serving.parallel.tensor * serving.parallel.pipeline / max(each, 1)), 1)
        return min(fitting, int(serving.options.get("max_sequences") or fitting))

    def _preallocates(self, serving: Serving) -> bool:
        return serving.capabilities.preallocates_cache and self.device.kind != "cpu"

    def _needs(self, serving: Serving) -> ReplicaNeeds | None:
        if not self._preallocates(serving) or serving.task != "generate":
            return None
        model = serving.model
        if not (info := self.policy if serving.name == "rollout" else _judge_info(model.path, model.trust_remote_code)):
            return None
        limits = filter(None, [longest_sequence(self.config, serving), info.context_length])
        return ReplicaNeeds(serving, info, self.device, min(limits, default=0))

    def _reload(self, serving: Serving) -> int:
        needs = self._needs(serving) if serving.name == "rollout" and self.engines else None
        return needs.reload if needs else 0

    def _serving_activations(self, serving: Serving) -> int:
        if needs := self._needs(serving):
            return needs.activations
        if serving.name == "rollout" and (tower := Tower.of(self.policy.config)):
            return tower.activation_bytes(largest_step(self.config, self.policy).prompt_tokens, self._dtype.itemsize)
        return 0

    def _cache(self, serving: Serving, index: int) -> int:
        limit = cache_budget(self.config, serving, index, self._here).bytes_on(self.device)
        if self._preallocates(serving) and serving.task == "generate":
            return limit
        if serving.name != "rollout":
            return 0
        step = largest_step(self.config, self.policy)
        prompts = -(-step.prompts // len(self.placement.rollout)) * (1 + self.config.algorithm.max_staleness)
        at_once = int(serving.options.get("max_sequences") or rows_that_fit(limit, self.policy.vocab_size))
        rows, size = min(prompts * step.samples, at_once), self._dtype.itemsize
        prompt = self.policy.cache_bytes(step.prompt_tokens, size)
        response = self.policy.cache_bytes(step.new_tokens, size, spans=serving.capabilities.frees_behind_windows)
        wanted = min(prompts, rows) * prompt + rows * response
        if self.device.kind == "cpu":
            plain = self.policy.parameters - self.policy.quantized_parameters
            wanted += plain * size  # Prepacked for the matrix kernel.
        return max(min(wanted, limit), prompt + self.policy.cache_bytes(step.new_tokens, size))

    def _here(self, count: Callable[["Estimator"], int]) -> Held:
        return Held({(self.device.kind, self.device.native_bfloat16): count(self)})

    def _served_weights(self, serving: Serving, trains: bool) -> Parts:
        if serving.name == "rollout" and trains and self.shares_weights:
            return {}
        model, parts = serving.model, serving.parallel.tensor * serving.parallel.pipeline
        count = (
            self.policy.parameters if serving.name == "rollout" else parameters_of(model.path, model.trust_remote_code)
        )
        quantized = self.policy.quantized_parameters if serving.name == "rollout" else 0
        size = (count - quantized) * self.device.compute_dtype(model.dtype).itemsize + int(quantized * NF4_BYTES)
        return {"weights": size // parts}

    def _class(self, model: TrainedModel) -> type[Engine]:
        return EngineRegistry.get_engine_cls(model.model_type, model.engine.backend, self.device.kind)

    def _resting(self, trains: bool) -> Parts:
        return _total(*(self._idle(model, info) for model, info in self.engines if trains))

    def _idle(self, model: TrainedModel, info: ModelInfo) -> Parts:
        memory, engine = self._engine(model, info, self.device), model.engine
        # A CPU has nowhere else to put what is offloaded.
        stays = self.device.kind == "cpu"
        return {
            "weights": memory.weights * (stays or not engine.offload_weights),
            "optimizer": memory.optimizer * (stays or not engine.offload_optimizer) + memory.host * stays,
        }

    def _active(self, model: TrainedModel, info: ModelInfo) -> Parts:
        memory = self._engine(model, info, room_beside(self.device, self.held_beside(model.role)))
        parts = {name: getattr(memory, name) for name in ("weights", "gradients", "optimizer", "activations")}
        if self.device.kind == "cpu":
            parts["optimizer"] += memory.host
        elif model.engine.offload_optimizer:
            # The optimizer's state comes back only when the activations are gone.
            parts[min("optimizer", "activations", key=parts.__getitem__)] = 0
        return parts

    def _engine(self, model: TrainedModel, info: ModelInfo, device: Device) -> EngineMemory:
        step = largest_step(self.config, info)
        prompt, response, samples = step.prompt_tokens, step.new_tokens, step.samples
        shares, group = data_size(model.engine), prompt + samples * response
        if size := model.engine.micro_batch_size:
            rows = size // shares
        else:
            # Groups share a pass until it keeps the device busy.
            own_groups = -(-step.prompts // shares)
            rows = samples * min(
                max(device.training_tokens(info.hidden_size) * model.engine.parallel.sequence // group, 1), own_groups
            )
        prompts = -(-rows // samples) if self._class(model).shares_prompts(info, model.engine) else rows
        estimate = partial(
            self._class(model).estimate_memory,
            info,
            device=device,
            dtype=device.compute_dtype(model.model.dtype),
            pass_tokens=prompts * prompt + rows * response,
            response_tokens=rows * response,
            trainable=model.trainable,
        )
        memory = estimate(model.engine)
        if not size and memory.max_tokens_per_micro_batch < prompt + response:
            # A sequence over the budget goes alone, and whole.
            return estimate(replace(model.engine, max_tokens_per_micro_batch=prompt + response))
        return memory

    @property
    def _dtype(self) -> torch.dtype:
        return self.device.compute_dtype(self.config.model.dtype)


def cache_budget(
    config: Config, serving: Serving, index: int, held: Callable[[Callable[[Estimator], int]], Held]
) -> CacheBudget:
    """For the replica on device `index`. `held` makes a count for each device that this may turn out to be."""
    return CacheBudget(
        held=held(lambda estimator: estimator.held_while_serving(serving, index)),
        least=held(lambda estimator: estimator.least_cache(serving)),
        spare=held(lambda estimator: estimator.beside_cache(serving, index)),
        fraction=config.rollout.memory_fraction if serving.name == "rollout" else None,
        preallocated=serving.capabilities.preallocates_cache,
    )


@cache
def _judge_info(path: str, trust_remote_code: bool) -> ModelInfo | None:
    try:
        return load_info(ModelConfig(path=path, trust_remote_code=trust_remote_code))
    except ConfigError:
        return None


@cache
def parameters_of(path: str, trust_remote_code: bool) -> int:
    """Of a reward model, without its head. 0 if its configuration can't be read, which a plan does without."""
    try:
        with loading(ModelConfig(path=path, trust_remote_code=trust_remote_code), "configuration") as (_, options):
            config = AutoConfig.from_pretrained(path, **options)
            with torch.device("meta"):
                return int(AutoModel.from_config(config, trust_remote_code=trust_remote_code).num_parameters())
    except ConfigError:
        return 0


def _total(*parts: Parts) -> Parts:
    names = ("weights", "gradients", "optimizer", "activations", "cache", "runtime")
    return {name: sum(part.get(name, 0) for part in parts) for name in names}
