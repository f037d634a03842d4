"""The memory that a run needs on each device, from the model's configuration alone."""

from dataclasses import dataclass, replace
from functools import partial

import torch

from rl_config import Config, LocalSamplerOptions, parse_options
from rl_config.layout import data_size
from rl_controller.models import Device, ModelInfo
from rl_engines import EngineMemory, EngineRegistry
from rl_trainer.planning.placement import Placement
from rl_trainer.trained import TrainedModel, by_process

Parts = dict[str, int]
"""Bytes for `weights`, `gradients`, `optimizer`, `activations`, `cache` and `runtime`."""

# On a CPU: Python, torch and the kernels' buffers. On a GPU: CUDA's context and NCCL's buffers.
_RUNTIME = {"cpu": 2**30, "cuda": 3 * 2**29}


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
        actor = self.config.actor
        return (
            bool(self.placement.colocated)
            and actor.backend == "fsdp"
            and actor.devices == 1
            and not actor.offload_weights
        )

    def phases(self, index: int) -> dict[str, Parts]:
        """What device `index` holds at the height of each phase of a step in which it takes part."""
        phases = {}
        trains = index in self.placement.actor
        if index in self.placement.rollout:
            phases["sampling"] = _total(
                self._resting(trains), self._sampler_weights(trains), {"cache": self._cache(trains)}
            )
        if trains:
            for model, info in self.engines:
                others = [self._idle(other, size) for other, size in self.engines if other is not model]
                phases[model.role] = _total(self._active(model, info), *others)
            if index in self.placement.rollout:
                # The actor's weights leave only once the sampler has its own.
                staying = self._engine(*self.engines[0], self.device).weights - self._idle(*self.engines[0])["weights"]
                phases["sync"] = _total(self._resting(trains), self._sampler_weights(trains), {"weights": staying})
        processes = len(by_process([model for model, _ in self.engines])) if trains else 1
        runtime = {"runtime": processes * _RUNTIME[self.device.kind]}
        return {name: _total(parts, runtime) for name, parts in phases.items()}

    def room_for(self, role: str) -> Device:
        """The device as an engine is to see it: without what the other models keep there during its turn."""
        others = _total(*(self._idle(model, info) for model, info in self.engines if model.role != role))
        total = self.device.memory_bytes
        return replace(self.device, memory_bytes=max(total - sum(others.values()), total // 10))

    def cache_limit(self, trains: bool) -> int:
        """`rollout.memory_fraction` of the device, or else half of what the weights and training leave."""
        total = self.device.memory_bytes
        if self.config.rollout.memory_fraction:
            return int(total * self.config.rollout.memory_fraction)
        taken = _total(self._resting(trains), self._sampler_weights(trains))
        return max((total - sum(taken.values())) // 2, total // 20)

    def _cache(self, trains: bool) -> int:
        rollout = self.config.rollout
        prompts = -(-self.config.trainer.prompts_per_step // len(self.placement.rollout))
        at_once = parse_options(LocalSamplerOptions, rollout.options, "rollout.options").max_sequences
        rows = min(prompts * rollout.samples_per_prompt, at_once)
        prompt, response = self._lengths(self.policy)
        each = 2 * self.policy.layers * self.policy.key_size * self._dtype.itemsize
        wanted = (min(prompts, rows) * prompt + rows * response) * each
        if self.device.kind == "cpu":
            wanted += self.policy.parameters * self._dtype.itemsize  # Prepacked for the matrix kernel.
        return max(min(wanted, self.cache_limit(trains)), (prompt + response) * each)

    def _sampler_weights(self, trains: bool) -> Parts:
        return {} if trains and self.shares_weights else {"weights": self.policy.parameters * self._dtype.itemsize}

    def _resting(self, trains: bool) -> Parts:
        return _total(*(self._idle(model, info) for model, info in self.engines if trains))

    def _idle(self, model: TrainedModel, info: ModelInfo) -> Parts:
        memory, engine = self._engine(model, info, self.device), model.engine
        # A CPU has nowhere else to put what is offloaded.
        stays = self.device.kind == "cpu"
        return {
            "weights": memory.weights * (stays or not engine.offload_weights),
            "optimizer": memory.optimizer * (stays or not engine.offload_optimizer),
        }

    def _active(self, model: TrainedModel, info: ModelInfo) -> Parts:
        memory = self._engine(model, info, self.room_for(model.role))
        parts = {name: getattr(memory, name) for name in ("weights", "gradients", "optimizer", "activations")}
        if model.engine.offload_optimizer and self.device.kind != "cpu":
            # The optimizer's state comes back only when the activations are gone.
            parts[min("optimizer", "activations", key=parts.__getitem__)] = 0
        return parts

    def _engine(self, model: TrainedModel, info: ModelInfo, device: Device) -> EngineMemory:
        (prompt, response), samples = self._lengths(info), self.config.rollout.samples_per_prompt
        shares, group = data_size(model.engine), prompt + samples * response
        if size := model.engine.micro_batch_size:
            rows = size // shares
        else:
            # Groups share a pass until it keeps the device busy.
            own_groups = -(-self.config.trainer.prompts_per_step // shares)
            rows = samples * min(max(device.busy_tokens * model.engine.parallel.sequence // group, 1), own_groups)
        # Megatron shares a prompt only in some of its setups, and the plain path never does.
        prompts = rows if model.engine.backend == "megatron" or info.unshareable else -(-rows // samples)
        estimate = partial(
            EngineRegistry.get_engine_cls(model.model_type, model.engine.backend, self.device.kind).estimate_memory,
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

    def _lengths(self, info: ModelInfo) -> tuple[int, int]:
        prompt, response = self.config.data.max_prompt_tokens, self.config.rollout.max_new_tokens
        context = info.context_length or prompt + response
        return min(prompt, context), min(response, context)

    @property
    def _dtype(self) -> torch.dtype:
        return self.device.compute_dtype(self.config.model.dtype)


def _total(*parts: Parts) -> Parts:
    names = ("weights", "gradients", "optimizer", "activations", "cache", "runtime")
    return {name: sum(part.get(name, 0) for part in parts) for name in names}
