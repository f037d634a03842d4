"""The compiled parts of a training pass. Each is tried before its first use, and gives way by itself."""

import contextlib
import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rl_controller import Batch
from rl_controller.models import CausalLM, Device, ModelInfo, repeated_blocks
from rl_controller.models.fast_path import (
    CAUSAL,
    KEYWORD,
    Compiled,
    LeanLayer,
    Span,
    TreeRecurrence,
    Variant,
    after_attention,
    before_attention,
    worth_compiling,
)
from rl_controller.models.vision import language_model
from rl_engines import flex, inputs
from rl_engines.attention import TreeAttention
from rl_engines.base import LossFunction
from rl_engines.head import Head
from rl_engines.inputs import Inputs
from rl_engines.logits import LogitKernels
from rl_engines.micro_batches import Sequence
from rl_engines.recompute import wrapping
from rl_engines.trial import CheckedAtFirstUse, agrees, call_for_any_length


class Kernels:
    """One model's compiled attention, head and loss, which all engines use. Without `enabled` nothing is compiled."""

    def __init__(self, info: ModelInfo, device: Device, setting: bool | None) -> None:
        self.enabled = worth_compiling(info, device) if setting is None else setting
        self._info, self._place = info, device.place
        self.works = self.enabled and _compiler_works(device.place)
        self.logits = LogitKernels(self.works)
        self.flex = self.works and device.kind in flex.DEVICES
        self.attention = Compiled(_attend, "the training attention", self.flex)
        self.loss = CheckedAtFirstUse(_loss, "the loss", self.works, backward=True)
        self._checked: set[object] = set()
        self._spans = {layer.span for layer in info.attention}

    def packed(self, sequences: list[Sequence], multiple: int = 1, traced: bool = False) -> Inputs:
        """`inputs.packed` with the fastest attention. `traced` says that only compiled layers will call it."""
        if not (traced or self.attention.active):
            whole = inputs.packed(sequences, multiple)
            return self._laid_out(whole, whole.keywords["attention"])
        whole = inputs.packed(sequences, math.lcm(multiple, flex.BLOCK), flex.SHORTEST)
        tree = flex.FlexTree(whole.keywords["attention"], self._spans, self._place)
        return self._laid_out(whole, tree if traced else functools.partial(self._attend, tree))

    def trial_row(self, traced: bool) -> Inputs:
        """The probe, for compiled layers to be tried on. If they are `traced` whole, it crosses their windows."""
        if not traced:
            whole = inputs.packed(self._probe())
            return self._laid_out(whole, whole.keywords["attention"])
        whole = inputs.packed(self._probe(), flex.BLOCK, flex.SHORTEST)
        return self._laid_out(
            whole, flex.FlexTree(whole.keywords["attention"], self._spans, self._place, shrunken=True)
        )

    def _laid_out(self, whole: Inputs, attention: Callable[..., Tensor]) -> Inputs:
        """A packed row with this attention, and with the recurrence that the model may need."""
        tree: TreeAttention = whole.keywords["attention"]
        keywords = whole.keywords | {"attention": attention}
        if self._info.recurrent:
            keywords["recurrence"] = TreeRecurrence(tree.previous, self._place)
        return replace(whole, keywords=keywords)

    def _probe(self) -> list[Sequence]:
        """Two prompts with uneven responses, long enough for blocks that are seen wholly, in part and not at all."""
        longest, random = min(self._info.context_length or 700, 700), np.random.default_rng(0)
        prompts = [random.integers(self._info.vocab_size, size=longest // share + 1) for share in (2, 9)]
        responses = [random.integers(self._info.vocab_size, size=longest // share + 1) for share in (3, 4, 5, 40)]
        return [Sequence.of(prompt, response) for prompt in prompts for response in responses]

    def losses(self, function: Any, head: Head, scores: Tensor, batch: Batch) -> tuple[Tensor, Mapping[str, Any]]:
        """Calls a `LossFunction`, compiled if it says that it is `traceable`."""
        if not (self.loss.compiled.active and getattr(function, "traceable", False)):
            plain: LossFunction = function
            return plain(head.outputs(scores), batch)
        columns = function.inputs(batch)
        rows = [row.clone() for row in scores]
        return self.loss((function, [*columns]), scores.shape[1], function, head, columns, *rows)

    def _attend(
        self,
        tree: flex.FlexTree,
        layer: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        variant: Variant = CAUSAL,
    ) -> Tensor:
        parts, (span, cap, sinks) = [x.contiguous() for x in (query, key, value)], variant
        kind = torch.is_grad_enabled(), span, cap, sinks is None, *(part.shape[1:] for part in parts)
        if kind not in self._checked:
            self._checked.add(kind)
            self.attention.check(lambda: self._attention_agrees(parts, scale, variant))
        if sinks is not None:
            sinks = sinks.clone()  # A parameter would get another graph than the one that was tried.
        return call_for_any_length(self.attention, len(query), tree, *parts, scale, span, cap, sinks)

    def _attention_agrees(self, like: list[Tensor], scale: float, variant: Variant) -> bool:
        row, random = self.trial_row(traced=True), torch.Generator().manual_seed(0)
        length = row.ids.shape[1]
        parts = [torch.randn(length, *x.shape[1:], generator=random).to(x) for x in like]
        arguments = row.keywords["attention"], *parts, scale, *variant
        # A layer that is computed again must save the same tensors both times, so these are kept out of its count.
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x):
            return agrees(self.attention, length, torch.is_grad_enabled(), *arguments)


class CompiledLayers:
    """A transformers model's layers, all through one graph.

    That is the whole layer, attention included. Where attention crosses ranks or isn't flex, or tokens are routed to
    experts, it is the dense parts before and after attention of a layer that we know. Of a model with recurrent layers,
    or with layers that hand each other their keys, only the attention is compiled.
    """

    def __init__(self, model: CausalLM, kernels: Kernels, split: bool) -> None:
        self._layers, self._kernels = repeated_blocks(language_model(model.module)), kernels
        packs, dense = kernels.works and not model.declined, not model.info.routers
        separate = not model.info.recurrent and all(layer.cache_values for layer in model.info.attention)
        whole = packs and dense and separate and kernels.flex and not split
        parts = packs and not whole and all(isinstance(layer, LeanLayer) for layer in self._layers)
        self.whole = Compiled(_whole_layer, "the training layer", whole)
        self.before = Compiled(before_attention, "the training layer up to its attention", parts)
        self.after = Compiled(after_attention, "the training layer after its attention", parts and dense)
        self._checked: set[bool] = set()

    def check(self, run: Callable[[Inputs], object], backward: bool) -> None:
        """Collective: tries the graphs with or without a gradient, once. `run` is the model's forward pass.

        They are tried inside each layer's call, where a sharded layer has its weights and no rank waits for another.
        """
        if backward in self._checked or not self._kernels.enabled:
            return
        self._checked.add(backward)
        verdicts: dict[tuple[Compiled[..., Any], frozenset[Span]], bool] = {}

        def tried(compiled: Compiled[..., Any], length: int, layer: nn.Module, *arguments: Any, **keywords: Any) -> Any:
            def note() -> bool:
                verdicts[kind] = agrees(compiled, length, backward, layer, *arguments, **keywords)
                return True

            # A wrong graph is wrong for every layer, whereas some first layers magnify any rounding.
            if not verdicts.get(kind := (compiled, _spans_in(layer))):
                compiled.check(note)
            return compiled.function(layer, *arguments, **keywords)

        with torch.no_grad(), self._calling(tried):
            run(self._kernels.trial_row(traced=self.whole.active))
        for (compiled, _), agreed in verdicts.items():
            compiled.check(functools.partial(bool, agreed))

    def running(self) -> contextlib.AbstractContextManager[None]:
        return self._calling(call_for_any_length)

    def _calling(self, call: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
        def forward(layer: Any, hidden: Tensor, *arguments: Any, **keywords: Any) -> Any:
            if torch.is_grad_enabled() and not hidden.requires_grad:
                hidden = hidden.detach().requires_grad_()  # Or the layer after a frozen embedding is compiled again.
            length = hidden.shape[1]
            if whole:
                return call(self.whole, length, layer, hidden, *arguments, **keywords)
            parts = call(self.before, length, layer, hidden, keywords["position_embeddings"])
            attention = layer.self_attn
            attended = keywords[KEYWORD](attention, *parts, attention.scaling, Variant(attention.rl_span)).contiguous()
            return call(self.after, length, layer, hidden, attended)

        whole = self.whole.active
        layers = self._layers if whole or self.before.active or self.after.active else []
        return wrapping(layers, lambda layer: functools.partial(forward, layer))


def _spans_in(layer: nn.Module) -> frozenset[Span]:
    return frozenset(vars(part)["rl_span"] for part in layer.modules() if "rl_span" in vars(part))


def _compiler_works(place: torch.device) -> bool:
    """So that a missing compiler takes one line, and not one for each part."""
    compiled, ones = Compiled(_doubled, "the training pass"), torch.ones(2, device=place)
    return compiled.check(lambda: compiled(ones).tolist() == [2, 2])


def _doubled(x: Tensor) -> Tensor:
    return 2 * x


def _whole_layer(layer: nn.Module, *arguments: Any, **keywords: Any) -> Any:
    return type(layer).forward(layer, *arguments, **keywords)


def _attend(
    tree: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    span: Span,
    cap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    output: Tensor = tree(None, query, key, value, scale, Variant(span, cap, sinks))
    return output


def _loss(function: Any, head: Head, columns: dict[str, Tensor], *scores: Tensor) -> tuple[Tensor, Mapping[str, Any]]:
    result: tuple[Tensor, Mapping[str, Any]] = function.compute(head.outputs(scores), columns)
    return result
