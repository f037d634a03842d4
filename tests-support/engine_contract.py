"""Engines under any layout, and plain transformers on one unpadded sequence at a time to compare them with."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import pytest
import torch

import ranks
import tiny
from rl_config import EngineConfig, LoraConfig, ModelConfig, OptimizerConfig, ParallelConfig
from rl_engines import EngineRegistry
from rl_engines.value_head import initial_value_head

LANGUAGE, VALUE = "language_model", "value_model"
TEMPERATURE = 0.6
# An epsilon this large keeps Adam from turning rounding errors in tiny gradients into whole steps.
ADAM = OptimizerConfig(lr=1e-2, weight_decay=0.1, beta1=0.8, beta2=0.9, eps=1e-3, max_grad_norm=0.5)


@dataclass
class Layout:
    backend: str
    devices: int
    family: str = "llama"
    parallel: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)
    heads: Sequence[str] = (LANGUAGE, VALUE)
    folder: str | None = None

    def __post_init__(self):
        sizes = [f"{name}={value}" for name, value in {**self.parallel, **self.options}.items()]
        self.name = "-".join([self.backend, str(self.devices), self.family, *sizes])

    @property
    def path(self):
        return self.folder or tiny.model_path(self.family)

    def engine(self, head, dtype="float32", trainable=True, lora=None, quantization=None, **settings):
        config = EngineConfig(
            backend=self.backend,
            devices=self.devices,
            parallel=ParallelConfig(**self.parallel),
            options=self.options,
            optimizer=ADAM,
            **{"max_tokens_per_micro_batch": 48, **settings},
        )
        model = ModelConfig(path=self.path, dtype=dtype, lora=lora or LoraConfig(), quantization=quantization)
        return EngineRegistry.new(head, model, config, tiny.device(), trainable=trainable)

    def run(self, function):
        assert self.path  # Written once, before the fork.
        return ranks.run(self.devices, function)


def fsdp(devices, family="llama", sequence=1, heads=(LANGUAGE, VALUE), **options):
    return Layout("fsdp", devices, family, {"sequence": sequence} if sequence > 1 else {}, options, heads)


def over(table):
    cases = []
    for row in table:
        layouts = row if isinstance(row, tuple) else (row,)
        name = "+".join(layout.name for layout in layouts)
        marks = [getattr(pytest.mark, backend) for backend in {layout.backend for layout in layouts}]
        cases += [pytest.param(row, head, id=f"{name}-{head}", marks=marks) for head in layouts[0].heads]
    return pytest.mark.parametrize(("layout", "head"), cases)


class Reference:
    def __init__(self, path, head):
        self.model, self.head = tiny.reference(path), head
        self.weights = dict(self.model.named_parameters())
        if head == VALUE:
            self.weights.pop("lm_head.weight", None)
            self.weights |= {
                n: x.requires_grad_() for n, x in initial_value_head(self.model.lm_head.in_features).items()
            }
        self.optimize()

    def optimize(self):
        settings = {"lr": ADAM.lr, "weight_decay": ADAM.weight_decay, "eps": ADAM.eps}
        self.adam = torch.optim.AdamW(self.weights.values(), betas=(ADAM.beta1, ADAM.beta2), **settings)

    def scores(self, batch):
        pairs = zip(batch.rows("prompt_ids"), batch.rows("response_ids"), strict=True)
        rows = [self._row(prompt.tolist(), response.tolist()) for prompt, response in pairs]
        return torch.cat(rows, dim=1) * batch.flat("loss_mask")

    def _row(self, prompt, response):
        if self.head == VALUE:
            hidden = self.model.base_model(torch.tensor([prompt + response]))[0][0, len(prompt) - 1 : -1]
            return self.weights["score.weight"] @ hidden.T + self.weights["score.bias"]
        full = tiny.distributions(self.model, prompt, response, TEMPERATURE)
        return torch.stack([full[range(len(response)), response], -(full.exp() * full).sum(-1)])

    def backward(self, batch):
        total(self.scores(batch), batch).backward()

    def step(self):
        norm = torch.nn.utils.clip_grad_norm_(self.weights.values(), ADAM.max_grad_norm).item()
        self.adam.step()
        self.adam.zero_grad()
        return norm

    def train(self, *seeds):
        return [self.backward(tiny.uneven_batch(seed)) or self.step() for seed in seeds]


def total(scores, batch):
    """Each sequence's sum is squared, so a loss that saw only part of a sequence would be wrong."""
    weighted = scores.sum(0) * batch.flat("weight")
    return weighted.sum() + sum(0.01 * row.sum() ** 2 for row in weighted.split(batch.lengths("response_ids")))


def stacked(outputs):
    return outputs.values[None] if outputs.entropy is None else torch.stack([outputs.logprobs, outputs.entropy])


def loss(outputs, batch):
    return total(stacked(outputs), batch), {"rows": len(batch)}


def settings(head):
    return {"temperature": TEMPERATURE, "entropy": True} if head == LANGUAGE else {}


def share(engine, batch):
    return batch.chunk(engine.data_parallel.size)[engine.data_parallel.rank]


def backward(engine, head, seed):
    return engine.forward_backward(share(engine, tiny.uneven_batch(seed)), loss, **settings(head))


def train(engine, head, *seeds):
    return [backward(engine, head, seed) and engine.optimizer_step() for seed in seeds]


def assert_outputs(engine, reference, own):
    actual = stacked(engine.forward(own, **settings(reference.head)))
    if len(own):
        torch.testing.assert_close(actual, reference.scores(own), atol=1e-4, rtol=0)
    else:
        assert actual.numel() == 0


def assert_gradients(engine, reference):
    actual = dict(engine.named_gradients())
    assert actual.keys() == reference.weights.keys()
    for name, weight in reference.weights.items():
        # The floor is for weights whose true gradient is 0, such as a bias on the keys.
        assert (actual[name].cpu() - weight.grad).abs().max() <= 1e-4 * max(weight.grad.abs().max(), 0.1), name


def assert_weights(weights, reference):
    torch.testing.assert_close({name: x.cpu() for name, x in weights}, reference.weights, atol=1e-4, rtol=0)
