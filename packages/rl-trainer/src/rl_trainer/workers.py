"""The roles of a run, as workers that the driver calls through groups."""

import dataclasses
import socket
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import torch

from rl_config import Config, ConfigError
from rl_config.host import keep_freed_memory, usable_cpus
from rl_controller import Batch, Dispatch, Execute, Worker, make_nd_compute_dataproto_dispatch_fn, register
from rl_controller.models import Device, load_model
from rl_controller.transport import Address, WeightReceiver, WeightSender
from rl_engines import EngineRegistry, LossFunction
from rl_rollout import LocalSampler, Request
from rl_rollout.routed import ReplicaEnd, Results
from rl_trainer.planning.placement import place
from rl_trainer.planning.plan import Plan, share_of_host
from rl_trainer.trained import TrainedModel, by_process, trained_models

_BY_DATA_RANK = make_nd_compute_dataproto_dispatch_fn("engine")


@dataclass(frozen=True)
class Neighbours:
    """The run's processes on one machine, and how many of them compute at a time."""

    processes: int = 1
    busy: int = 1
    on_gpus: bool = False

    def device(self, config: Config) -> Device:
        """This process's device, and its share of the machine's cores and memory."""
        torch.set_num_threads(min(torch.get_num_threads(), max(usable_cpus() // self.busy, 1)))
        device = Device.select(config.cluster)
        # Without a driver, the GPUs that Ray counts are only numbers.
        if self.on_gpus and device.kind == "cpu" and Path("/dev/nvidiactl").exists():
            raise ConfigError(
                f"The GPU reserved on {socket.gethostname()} is not usable by torch {torch.__version__}. "
                "Check that node's driver, or set cluster.device=cpu."
            )
        return share_of_host(device, config, self.processes)


class EngineWorker(Worker):
    """One rank of a training engine."""

    def __init__(self, config: Config, model: TrainedModel, neighbours: Neighbours, marker: Path | None) -> None:
        if marker and not marker.exists():
            raise ConfigError(
                f"trainer.output_dir: the node of rank {self.rank} doesn't see {marker.parent}, and each rank writes "
                "its part of a checkpoint there. Choose a folder on a file system that all nodes share."
            )
        self._model, self._device = model, neighbours.device(config)
        self._is_critic = model.model_type == "value_model"
        self._temperature = 1.0 if self._is_critic else config.rollout.temperature
        alone = len(trained_models(config)) == 1
        room = self._device if alone else Plan.of(config).estimator(self._device).room_for(model.role)
        self.engine = EngineRegistry.new(model.model_type, model.model, model.engine, room, trainable=model.trainable)
        data = self.engine.data_parallel
        self._register_dispatch_collect_info("engine", data.rank, data.collects)
        self._sender: WeightSender | None = None
        self._takes_turns = len(by_process(trained_models(config))) > 1
        self.rest()
        # With gathered layers and a sleeping sampler, the kept memory is too fragmented to be used again.
        if self._device.kind == "cpu" and place(config).inline:
            keep_freed_memory()

    @register(execute_mode=Execute.RANK_ZERO)
    def describe(self) -> tuple[Device, int]:
        """The device, and the token budget in use."""
        return self._device, self.engine.max_tokens_per_micro_batch

    @register(_BY_DATA_RANK)
    def score(self, batch: Batch) -> Batch:
        """Each response token's log-prob or value, in the column `scores`."""
        outputs = self.engine.forward(batch, temperature=self._temperature)
        return batch.with_tokens(scores=outputs.values if self._is_critic else outputs.logprobs).select(
            ["scores"], [], []
        )

    @register(_BY_DATA_RANK)
    def forward_backward(self, batch: Batch, loss: LossFunction) -> dict[str, float]:
        return self.engine.forward_backward(batch, loss, temperature=self._temperature)

    @register(Dispatch.ONE_TO_ALL)
    def gradients(self) -> dict[str, torch.Tensor]:
        """The whole gradient, from rank 0. Only `rl check` asks, for a model that is small."""
        return {name: gradient.cpu() for name, gradient in self.engine.named_gradients() if self.rank == 0}

    @register(Dispatch.ONE_TO_ALL)
    def optimizer_step(self, lr: float) -> float:
        norm = self.engine.optimizer_step(lr)
        self.rest(weights=False)
        return norm

    @register(Dispatch.ONE_TO_ALL)
    def rest(self, weights: bool = True) -> None:
        """Offloads what the settings ask for; with `weights`, its turn is over. The engine fetches what it needs."""
        settings = self._model.engine
        offload = {"weights": weights and settings.offload_weights, "optimizer": settings.offload_optimizer}
        if any(offload.values()):
            self.engine.offload(**offload)
        elif weights and self._takes_turns and self._device.kind != "cpu":
            # What this process has freed is of no use to another until it is given back.
            torch.accelerator.empty_cache()

    @register(execute_mode=Execute.RANK_ZERO)
    def listen(self, receivers: int) -> Address:
        host, _ = self.get_master_addr_port()
        self._sender = WeightSender(str(host), receivers, self._device.place)
        return self._sender.address

    @register(execute_mode=Execute.RANK_ZERO)
    def connect(self) -> None:
        cast(WeightSender, self._sender).connect()

    @register(Dispatch.ONE_TO_ALL)
    def publish(self, version: int) -> None:
        """One pass over the weights serves the sampler in this process and, from rank 0, all the separate ones."""
        neighbour = cast(RolloutWorker | None, self.get_fused_worker_by_name("rollout"))
        sampler = neighbour.sampler if neighbour else None
        weights = self.engine.named_weights(master=False)
        if self._sender:
            weights = self._sender.passing(weights)
        if sampler:
            sampler.load_weights(None if sampler.model is self.engine.model else weights, version)
        if self._sender or self.world_size > 1:
            # Gathering takes every rank, whether or not it has a use for the result.
            deque(weights, maxlen=0)

    @register(Dispatch.ONE_TO_ALL)
    def save(self, folder: Path) -> None:
        self.engine.save(folder)
        self.rest()

    @register(Dispatch.ONE_TO_ALL)
    def load(self, folder: Path) -> None:
        self.engine.load(folder)
        self.rest()

    @register(Dispatch.ONE_TO_ALL)
    def export(self, folder: Path) -> None:
        self.engine.export(folder)

    def close(self) -> None:
        del self.engine


class RolloutWorker(Worker):
    """A replica of the local sampler, alone or in an actor's process. There, ranks beyond the last replica are idle."""

    def __init__(self, config: Config, neighbours: Neighbours) -> None:
        actor = cast(EngineWorker | None, self.get_fused_worker_by_name("actor"))
        self.sampler: LocalSampler | None = None
        if actor and self.rank not in place(config).colocated:
            return
        plan, device = Plan.of(config), neighbours.device(config)
        lent = actor.engine.model if actor else None
        fraction = plan.estimator(device).cache_limit(trains=bool(actor)) / device.memory_bytes
        settings = dataclasses.replace(config.rollout, memory_fraction=fraction)
        self.sampler = LocalSampler(lent or load_model(config.model, device), settings)
        self._end, self._own_weights = ReplicaEnd(self.sampler), lent is None

    @register(execute_mode=Execute.RANK_ZERO)
    async def exchange(self, order: int, new: Sequence[Request], wanted: Sequence[int]) -> Results:
        return await self._end.exchange(order, new, wanted)

    @register(Dispatch.ONE_TO_ALL)
    def sleep(self) -> None:
        if self.sampler and self._own_weights:
            self.sampler.sleep()

    @register(Dispatch.ONE_TO_ALL, blocking=False)
    def connect(self, address: Address, index: int, receivers: int) -> None:
        self._receiver = WeightReceiver(address, index, receivers, cast(LocalSampler, self.sampler).model.device.place)

    @register(Dispatch.ONE_TO_ALL, blocking=False)
    def receive(self, version: int) -> None:
        cast(LocalSampler, self.sampler).load_weights(self._receiver.receive(), version)

    def close(self) -> None:
        vars(self).pop("_end", None)
        self.sampler = None
