"""verl's names, and what each is here."""

from collections.abc import Callable
from typing import Any, NamedTuple

# Applied in order, these give one name to what verl's versions and backends spell differently.
SPELLINGS = {
    r"^actor_rollout_ref\.": "",
    r"^model_engine$": "actor.strategy",
    r"^reward\.(?=custom_reward_function|reward_model)": "",
    r"^reward\.": "reward_model.",
    r"^reward_model\.model_path$": "reward_model.model.path",
    r"^(actor|critic)\.(model\.)?(fsdp_config|fsdp|megatron|veomni)\.": r"\1.",
    r"^model\.": "actor.model.",
    r"\.grad_clip$": ".optim.clip_grad",
    r"\.(warmup_style|lr_decay_style)$": ".lr_scheduler_type",
    r"\.model\.lora\.(rank|alpha)$": r".model.lora_\1",
    r"\.(context|ulysses)_parallel_size$": ".ulysses_sequence_parallel_size",
    r"\.expert_model_parallel_size$": ".expert_parallel_size",
    r"^data\.tool_config_path$": "rollout.multi_turn.tool_config_path",
}


_MEGATRON_LAYERS = {
    "linear_qkv": ["q_proj", "k_proj", "v_proj"],
    "linear_q_proj": ["q_proj"],
    "linear_q_down_proj": ["q_a_proj"],
    "linear_q_up_proj": ["q_b_proj"],
    "linear_kv_down_proj": ["kv_a_proj_with_mqa"],
    "linear_kv_up_proj": ["kv_b_proj"],
    "linear_proj": ["o_proj"],
    "linear_fc1": ["gate_proj", "up_proj"],
    "linear_fc2": ["down_proj"],
}


class Key(NamedTuple):
    ours: str
    default: Any = None
    """verl's, where it matters."""
    convert: Callable[[Any], Any] | dict[Any, Any] | None = None


def _or_zero(value: int) -> int:
    return max(value, 0)


def _layers(value: Any) -> Any:
    if value == "all-linear":
        return []
    names = [value] if isinstance(value, str) else value
    return [layer for name in names for layer in _MEGATRON_LAYERS.get(name, [name])]


def _lower_clip(value: float) -> float:
    """Our `clip_low` for verl's. No ratio is below 0, so anything from 1 up means that there is no lower clip."""
    return min(value, 1.0)


ESTIMATORS = {"kl": "k1", "k1": "k1", "mse": "k2", "k2": "k2", "low_var_kl": "k3", "k3": "k3"}
_PRESETS = {name: name for name in ("grpo", "rloo", "remax")} | {
    "gae": "ppo",
    "grpo_vectorized": "grpo",
    "rloo_vectorized": "rloo",
    "reinforce_plus_plus": "reinforce_pp",
    "reinforce_plus_plus_baseline": "reinforce_pp_baseline",
}
BACKENDS = {"fsdp": "fsdp", "fsdp2": "fsdp", "dp": "fsdp", "megatron": "megatron", "veomni": "veomni"}
BACKEND_SECTIONS = {"fsdp_config": "fsdp", "megatron": "megatron", "veomni": "veomni"}

KEYS = {
    "data.prompt_key": Key("data.prompt_key"),
    "data.image_key": Key("data.image_key", None, lambda name: None if name == "images" else name),
    "data.video_key": Key("data.video_key", None, lambda name: None if name == "videos" else name),
    "data.max_prompt_length": Key("data.max_prompt_tokens", 512),
    "data.max_response_length": Key("rollout.max_new_tokens", 512),
    "data.shuffle": Key("data.shuffle"),
    "data.seed": Key("trainer.seed"),
    "data.train_batch_size": Key("trainer.prompts_per_step", 1024),
    "rollout.name": Key("rollout.backend", None, {"vllm": "auto", "hf": "local"}),
    "rollout.n": Key("rollout.samples_per_prompt", 1),
    "rollout.temperature": Key("rollout.temperature"),
    "rollout.top_p": Key("rollout.top_p"),
    "rollout.top_k": Key("rollout.top_k", None, _or_zero),
    "rollout.min_p": Key("rollout.min_p"),
    "rollout.stop": Key("rollout.stop", None, lambda stop: [stop] if isinstance(stop, str) else stop),
    "rollout.tensor_model_parallel_size": Key("rollout.parallel.tensor"),
    "rollout.pipeline_model_parallel_size": Key("rollout.parallel.pipeline"),
    "rollout.data_parallel_size": Key("rollout.parallel.data"),
    "rollout.expert_parallel_size": Key("rollout.parallel.expert"),
    "rollout.multi_turn.max_assistant_turns": Key("rollout.max_turns"),
    "algorithm.adv_estimator": Key("algorithm.name", "gae", _PRESETS),
    "algorithm.rollout_correction.rollout_is": Key("algorithm.correction"),
    "actor.policy_loss.loss_mode": Key("algorithm.loss", None, {"vanilla": "ppo", "gspo": "gspo", "cispo": "cispo"}),
    "actor.loss_agg_mode": Key("algorithm.aggregation"),
    "actor.clip_ratio_low": Key("algorithm.clip_low", None, _lower_clip),
    "actor.clip_ratio_high": Key("algorithm.clip_high"),
    "actor.ppo_epochs": Key("algorithm.epochs_per_step"),
    "actor.entropy_coeff": Key("algorithm.entropy_coef"),
    "actor.router_replay.mode": Key("algorithm.routing_replay", None, {"disabled": False, "R2": True, "R3": "sampler"}),
    "trainer.total_training_steps": Key("trainer.steps"),
    "trainer.save_freq": Key("trainer.save_every", None, _or_zero),
    "trainer.test_freq": Key("trainer.eval_every", None, _or_zero),
    "trainer.max_actor_ckpt_to_keep": Key("trainer.keep_checkpoints"),
    "trainer.device": Key("cluster.device", None, {"cuda": "auto", "cpu": "cpu"}),
}
CRITIC_KEYS = {
    "algorithm.lam": Key("algorithm.gae_lambda", 1.0),
    "critic.cliprange_value": Key("algorithm.value_clip"),
    "trainer.critic_warmup": Key("critic.warmup_steps"),
}
# Below `actor` and `critic` on both sides. A critic in verl has defaults of its own; here it follows the actor.
ROLE_KEYS = {
    "strategy": Key("backend", None, BACKENDS),
    "optim.weight_decay": Key("optimizer.weight_decay", 0.01),
    "optim.clip_grad": Key("optimizer.max_grad_norm", 1.0),
    "optim.lr_scheduler_type": Key("optimizer.schedule", "constant"),
    "param_offload": Key("offload_weights"),
    "optimizer_offload": Key("offload_optimizer"),
    "fsdp_size": Key("options.shard_devices", None, lambda size: size if size > 0 else None),
    "tensor_model_parallel_size": Key("parallel.tensor"),
    "pipeline_model_parallel_size": Key("parallel.pipeline"),
    "virtual_pipeline_model_parallel_size": Key("options.virtual_pipeline"),
    "ulysses_sequence_parallel_size": Key("parallel.sequence"),
    "expert_parallel_size": Key("parallel.expert"),
    "model.enable_gradient_checkpointing": Key("options.gradient_checkpointing"),
    "model.trust_remote_code": Key("model.trust_remote_code"),
    "model.lora_rank": Key("model.lora.rank", 0),
}
LORA_KEYS = {
    "model.target_modules": Key("model.lora.targets", None, _layers),
    "model.lora.target_modules": Key("model.lora.targets", None, _layers),
}
REWARD_MODEL_KEYS = {
    "reward_model.model.trust_remote_code": Key("reward.models.trust_remote_code"),
    "reward_model.rollout.tensor_model_parallel_size": Key("reward.models.parallel.tensor"),
}

# Why a key that nothing read is left out. The first match counts.
REASONS = {
    r"log_prob_|forward_(micro|max)": "every pass uses the training pass's size",
    r"^ref\.": "the reference model uses the actor's layout",
    r"gpu_memory_utilization": "the sampler gets what training leaves; rollout.memory_fraction sets its cache alone",
    r"^data\.(truncation|filter_overlong)": "overlong prompts are always dropped and counted, never cut",
    r"^data\..*max_samples": "slice the file instead, as in train.parquet@[:1000]",
    r"remove_padding|balance_batch|return_raw_chat|val_before_train": "this is always on",
    r"^trainer\.(logger|log_val|rollout_data_dir|validation_data_dir)": "metrics and samples go to the run folder",
    r"^trainer\.(project|experiment)_name": "trainer.default_local_dir names the run",
    r"^trainer\.total_epochs": "trainer.total_training_steps wins",
    r"^actor\.clip_ratio$": "verl too reads clip_ratio_low and clip_ratio_high instead",
    r"^critic\.ppo_(epochs|mini_batch)": "the critic makes the same passes and updates as the actor",
    r"custom_chat_template": "save the template as a file, and name that in model.chat_template",
    r"lora_adapter_path|lora\.adapter_path": "verl reads it only with a lora_rank above 0",
    r"^distillation\.(n_gpus|nnodes|.*\.(inference\.|num_replicas))": "the teacher shares the actor's devices",
    r"^distillation\.": "a teacher's log-ratio at the sampled token enters the advantage, with no other option",
    r"^ray_kwargs\.": "Ray is started for you, or joined at cluster.address",
    r"^trainer\.resume_": "a run resumes from its own folder if that has a checkpoint, and never from verl's",
    r"val_kwargs": "validation draws one sample for each prompt, at trainer.eval_temperature",
    r"rollout_correction\.(bypass_mode|loss_type)": "the old log-probs are always the trainer's own",
    r"enable_rollout_routing_replay": "router_replay.mode=R3 alone has the sampler return its routes",
    r"calculate_log_probs": "the sampler's log-probs are always kept",
    r"reward_manager": "a reward's signature decides how it is called",
    r"kl_(loss|ctrl|penalty)|lora_(rank|alpha)|ppo_m|rollout_.s_threshold|clip_ratio_c|algorithm\.(gamma|lam)|critic_warmup"
    r"|cliprange_value|norm_adv|min_lr_ratio|overlong_buffer|max_resp_len": "it has no effect with the other settings",
    r"^rollout\.(enforce_eager|max_num_|enable_|free_cache|engine_kwargs|load_format|max_model_len)": (
        "it tunes one sampler; with rollout.backend=vllm, rollout.options takes vLLM's own settings"
    ),
    r"": "there is no such setting here",
}
