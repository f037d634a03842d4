"""An estimate of a step's time: the floors of `rl bench`, for the plan's roles on the plan's devices."""

from dataclasses import replace

from rl_config import has_reference, is_offline
from rl_controller.models import Device
from rl_trainer.planning.floors import Floors
from rl_trainer.planning.lengths import largest_step
from rl_trainer.planning.plan import Plan
from rl_trainer.planning.rates import Rates
from rl_trainer.planning.trained import TrainedModel


def step_seconds(plan: Plan, device: Device, rates: Rates) -> dict[str, float]:
    """For `sampling`, `training` and the whole `step`. `rates` are those of one GPU, or of all of a machine's cores."""
    sampling, training = _sampling_seconds(plan, device, rates), _training_seconds(plan, device, rates)
    # CPU devices share the cores, so nothing is gained by working side by side.
    overlaps = plan.config.algorithm.max_staleness and not plan.placement.colocated and device.kind != "cpu"
    step = max(sampling, training) if overlaps else sampling + training
    return {"sampling": sampling, "training": training, "step": step}


def _sampling_seconds(plan: Plan, device: Device, rates: Rates) -> float:
    """That of the fullest replica, which reads all the weights for each token. 0 for external servers."""
    if not (sampler := plan.placement.sampler):
        return 0.0
    step, devices = largest_step(plan.config, plan.policy), len(plan.placement.rollout)
    copies = devices // (sampler.parallel.tensor * sampler.parallel.pipeline)
    rows = -(-step.prompts // copies) * step.samples
    at_once = min(plan.estimator(device).samples_at_once(sampler, plan.placement.rollout.start), rows)
    # Samples for which there is no room wait for a later wave.
    wave = replace(step, prompts=max(at_once // step.samples, 1), samples=min(at_once, step.samples))
    floors = Floors(plan.policy, wave, device.compute_dtype(sampler.model.dtype).itemsize)
    share = 1 / min(copies, step.prompts) if device.kind == "cpu" else devices / copies
    return rows / (wave.prompts * wave.samples) * floors.sampling_seconds(rates.times(share))


def _training_seconds(plan: Plan, device: Device, rates: Rates) -> float:
    together = rates if device.kind == "cpu" else rates.times(len(plan.placement.actor))
    seconds = 0.0
    for model, info in plan.engines:
        floors = Floors(info, largest_step(plan.config, info), device.compute_dtype(model.model.dtype).itemsize)
        seconds += _forward_passes(plan, model) * floors.forward_seconds(together)
    return seconds


def _forward_passes(plan: Plan, model: TrainedModel) -> float:
    """A role's work in a step, where a backward pass counts as two, or as one under LoRA."""
    config, algorithm = plan.config, plan.config.algorithm
    if not model.trainable:
        return 1
    passes: float = algorithm.epochs_per_step * (2 if model.model.lora.rank else 3)
    if model.role == "critic":
        return passes + 1  # The values.
    if model.model.lora.rank and has_reference(config):
        passes += 1
    if is_offline(config):
        return passes
    # The old log-probs, which the first update has from its own pass unless they are needed again.
    first_needs_none = algorithm.epochs_per_step == 1 and algorithm.routing_replay is not True
    return passes + 1 - first_needs_none / algorithm.updates_per_step
