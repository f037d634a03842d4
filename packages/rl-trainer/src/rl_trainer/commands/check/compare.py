"""Starts a run's roles as `rl train` would, and compares what they compute with plain transformers."""

import asyncio
import contextlib
import copy
import random
import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from rl_config import Config, ConfigError, ModelConfig
from rl_controller import Batch, WorkerGroup
from rl_controller.columns import ragged
from rl_controller.models import (
    ModelInfo,
    base_of,
    load_info,
    load_module,
    load_tokenizer,
    quantized_names,
    rounded_to_nf4,
)
from rl_engines import EngineRegistry, Routers, TokenOutputs, initial_value_head, install_adapter
from rl_rollout import Request, RoutedSampler, SamplingParams, single_turn
from rl_trainer.commands.check.shrink import fewest_layers, write_shrunken
from rl_trainer.planning.hardware import Hardware
from rl_trainer.planning.plan import Plan
from rl_trainer.planning.trained import TrainedModel
from rl_trainer.runtime.launch import start_roles
from rl_trainer.runtime.roles import Roles

# Above this many parameters, the reference and a whole gradient are too much for the driver.
LARGE = 500_000_000


class _Difference(NamedTuple):
    size: float
    limit: float


class _Expected(NamedTuple):
    """What plain transformers gives."""

    scores: Tensor
    gradients: dict[str, Tensor]
    routes: dict[str, Tensor]
    """The experts that each token went to, as a batch's columns, if they were recorded."""


def _limits(model: ModelConfig) -> tuple[float, float]:
    """The most that rounding explains: in a log-prob, and relative to a gradient's norm or to the largest value."""
    return (1e-3, 1e-3) if model.dtype == "float32" else (1.0, 0.25)


def check_run(config: Config, shrink: bool | None) -> dict[str, Any]:
    """The differences, their `limits`, and the names of those that `failed`."""
    plan = Plan.of(config)
    device = Hardware.described(config).device
    plan.check(device.kind)
    if shrink is None:
        shrink = any(info.parameters > LARGE for info in [plan.policy, *(info for _, info in plan.engines)])
    if config.rollout.urls and shrink:
        raise ConfigError("External servers can't run a shrunken model. Use --no-shrink, or another rollout.backend.")
    config = copy.deepcopy(config)
    config.reward.models = []
    # Float32 shows the smallest faults. A GPU is checked with the kernels that it will train with.
    if config.model.dtype == "auto":
        config.model.dtype = "bfloat16" if device.kind != "cpu" and device.native_bfloat16 else "float32"

    # Other nodes see the file system of the run folder, but not this one's temporary folder.
    parents = Path(str(config.trainer.output_dir)).parents
    home = next(parent for parent in parents if parent.is_dir()) if config.cluster.address else None
    with tempfile.TemporaryDirectory(prefix=".rl-check-", dir=home) as folder:
        config.trainer.output_dir = folder
        if shrink:
            _shrink(plan, config, Path(folder))
        plan = Plan.of(config)
        differences = _differences(plan, device.kind)

    return {
        **{name: difference.size for name, difference in differences.items()},
        "limits": {name: difference.limit for name, difference in differences.items()},
        "failed": [name for name, difference in differences.items() if not difference.size <= difference.limit],
        "dtype": config.model.dtype,
        "shrunken": shrink,
    }


def _shrink(plan: Plan, config: Config, folder: Path) -> None:
    """Points `config` to small copies of the models in `plan`."""
    models = {"actor": (config.model, plan.policy, config.actor)}
    models |= {m.role: (m.model, info, m.engine) for m, info in plan.engines if m.role in ("critic", "teacher")}
    for role, (model, info, engine) in models.items():
        write_shrunken(model, info, fewest_layers(info, engine), folder / role)
    load_tokenizer(config.model).save_pretrained(folder / "actor")  # A sampler loads one.
    config.model.path = str(folder / "actor")
    if "critic" in models:
        config.critic.model["path"] = str(folder / "critic")
    if "teacher" in models:
        config.algorithm.teacher = str(folder / "teacher")


def _differences(plan: Plan, kind: str) -> dict[str, _Difference]:
    config, differences = plan.config, {}
    with start_roles(plan) as roles:
        if roles.engines:
            roles.publish(
                0, always=True
            )  # The sampler then has what the engine streams, so a fault in a sync shows too.
        batch = _batch(plan, roles)
        routers = {model.role: _routers_to_replay(model, info, kind) for model, info in plan.engines}
        policy = _plain(config.model, batch, config.rollout.temperature, routers.get("actor"))
        if roles.sampler:
            gap = _largest(batch.flat("sampler_logprobs"), policy.scores)
            differences["sampler_logprob_max_diff"] = _Difference(gap, _limits(config.model)[0])
        for model, _ in plan.engines:
            temperature = None if model.role == "critic" else config.rollout.temperature
            is_policy = model.role in ("actor", "reference")
            expected = policy if is_policy else _plain(model.model, batch, temperature, routers[model.role])
            differences |= _compare(model, roles.take_devices_for(model.role), batch, expected)
    return differences


def _routers_to_replay(model: TrainedModel, info: ModelInfo, kind: str) -> Routers | None:
    """Rounding sends a few tokens to other experts, whose gradients then differ as much as a fault would make them."""
    if not (model.trainable and info.routers) or model.model.dtype == "float32":
        return None
    try:
        EngineRegistry.get_engine_cls(model.model_type, model.engine.backend, kind).check_routing_replay(
            info, model.engine
        )
        return Routers.of(info)
    except ConfigError:
        return None


def _batch(plan: Plan, roles: Roles) -> Batch:
    """Random prompts in groups of uneven size and length, enough for each rank and replica to get some."""
    rng, vocabulary = random.Random(0), plan.policy.vocab_size

    def ids(shortest: int, longest: int) -> list[int]:
        return [rng.randrange(vocabulary) for _ in range(rng.randint(shortest, longest))]

    prompts = [ids(3, 20) for _ in range(plan.placement.total_devices + 2)]
    rows = [(group, prompt) for group, prompt in enumerate(prompts) for _ in range(1 + group % 3)]
    if roles.sampler is None:
        responses = [ids(2, 12) for _ in rows]
        columns = {"prompt_ids": [prompt for _, prompt in rows], "response_ids": responses}
        batch = Batch.from_dict({**columns, "loss_mask": [[True] * len(response) for response in responses]})
    else:
        sampler = RoutedSampler(roles.sampler.replicas)

        async def sample() -> Batch:
            episodes = []
            for seed, (group, prompt) in enumerate(rows):
                params = SamplingParams(max_new_tokens=rng.randint(2, 12), temperature=plan.config.rollout.temperature)
                episodes.append(single_turn(sampler, Request(prompt, params, seed), group_id=group, episode_id=seed))
            return Batch.from_trajectories(await asyncio.gather(*episodes))

        batch = roles.wait(sample())
    return batch.with_tokens(weights=torch.tensor([rng.gauss(0, 1) for _ in batch.flat("response_ids")]))


def _plain_module(model: ModelConfig) -> PreTrainedModel:
    """In float32, with eager attention and any adapter. Weights that the run holds in 4 bits are rounded to them."""
    adapter, host = load_info(model).adapter, torch.device("cpu")
    module = load_module(replace(base_of(model) if adapter else model, quantization=None), host, torch.float32)
    module.set_attn_implementation("eager")
    for weight in map(module.get_parameter, quantized_names(model, module)):
        weight.data = rounded_to_nf4(weight.data, host)
    install_adapter(module.eval(), adapter)
    return module


def _plain(model: ModelConfig, batch: Batch, temperature: float | None, routers: Routers | None) -> _Expected:
    """Log-probs, or without a temperature values, and the gradient of their weighted sum. One sequence at a time."""
    module = _plain_module(model)
    weights: dict[str, Tensor] = dict(module.named_parameters())
    head = module.get_output_embeddings()
    hidden: list[Tensor] = []
    if temperature is None:
        head.register_forward_pre_hook(lambda _, inputs: hidden.append(inputs[0][0]))
        weights |= {name: x.requires_grad_() for name, x in initial_value_head(head.in_features).items()}
    rows, routes = [], defaultdict(list)
    for prompt, response, factors in zip(*map(batch.rows, ("prompt_ids", "response_ids", "weights")), strict=True):
        places = slice(len(prompt) - 1, None)
        ids = torch.cat([prompt, response[:-1]])
        with contextlib.ExitStack() as recording:
            if routers:
                chosen = torch.zeros(len(ids), len(routers.forms), routers.chosen, dtype=routers.dtype)
                recording.enter_context(routers.steering(module, chosen, replays=False))
                routes["prompt_routes"].append(chosen[: len(prompt)])
                routes["response_routes"].append(chosen[len(prompt) :])
            logits = module(ids[None], use_cache=False).logits[0, places]
        if temperature is None:
            scores = hidden.pop()[places] @ weights["score.weight"][0] + weights["score.bias"]
        else:
            scores = (logits / temperature).log_softmax(-1).gather(1, response[:, None])[:, 0]
        (scores @ factors).backward()
        rows.append(scores.detach())
    gradients = {name: weight.grad for name, weight in weights.items() if weight.grad is not None}
    return _Expected(torch.cat(rows), gradients, {name: ragged(name, own) for name, own in routes.items()})


def _compare(model: TrainedModel, engine: WorkerGroup, batch: Batch, expected: _Expected) -> dict[str, _Difference]:
    scores, gradients, routes = expected
    name = {"actor": "logprob", "critic": "value"}.get(model.role, f"{model.role}_logprob") + "_max_diff"
    absolute, relative = _limits(model.model)
    limit = relative * float(scores.abs().max()) if model.role == "critic" else absolute
    differences = {name: _Difference(_largest(engine.score(batch).flat("scores"), scores), limit)}
    if model.trainable:
        # The scores came from the engine's own choice of experts, so a wrong choice shows there.
        routed = batch.with_columns(**routes)
        engine.forward_backward(routed, _weighted_values if model.role == "critic" else _weighted_logprobs)
        actual: dict[str, Tensor] = engine.gradients()[0]
        # Each weight counts alone, so that a fault in a small one shows. The floor is for those whose gradient is 0.
        floor = 1e-3 * max(gradient.norm() for gradient in gradients.values())
        zero = torch.zeros(())
        pairs = [(actual.get(name, zero), gradients.get(name, zero)) for name in actual.keys() | gradients.keys()]
        errors = [(found - wanted).norm() / max(wanted.norm(), floor) for found, wanted in pairs]
        key = "critic_grad_rel_diff" if model.role == "critic" else "grad_rel_diff"
        differences[key] = _Difference(float(torch.stack(errors).max()), relative)
        engine.optimizer_step(0.0)
    engine.rest()
    return differences


def _weighted_logprobs(outputs: TokenOutputs, batch: Batch) -> tuple[Tensor, dict[str, float]]:
    return outputs.logprobs @ batch.flat("weights"), {}


def _weighted_values(outputs: TokenOutputs, batch: Batch) -> tuple[Tensor, dict[str, float]]:
    return outputs.values @ batch.flat("weights"), {}


def _largest(actual: Tensor, expected: Tensor) -> float:
    return float((actual - expected).abs().max())
