"""A judge's language model on transformers."""

import asyncio
from typing import Any

import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from rl_config import ConfigError, ModelConfig, renaming
from rl_controller.models import Device, load_info, load_tokenizer, loading

type _Job = tuple[list[int], int, asyncio.Future[list[int]]]


class Writer:
    """Continues texts greedily, up to `batch_size` concurrent calls at a time. It runs on the caller's event loop."""

    def __init__(self, model: ModelConfig, device: Device, key: str, batch_size: int) -> None:
        with renaming(f"{key}.path"), loading(model, "weights") as (path, options):
            loaded: Any = AutoModelForCausalLM.from_pretrained(
                path, dtype=device.compute_dtype(model.dtype), output_loading_info=True, **options
            )
            module, report = loaded
            if missing := report["missing_keys"]:
                raise ConfigError(f"model.path: {path} lacks {len(missing)} of its weights, such as {min(missing)}.")
            stop_ids = {*load_info(model).stop_ids, load_tokenizer(model).eos_token_id} - {None}
        self._module: Any = module.to(device.place).eval()
        # In place of the model's own, which may sample or penalise repeats.
        self._module.generation_config = GenerationConfig(eos_token_id=sorted(stop_ids) or None, pad_token_id=0)
        self._place, self._stop_ids, self._batch_size = device.place, stop_ids, batch_size
        self._waiting: list[_Job] = []
        self._task: asyncio.Task[None] | None = None

    async def generate(self, ids: list[int], max_new_tokens: int) -> list[int]:
        """The continuation, with its stop id."""
        result: asyncio.Future[list[int]] = asyncio.Future()
        self._waiting.append((ids, max_new_tokens, result))
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._serve())
        return await result

    async def _serve(self) -> None:
        while waiting := [job for job in self._waiting if not job[2].done()]:
            # A text that nearly fills the context has a lower limit, which others mustn't take it past.
            limit = waiting[0][1]
            batch = [job for job in waiting if job[1] == limit][: self._batch_size]
            self._waiting = waiting
            try:
                for (_, _, result), ids in zip(batch, self._continue([job[0] for job in batch], limit), strict=True):
                    result.set_result(ids)
            except Exception as error:
                for _, _, result in batch:
                    result.set_exception(error)
            await asyncio.sleep(0)
        self._waiting = []

    def _continue(self, texts: list[list[int]], max_new_tokens: int) -> list[list[int]]:
        width = max(map(len, texts))
        ids = torch.tensor([[0] * (width - len(text)) + text for text in texts], device=self._place)
        mask = torch.tensor([[0] * (width - len(text)) + [1] * len(text) for text in texts], device=self._place)
        replies = []
        for row in self._module.generate(ids, attention_mask=mask, max_new_tokens=max_new_tokens)[:, width:].tolist():
            end = next((at for at, token in enumerate(row, 1) if token in self._stop_ids), len(row))
            replies.append(row[:end])
        return replies
