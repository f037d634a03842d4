"""A sequence classifier on transformers."""

import asyncio
from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification

from rl_config import ConfigError, ModelConfig, renaming
from rl_controller.models import Device, loading
from rl_reward.models.loading import classifier_skeleton

type _Job = tuple[list[int], asyncio.Future[list[float]]]


class Classifier:
    """Batches concurrent calls. The model runs on the caller's event loop, and others get a turn between passes."""

    def __init__(self, model: ModelConfig, device: Device, key: str = "reward.models.0") -> None:
        dtype = device.compute_dtype(model.dtype)
        with renaming(f"{key}.path"), loading(model, "weights") as (path, options):
            classifier_skeleton(model)
            module, report = AutoModelForSequenceClassification.from_pretrained(
                path, dtype=dtype, output_loading_info=True, ignore_mismatched_sizes=True, **options
            )
            if random := {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}:
                raise ConfigError(
                    f"model.path: {path} lacks {len(random)} of the classifier's weights, such as {min(random)}, "
                    "or has them in another shape, so its scores would be random."
                )
        self._module: Any = module.to(device.place).eval()
        self._device, self._config = device, module.config.get_text_config()
        self._config.use_cache = False
        pad, self._vocab_size = getattr(self._config, "pad_token_id", None), self._config.vocab_size
        self._own_pad = pad if pad is not None and 0 <= pad < self._vocab_size else None
        self.progress = 0
        """Passes so far."""
        self._waiting: list[_Job] = []
        self._task: asyncio.Task[None] | None = None
        self._asleep = False
        self._budget_tokens = device.busy_tokens if self._ignores_padding(dtype) else 0

    async def classify(self, ids: list[int]) -> list[float]:
        """The logits that the model gives these ids alone."""
        if not ids or min(ids) < 0 or max(ids) >= self._vocab_size:
            raise ValueError(f"A text needs 1 or more token ids, all within the vocabulary of {self._vocab_size}.")
        loop = asyncio.get_running_loop()
        result: asyncio.Future[list[float]] = loop.create_future()
        self._waiting.append((ids, result))
        if self._task is None or self._task.done():
            self._task = loop.create_task(self._serve())
        return await result

    def sleep(self) -> None:
        """Moves the weights to host memory."""
        self._asleep = True
        self._module.to("cpu")
        if self._device.kind != "cpu":
            torch.accelerator.empty_cache()

    def wake(self) -> None:
        self._module.to(self._device.place)
        self._asleep = False

    async def _serve(self) -> None:
        while self._waiting:
            jobs = deque(sorted(self._waiting, key=lambda job: (self._pad(job[0]), -len(job[0]))))
            self._waiting = []
            while batch := self._take(jobs):
                try:
                    for (_, result), logits in zip(batch, self._pass([ids for ids, _ in batch]), strict=True):
                        result.set_result(logits)
                except Exception as error:
                    for _, result in batch:
                        result.set_exception(error)
                await asyncio.sleep(0)

    def _take(self, jobs: deque[_Job]) -> list[_Job]:
        batch: list[_Job] = []
        while jobs:
            first = (batch or jobs)[0][0]
            if batch and (
                len(first) * (len(batch) + 1) > self._budget_tokens or self._pad(jobs[0][0]) != self._pad(first)
            ):
                break
            if not (job := jobs.popleft())[1].cancelled():
                batch.append(job)
        return batch

    def _pad(self, ids: list[int]) -> int:
        """A decoder is read at its last token that isn't padding. Without a pad token, any id but that one will do."""
        return int(ids[-1] == 0) if self._own_pad is None else self._own_pad

    @torch.no_grad()
    def _pass(self, texts: Sequence[list[int]]) -> list[list[float]]:
        """The longest comes first."""
        if self._asleep:
            raise RuntimeError("The classifier is asleep.")
        pad = self._config.pad_token_id = self._pad(texts[0])
        width, place = len(texts[0]), self._device.place
        ids = torch.tensor([[*text, *[pad] * (width - len(text))] for text in texts], device=place)
        mask = torch.arange(width, device=place) < torch.tensor([[len(text)] for text in texts], device=place)
        logits: list[list[float]] = self._module(input_ids=ids, attention_mask=mask.long()).logits.float().tolist()
        self.progress += 1
        return logits

    def _ignores_padding(self, dtype: torch.dtype) -> bool:
        """Some families, such as FNet and XLNet, don't. They get a pass for each text."""
        if self._module.config.is_encoder_decoder:
            return False
        text = [id % self._vocab_size for id in range(5, 11)]
        alone, padded = (torch.tensor(self._pass(texts)[-1]) for texts in ([text], [text * 3, text]))
        tolerance = max(1e-5, 8 * torch.finfo(dtype).eps)
        return torch.allclose(alone, padded, rtol=tolerance, atol=tolerance)
