"""A training engine as a worker that the driver calls through a group."""

import socket
from collections import deque
from dataclasses import dataclass
from pathlib import Path

import torch

from rl_config import ClusterConfig, ConfigError
from rl_config.support.host import keep_freed_memory, usable_cpus
from rl_controller import Batch, Dispatch, Execute, Worker, make_nd_compute_dataproto_dispatch_fn, register
from rl_controller.models import Device
from rl_controller.transport import BroadcastSender, HandoffSender, Sender, Source
from rl_engines import EngineRegistry, LossFunction
from rl_rollout import SamplerWorker
from rl_trainer.planning.hardware import share_of_host
from rl_trainer.planning.plan import EnginePlan
from rl_trainer.planning.sizing import room_beside
from rl_trainer.run.checkpoints import read_checksums

_BY_DATA_RANK = make_nd_compute_dataproto_dispatch_fn("engine")


@dataclass(frozen=True)
class Neighbours:
    """The run's processes on one machine, and how many of them compute at a time."""

    cluster: ClusterConfig
    processes: int = 1
    busy: int = 1
    on_gpus: bool = False

    def device(self) -> Device:
        """This process's device, and its share of the machine's cores and memory."""
        torch.set_num_threads(min(torch.get_num_threads(), max(usable_cpus() // self.busy, 1)))
        device = Device.select(self.cluster)
        # Without a driver, the GPUs that Ray counts are only numbers.
        if self.on_gpus and device.kind == "cpu" and Path("/dev/nvidiactl").exists():
            raise ConfigError(
                f"The GPU reserved on {socket.gethostname()} is not usable by torch {torch.__version__}. "
                "Check that node's driver, or set cluster.device=cpu."
            )
        return share_of_host(device, self.cluster, self.processes)


class EngineWorker(Worker):
    """One rank of a training engine."""

    def __init__(self, plan: EnginePlan, neighbours: Neighbours) -> None:
        model = plan.model
        self._model, self._device = model, neighbours.device()
        self._is_critic = model.model_type == "value_model"
        self._temperature = plan.temperature
        room = room_beside(self._device, plan.others.on(self._device))
        self.engine = EngineRegistry.new(model.model_type, model.model, model.engine, room, trainable=model.trainable)
        data = self.engine.data_parallel
        self._register_dispatch_collect_info("engine", data.rank, data.collects)
        self._senders: list[Sender] = []
        self._shares_device = plan.shares_device
        self.rest()
        # With gathered layers and a sleeping sampler, the kept memory is too fragmented to be used again.
        if self._device.kind == "cpu" and plan.inline:
            keep_freed_memory()

    @register(execute_mode=Execute.RANK_ZERO)
    def describe(self) -> tuple[Device, int]:
        """The device, and the token budget in use."""
        return self._device, self.engine.max_tokens_per_micro_batch

    @register(execute_mode=Execute.RANK_ZERO)
    def keeps_whole(self, rows: int, tokens: int) -> bool:
        return self.engine.keeps_whole(rows, tokens)

    @register(_BY_DATA_RANK)
    def score(self, batch: Batch, **options: bool) -> Batch:
        """Each response token's log-prob or value, in the column `scores`, and any routes that were asked for."""
        outputs = self.engine.forward(batch, temperature=self._temperature, **options)
        routes = outputs.routes if options.get("routes") else {}
        scored = batch.with_tokens(scores=outputs.values if self._is_critic else outputs.logprobs)
        return scored.with_columns(**routes).select(["scores", *routes], [], [])

    @register(_BY_DATA_RANK)
    def forward_backward(self, batch: Batch, loss: LossFunction, entropy: bool = False) -> dict[str, float]:
        return self.engine.forward_backward(batch, loss, temperature=self._temperature, entropy=entropy)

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
        offload = {"weights": weights and settings.offload_weights, "optimizer": bool(settings.offload_optimizer)}
        if any(offload.values()):
            self.engine.offload(**offload)
        if weights:
            self.empty_cache()

    @register(Dispatch.ONE_TO_ALL)
    def empty_cache(self) -> None:
        """Gives the memory that this process has freed back to the device, where another process can use it."""
        if self._shares_device and self._device.kind != "cpu":
            if self._device.kind == "cuda":
                # The memory of a handoff stays taken until this finds that the sampler has let go of it.
                torch.cuda.ipc_collect()
            torch.accelerator.empty_cache()

    @register(Dispatch.ONE_TO_ALL)
    def listen(self, devices: list[int]) -> dict[int, Source]:
        """Where replicas on these devices get their weights: from the rank on their device, or else from rank 0."""
        place, further = self._device.place, [device for device in devices if device >= self.world_size]
        senders: list[tuple[list[int], Sender]] = []
        if self.rank in devices:
            senders.append(([self.rank], HandoffSender(place)))
        if self.rank == 0 and further:
            senders.append((further, BroadcastSender(str(self.get_master_addr_port()[0]), len(further), place)))
        self._senders = [sender for _, sender in senders]
        return {at: source for fed, sender in senders for at, source in zip(fed, sender.sources, strict=True)}

    @register(Dispatch.ONE_TO_ALL, blocking=False)
    def connect(self) -> None:
        for sender in self._senders:
            sender.connect()

    @register(Dispatch.ONE_TO_ALL, blocking=False)
    def publish(self, version: int) -> None:
        """One pass over the weights serves the sampler in this process and those in others."""
        sampler = self.get_fused_worker_by_name("rollout")
        weights = self.engine.named_weights(master=False)
        for sender in self._senders:
            weights = sender.passing(weights)
        if isinstance(sampler, SamplerWorker) and sampler.takes_part:
            sampler.load_weights(weights, version)
        if self._senders or self.world_size > 1:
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
    def checksums(self, folder: Path, names: list[str]) -> dict[str, int]:
        """Those of this rank's own files, which its node has just written or is about to load. Others are dealt out."""
        from rl_engines.checkpoint import writer_of  # It is slow to import, and a driver needs none of it.

        readers = (place if (writer := writer_of(name)) is None else writer for place, name in enumerate(names))
        own = [name for name, reader in zip(names, readers, strict=True) if reader % self.world_size == self.rank]
        return read_checksums(folder, own)

    @register(Dispatch.ONE_TO_ALL)
    def export(self, folder: Path, master: bool = True) -> None:
        self.engine.export(folder, master)

    def close(self) -> None:
        del self.engine
