"""Converts what a run optimises: the algorithm, the teacher and the rewards."""

import re

from rl_config import GROUP_ADVANTAGES
from rl_trainer.commands.from_verl import tables
from rl_trainer.commands.from_verl.correction import convert_correction
from rl_trainer.commands.from_verl.state import Conversion, absolute_path, model_path
from rl_trainer.commands.from_verl.tables import Key


def convert_algorithm(run: Conversion) -> None:
    name = run.setting("algorithm.name")
    if name == "grpo" and not run.get("algorithm.norm_adv_by_std_in_grpo", True):
        run.ours["algorithm.advantage"] = "dr_grpo"
    if name in ("ppo", "reinforce_pp"):
        run.carry({"algorithm.gamma": Key("algorithm.gamma")})
    if run.setting("algorithm.loss") in ("auto", "ppo"):
        run.carry({"actor.clip_ratio_c": Key("algorithm.dual_clip")})
    if run.setting("algorithm.loss") == "gspo":
        if run.setting("algorithm.aggregation") not in ("auto", "seq-mean-token-mean"):
            run.refuse("actor.loss_agg_mode", "verl's GSPO loss too is always averaged as seq-mean-token-mean")
        run.ours["algorithm.aggregation"] = "seq-mean-token-mean"
    convert_correction(run)
    if run.get("algorithm.filter_groups.enable"):
        if (rounds := run.get("algorithm.filter_groups.max_num_gen_batches", 0)) <= 0:
            rounds = 10
            run.notes.append("algorithm.resample_rounds=10 stands for no limit in filter_groups.max_num_gen_batches.")
        run.ours["algorithm.resample_rounds"] = rounds
    if run.get("rollout.val_kwargs.do_sample", True) and (temperature := run.get("rollout.val_kwargs.temperature", 0)):
        run.ours["trainer.eval_temperature"] = temperature

    in_loss, in_reward = run.get("actor.use_kl_loss"), run.get("algorithm.use_kl_in_reward")
    if in_loss and in_reward:
        run.refuse("algorithm.use_kl_in_reward", "the KL enters in one place, and actor.use_kl_loss is on too")
    if in_loss or in_reward:
        weight = "actor.kl_loss_coef" if in_loss else "algorithm.kl_ctrl.kl_coef"
        run.carry({weight: Key("algorithm.kl_coef", 0.001)})
    if run.setting("algorithm.kl_coef"):
        run.ours["algorithm.kl_in"] = "loss" if in_loss else "reward"
        estimator = "actor.kl_loss_type" if in_loss else "algorithm.kl_penalty"
        run.carry({estimator: Key("algorithm.kl_estimator", None, tables.ESTIMATORS)})
        if not in_loss and run.get("algorithm.kl_ctrl.type") == "adaptive":
            run.carry({"algorithm.kl_ctrl.target_kl": Key("algorithm.kl_target", 0.1)})
            run.carry({"algorithm.kl_ctrl.horizon": Key("algorithm.kl_horizon")})


def convert_teacher(run: Conversion) -> bool:
    """Converts on-policy distillation, and says whether the run also trains on rewards."""
    if not run.get("distillation.enabled"):
        return True
    keys = [key for key in run.given if re.fullmatch(r"distillation\.(teacher_models\.)?\w+\.model_path", key)]
    paths = {str(run.get(key)) for key in keys if run.get(key)}
    if len(paths) != 1:
        for key in "distillation.enabled", *keys:
            run.refuse(key, f"algorithm.teacher takes one model, and {len(paths)} are given")
        return True
    run.ours["algorithm.teacher"] = model_path(*paths)
    loss = "distillation.distillation_loss."
    mode, as_advantage = run.get(f"{loss}loss_mode", "k3"), run.get(f"{loss}use_policy_gradient", False)
    if mode not in ("k1", "kl") or not as_advantage:
        run.notes.append(
            f"The distillation differs from verl's loss_mode={mode} with use_policy_gradient={as_advantage}. "
            "Here it is always what verl does for k1 with use_policy_gradient=True."
        )
    if not run.get(f"{loss}use_task_rewards", True):
        run.notes.append("use_task_rewards=False gives no reward function, so validation has only val/teacher_kl.")
        return False
    run.carry({f"{loss}distillation_loss_coef": Key("algorithm.teacher_coef")})
    if run.count("rollout.samples_per_prompt") == 1 and run.setting("algorithm.name") in GROUP_ADVANTAGES:
        run.notes.append(
            "The task's reward is left out, since one sample for each prompt gives it no baseline. "
            "To train on it too, set rollout.samples_per_prompt to 2 or more, and add reward.functions."
        )
        return False
    return True


def convert_reward(run: Conversion) -> None:
    if served := run.get("reward_model.enable") and run.get("reward_model.model.path"):
        run.ours["reward.models.path"] = model_path(served)
        run.carry(tables.REWARD_MODEL_KEYS)
    if file := run.get("custom_reward_function.path"):
        name = run.get("custom_reward_function.name", "compute_score")
        run.ours["reward.functions.name"] = f"{absolute_path(file)}:{name}"
        for key, value in run.under("custom_reward_function.reward_kwargs.").items():
            run.ours[f"reward.functions.kwargs.{key}"] = value
        if served:
            run.notes.append("The function's score is added to the reward model's. It gets no reward_router_address.")
    elif run.was_refused("custom_reward_function.path") or run.was_refused("reward_model.model_path"):
        run.notes.append("The reward is missing. Set reward.functions or reward.models before you train.")
    elif not served:
        run.ours["reward.functions.name"] = "data_source"
    if run.get((buffer := "reward_model.reward_kwargs.overlong_buffer_cfg") + ".enable"):
        run.ours["algorithm.overlong_buffer"] = run.get(f"{buffer}.len", 0) / run.count("rollout.max_new_tokens")
        run.carry({f"{buffer}.penalty_factor": Key("algorithm.overlong_penalty")})
        longest = run.count("rollout.max_new_tokens")
        if run.get("reward_model.reward_kwargs.max_resp_len", longest) != longest:
            run.refuse("reward_model.reward_kwargs.max_resp_len", "the buffer ends at rollout.max_new_tokens")
        if "dapo" not in (run.get("reward_model.reward_manager"), run.get("reward_model.reward_manager.name")):
            run.notes.append(
                "algorithm.overlong_buffer is set, though verl applies it only with the dapo reward manager."
            )
