"""What `rl plan` says about a config."""

from dataclasses import replace
from typing import Any

from rl_config import DEFAULT_SAMPLER, Config
from rl_trainer.planning.duration import step_seconds
from rl_trainer.planning.hardware import Hardware, with_sampler_there
from rl_trainer.planning.lengths import length_keys
from rl_trainer.planning.memory import parameters_of
from rl_trainer.planning.plan import Plan
from rl_trainer.planning.rates import Rates
from rl_trainer.planning.remedies import remedies


def summarize(config: Config, tflops: float | None = None, gb_per_second: float | None = None) -> dict[str, Any]:
    """What `rl plan --json` prints. The rates are a device's, as `rl bench` measures them."""
    hardware = Hardware.described(config)
    plan = Plan.of(with_sampler_there(config, hardware))
    placement, device = plan.placement, hardware.device
    plan.check(device.kind)
    fits = plan.fits(device)
    found = [] if fits else remedies(config, plan)
    rates = Rates.assumed(device.kind)
    if tflops:
        rates = replace(rates, operations=tflops * 1e12)
    if gb_per_second:
        rates = replace(rates, bytes=gb_per_second * 1e9)
    servers = len(config.rollout.urls) if placement.external else 0
    models = {s.key: s.model for s in placement.servings if s.name != "rollout"}
    return {
        "total_devices": placement.total_devices,
        "rollout_offset": placement.rollout_offset,
        "replicas": {"rollout": servers} | {name: len(replicas) for name, replicas in placement.replicas.items()},
        "backends": {serving.name: serving.backend for serving in placement.servings},
        "uncounted": [f"{key}.path" for key, m in models.items() if not parameters_of(m.path, m.trust_remote_code)],
        "executor": "inline" if placement.inline else "ray",
        "device": device.kind,
        "device_memory_gib": _gib(device.memory_bytes),
        "assumed": list(hardware.assumed),
        "notes": _notes(config, plan, hardware),
        "parameters": plan.policy.parameters,
        "quantized_parameters": plan.policy.quantized_parameters,
        "host_gib": _gib(plan.estimator(device).host_bytes()),
        "nodes": [[list(plan.roles(index)) for index in node] for node in placement.nodes(hardware.devices_per_node)],
        "memory": [
            {
                "devices": [usage.devices[0], usage.devices[-1]],
                "roles": list(usage.roles),
                "fullest_in": usage.phase,
                "peak_gib": _gib(usage.peak),
                "parts_gib": {name: _gib(size) for name, size in usage.parts.items()},
            }
            for usage in plan.usage(device)
        ],
        "estimated_seconds": step_seconds(plan, device, rates),
        "tflops": rates.operations / 1e12,
        "gb_per_second": rates.bytes / 1e9,
        "rates_given": bool(tflops and gb_per_second),
        "length_keys": length_keys(config),
        "fits": fits,
        "remedies": [remedy.overrides for remedy in found],
        "remedy_costs": [remedy.cost for remedy in found],
    }


def _notes(config: Config, plan: Plan, hardware: Hardware) -> list[str]:
    """Where the cluster may turn out to differ from what was planned for."""
    notes, sampler, cluster = [], plan.placement.sampler, config.cluster
    if cluster.address and cluster.device == "auto" and hardware.device.kind == "cpu":
        notes.append("This machine has no GPU, and a plan asks no cluster. If that has GPUs, set cluster.device=cuda.")
    chosen = hardware.elsewhere and config.rollout.backend == "auto"
    if chosen and sampler and sampler.capabilities.library and sampler.replica_size == 1:
        notes.append(f"If the GPUs' machines lack {sampler.backend}, plan with rollout.backend={DEFAULT_SAMPLER}.")
    return notes


def _gib(size: int) -> float:
    return round(size / 2**30, 3)
