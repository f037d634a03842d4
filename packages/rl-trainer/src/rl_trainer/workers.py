"""The roles of a run, as workers that the driver calls through groups."""

from pathlib import Path

from transformers import GenerationConfig

from rl_config import Config
from rl_config.host import keep_freed_memory
from rl_controller import Batch, Dispatch, Execute, Worker, register
from rl_controller.models import CausalLM, Device, load_model
from rl_engines import EngineRegistry, LossFunction
from rl_rollout import Generation, LocalSampler, Request
from rl_trainer.task import Vocabulary


class PolicyWorker(Worker):
    """The actor, or with `trainable=False` the reference."""

    def __init__(self, config: Config, *, trainable: bool = True) -> None:
        self._config = config
        self._device = device = Device.select(config.cluster)
        self._engine = EngineRegistry.new("language_model", config.model, config.actor, device, trainable=trainable)
        if device.kind == "cpu":
            keep_freed_memory()

    @register(execute_mode=Execute.RANK_ZERO)
    def model(self) -> CausalLM | None:
        return self._engine.model

    @register(execute_mode=Execute.RANK_ZERO)
    def max_tokens_per_micro_batch(self) -> int:
        return self._engine.max_tokens_per_micro_batch

    @register(execute_mode=Execute.RANK_ZERO)
    def hardware(self) -> str:
        return f"{self._device.kind} in {self._device.compute_dtype(self._config.model.dtype)}".replace("torch.", "")

    @register(Dispatch.DP_COMPUTE_PROTO)
    def add_logprobs(self, batch: Batch, column: str) -> Batch:
        outputs = self._engine.forward(batch, temperature=self._config.rollout.temperature)
        return batch.with_tokens(**{column: outputs.logprobs})

    @register(Dispatch.DP_COMPUTE_METRIC)
    def forward_backward(self, batch: Batch, loss: LossFunction) -> dict[str, float]:
        return self._engine.forward_backward(batch, loss, temperature=self._config.rollout.temperature)

    @register(Dispatch.ONE_TO_ALL)
    def optimizer_step(self, lr: float) -> float:
        return self._engine.optimizer_step(lr)

    @register(Dispatch.ONE_TO_ALL)
    def save(self, folder: Path) -> None:
        self._engine.save(folder)

    @register(Dispatch.ONE_TO_ALL)
    def load(self, folder: Path) -> None:
        self._engine.load(folder)

    @register(Dispatch.ONE_TO_ALL)
    def export(self, folder: Path, vocabulary: Vocabulary) -> None:
        """Writes a folder that answers in plain transformers as the policy did in validation."""
        tokenizer = vocabulary.tokenizer
        self._engine.export(folder)
        tokenizer.save_pretrained(folder)
        # The first id is what transformers pads with, so the tokenizer's own comes first.
        stops = sorted(vocabulary.stop_ids, key=lambda id: (id != tokenizer.eos_token_id, id))
        ids = {"bos_token_id": tokenizer.bos_token_id, "pad_token_id": tokenizer.pad_token_id}
        GenerationConfig(eos_token_id=stops or None, **ids).save_pretrained(folder)

    def close(self) -> None:
        del self._engine


class RolloutWorker(Worker):
    """Samples from `model`, which is the actor's own; without one it loads `model.path`."""

    def __init__(self, config: Config, model: CausalLM | None = None) -> None:
        self._sampler = LocalSampler(model or load_model(config.model, Device.select(config.cluster)), config.rollout)

    @register(execute_mode=Execute.RANK_ZERO)
    async def generate(self, request: Request) -> Generation:
        return await self._sampler.generate(request)

    @register(Dispatch.ONE_TO_ALL)
    def load_weights(self, weights: None, version: int) -> None:
        self._sampler.load_weights(weights, version)

    def close(self) -> None:
        del self._sampler
