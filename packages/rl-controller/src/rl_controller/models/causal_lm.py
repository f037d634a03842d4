"""A transformers causal language model, checked at load for what may be done with it."""

import contextlib
import inspect
import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from rl_config import ConfigError
from rl_controller.models import compat
from rl_controller.models.device import Device
from rl_controller.models.families import family_of
from rl_controller.models.fast_path.attention import KEYWORD, POSITIONS, Attention, causal_attention
from rl_controller.models.fast_path.kinds import recurrent_modules
from rl_controller.models.fast_path.recurrence import Recurrence, recurring, without_kernels, wrap_functions
from rl_controller.models.fast_path.trial import agree as agree
from rl_controller.models.fast_path.trial import take_fast_path
from rl_controller.models.info import ModelInfo
from rl_controller.models.vision.tower import language_model, showing

log = logging.getLogger(__name__)


class CausalLM:
    """Calls a model with the output head under the caller's control. It stays in eval mode: there is no dropout.

    Attributes:
        module: The transformers model.
        declined: Why the model takes the plain path, or None if it takes the fast path, with packed tokens.
        linear_head: The output layer, if the logits are its result unchanged (no soft cap or scale follows).
        scales_queries: Whether its family `scales_queries_by_index`.
    """

    def __init__(self, module: PreTrainedModel, device: Device) -> None:
        self.module, self.device = module.eval(), device
        self.info = ModelInfo.of(module)
        self.arguments = frozenset(inspect.signature(module.forward).parameters)
        self.scales_queries = family_of(module.config.get_text_config()).scales_queries_by_index
        self.declined: str | None = "it has not been checked"
        self.linear_head: nn.Linear | None = None
        self._head = module.get_output_embeddings()
        capped = getattr(module.config.get_text_config(), "attn_logit_softcapping", None)
        if capped and compat.attention_implementation(module.config) == "sdpa":
            # Some versions of transformers choose sdpa for such a model, and then leave the cap out.
            module.set_attn_implementation("eager")
        for part in recurrent_modules([language_model(module)]):
            wrap_functions(part)
        with torch.no_grad(), without_kernels():
            self._check()

    @property
    def cache_values(self) -> int:
        """The numbers in one token's keys and values over all layers. On the plain path it is an estimate."""
        if self.declined or not self.info.attention:
            return 2 * self.info.layers * self.info.key_size
        return sum(layer.cache_values for layer in self.info.attention)

    @property
    def dtype(self) -> torch.dtype:
        weight: Tensor = next(self.module.get_input_embeddings().parameters())
        return weight.dtype

    @property
    def working_bytes(self) -> int:
        """What sampling may use on a device that also trains this model."""
        # Float32 weights, gradients and two moments, and the copy that computes if that is another type.
        each = 16 if self.dtype == torch.float32 else 16 + self.dtype.itemsize
        sizes = (x.numel() * (each if x.requires_grad else self.dtype.itemsize) for x in self.module.parameters())
        return self.device.working_bytes(sum(sizes))

    def tensor(self, values: Any, dtype: torch.dtype = torch.long) -> Tensor:
        return torch.as_tensor(values, dtype=dtype, device=self.device.place)

    def run(
        self, ids: Tensor, head_input: Callable[[Tensor], Tensor], attention: Attention | None = None, **inputs: Any
    ) -> Any:
        """The model's own forward pass, in which the output layer gets `head_input(hidden states)`.

        On the fast path `ids` is a single row. `attention` says how its tokens relate, and so does `recurrence` if the
        model has recurrent layers. By default they are one sequence.
        A vision-language model takes the row's pictures as `shown`.
        """
        pictures = showing(self.module, inputs.pop("shown", ())) if self.info.sees else contextlib.nullcontext()
        recurrence: Recurrence | None = inputs.pop("recurrence", None)
        if attention is not None and recurrence is None and self.info.recurrent:
            raise ValueError("Packed tokens need a recurrence for this model's recurrent layers.")
        if attention is not None or self.declined is None:
            inputs[KEYWORD] = attention or (lambda _, *arguments: causal_attention(*arguments))
            if self.scales_queries:
                inputs[POSITIONS] = inputs.get("position_ids", torch.arange(ids.shape[1], device=ids.device)[None])
        hook = self._head.register_forward_pre_hook(lambda _, arguments: (head_input(arguments[0]),))
        with hook, pictures, recurring(recurrence):
            return self.module(input_ids=ids, **{"use_cache": False, **inputs})

    def hidden(self, ids: Tensor, attention: Attention | None = None, **inputs: Any) -> Tensor:
        """What the output layer would get, as [tokens, size]. No logits are computed."""
        seen = []

        def intercept(hidden: Tensor) -> Tensor:
            seen.append(hidden)
            return hidden[:, :0]

        self.run(ids, intercept, attention, **inputs)
        return seen[0].flatten(0, -2)

    def logits(self, hidden: Tensor) -> Tensor:
        """The logits for `hidden`, through whatever the model does after its output layer.

        No layer runs, so the ranks of a sharded model need not call this equally often.
        """
        body, output = self._body
        vars(body)["forward"] = lambda *_, **__: output
        try:
            logits: Tensor = self.run(self.tensor([[0]]), lambda _: hidden[None]).logits[0]
        finally:
            del body.forward
        return logits

    def probe_ids(self, count: int) -> list[int]:
        """Arbitrary but fixed tokens, for checks at load."""
        return [(7 + 37 * index) % self.info.vocab_size for index in range(count)]

    def _check(self) -> None:
        name = type(self.module).__name__
        ids = self.tensor(self.probe_ids(13))
        prompt, first, second = ids.split([5, 4, 4])
        try:
            plain = [self.hidden(torch.cat([prompt, response])[None]) for response in (first, second)]
        except (AttributeError, IndexError) as error:
            raise ConfigError(f"model.path: {name} has no output layer that maps each token to logits.") from error
        if not agree(plain[0][:5], plain[1][:5], self.dtype):
            raise ConfigError(f"model.path: this {name} is not causal: its tokens see the tokens after them.")

        self.declined = self.info.unpackable or self._try_fast_path()
        if self.declined and self.info.sees:
            raise ConfigError(
                f"model.path: pictures need packed tokens, which this {name} can't take: {self.declined}."
            )
        if self.declined:
            log.warning("%s takes the plain path, which is slower and doesn't share prompts: %s.", name, self.declined)

        self._body = self._find_body()
        if type(self._head) is nn.Linear:
            # Logits this large make a soft cap show.
            loud = plain[0] * 100
            expected, logits = F.linear(loud[None], self._head.weight, self._head.bias)[0], self.logits(loud)
            if logits.shape == expected.shape and torch.equal(logits.float(), expected.float()):
                self.linear_head = self._head

    def _find_body(self) -> tuple[nn.Module, Any]:
        """The outermost module that the model calls to get from tokens to hidden states, and a result of it."""
        embedding, calls = self.module.get_input_embeddings(), []
        with contextlib.ExitStack() as hooks:
            for part in self.module.modules():
                if part is not self.module and embedding in part.modules():
                    hooks.enter_context(part.register_forward_hook(lambda part, _, out: calls.append((part, out))))
            self.hidden(self.tensor([[0]]))
        return calls[-1]

    def _try_fast_path(self) -> str | None:
        """Switches to the fast path, or says why not."""
        try:
            self.info = replace(self.info, attention=take_fast_path(self, language_model(self.module)))
        except Exception as error:  # Whatever stops the trial, the model's own forward pass is known to work.
            return str(error).strip().partition("\n")[0] or type(error).__name__
        return None
