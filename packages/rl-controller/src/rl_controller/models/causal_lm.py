"""A transformers causal language model, checked at load for what may be done with it."""

import contextlib
import inspect
import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from rl_config import ConfigError
from rl_controller.models import compat
from rl_controller.models.device import Device
from rl_controller.models.fast_path.attention import IMPLEMENTATION, KEYWORD, Attention, Declined, causal_attention
from rl_controller.models.fast_path.lean import make_lean
from rl_controller.models.info import ModelInfo
from rl_controller.models.vision.tower import language_model, showing

log = logging.getLogger(__name__)


def agree(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    """Whether two results of a model that computes in `dtype` differ by no more than rounding, in every row."""
    tolerance = 1e-3 if dtype == torch.float32 else 0.1
    error = (actual.float() - expected.float()).norm(dim=-1)
    return bool((error <= tolerance * expected.float().norm(dim=-1)).all())


class CausalLM:
    """Calls a model with the output head under the caller's control. It stays in eval mode: there is no dropout.

    Attributes:
        module: The transformers model.
        declined: Why the model takes the plain path, or None if it takes the fast path, with packed tokens.
        packs: Whether it takes packed tokens inside `packing`. A model with sliding windows does so only there.
        linear_head: The output layer, if the logits are its result unchanged (no soft cap or scale follows).
        cache_values: On the fast path, the numbers in one token's keys and values over all layers.
    """

    def __init__(self, module: PreTrainedModel, device: Device) -> None:
        self.module, self.device = module.eval(), device
        self.info = ModelInfo.of(module)
        self.arguments = frozenset(inspect.signature(module.forward).parameters)
        self.cache_values = 2 * self.info.layers * self.info.key_size
        self.declined: str | None = "it has not been checked"
        self.packs = False
        self.linear_head: nn.Linear | None = None
        self._head = module.get_output_embeddings()
        capped = getattr(module.config.get_text_config(), "attn_logit_softcapping", None)
        if capped and compat.attention_implementation(module.config) == "sdpa":
            # Some versions of transformers choose sdpa for such a model, and then leave the cap out.
            module.set_attn_implementation("eager")
        with torch.no_grad():
            self._check()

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

        On the fast path `ids` is a single row, and `attention` says how its tokens relate (default: one sequence).
        A vision-language model takes the row's pictures as `shown`.
        """
        pictures = showing(self.module, inputs.pop("shown", ())) if self.info.sees else contextlib.nullcontext()
        if self.declined is None:
            inputs[KEYWORD] = attention or (lambda _, *arguments, **window: causal_attention(*arguments, **window))
        with pictures, self._head.register_forward_pre_hook(lambda _, arguments: (head_input(arguments[0]),)):
            return self.module(input_ids=ids, **{"use_cache": False, **inputs})

    @contextlib.contextmanager
    def packing(self) -> Iterator[None]:
        """Inside, a model that `packs` is on the fast path. Outside, a sampler that shares it needs the plain one."""
        if self.declined is None or not self.packs:
            yield
            return
        config = language_model(self.module).config
        declined, implementation = self.declined, compat.attention_implementation(config)
        self.declined = None
        compat.switch_attention(config, IMPLEMENTATION)
        try:
            yield
        finally:
            self.declined = declined
            compat.switch_attention(config, implementation)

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

        unpackable = self.info.unpackable or self._try_fast_path(ids, torch.cat([plain[0], plain[1][5:]]))
        self.declined, self.packs = self.info.special_layers or unpackable, not unpackable
        if self.declined and self.info.sees:
            raise ConfigError(
                f"model.path: pictures need packed tokens, which this {name} can't take: {self.declined}."
            )
        if self.declined:
            where = "In the local sampler, " if self.packs else ""
            message = "%s%s takes the plain path, which is slower and doesn't share prompts: %s."
            log.warning(message, where, name, self.declined)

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

    def _try_fast_path(self, ids: Tensor, expected: Tensor) -> str | None:
        """Switches to the fast path if one prompt packed with two responses gives `expected`; else says why not."""
        rows = self.tensor([[0, 1, 2, 3, 4, 5, 6, 7, 8], [0, 1, 2, 3, 4, 9, 10, 11, 12]])
        places, values = self.tensor([[*range(9), *range(5, 9)]]), dict[nn.Module, int]()

        def attention(
            layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None = None
        ) -> Tensor:
            if layer in values:
                raise Declined("it runs an attention layer more than once")
            # These few tokens would not show a window that a model leaves to its mask.
            if len(values) < len(self.info.windows) and window != self.info.windows[len(values)]:
                raise Declined("it doesn't tell its attention the sliding window that its configuration has")
            values[layer] = key[0].numel() + value[0].numel()
            first, second = (causal_attention(query[row], key[row], value[row], scale, window) for row in rows)
            return torch.cat([first, second[5:]])

        def agrees() -> bool:
            values.clear()
            return agree(self.hidden(ids[None], attention, position_ids=places), expected, self.dtype)

        text = language_model(self.module)
        plain_implementation, self.declined = compat.attention_implementation(text.config), None
        text.set_attn_implementation(IMPLEMENTATION)
        try:
            agreed = agrees()
            if len(values) != self.info.layers:
                raise Declined("some of its layers don't use attention")
            if not agreed:
                raise Declined("packed tokens give other results than its own forward pass")
        except Exception as error:  # Whatever stops the trial, the model's own forward pass is known to work.
            text.set_attn_implementation(plain_implementation)
            return str(error)
        if self.info.special_layers:
            text.set_attn_implementation(plain_implementation)
            return None
        self.cache_values = sum(values.values())
        make_lean(text, agrees)
        return None
