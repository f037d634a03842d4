"""Applies the tables, and converts what depends on several keys."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rl_config import Config, ConfigError, load_config
from rl_config.paths import is_hub_model
from rl_config.syntax import dump, escape
from rl_config.trees import to_tree
from rl_trainer.data import read_rows
from rl_trainer.from_verl import tables
from rl_trainer.from_verl.arguments import read_arguments
from rl_trainer.from_verl.tables import Key


def convert(arguments: Sequence[str]) -> tuple[str, list[str]]:
    """Our YAML for a verl command line, and notes for the user. Each key that is left out is in both."""
    run = _Conversion(arguments)
    run.carry(tables.KEYS)
    for part in _paths, _length, _algorithm, _reward:
        part(run)
    nodes, each = run.get("trainer.nnodes", 1), run.get("trainer.n_gpus_per_node", 8, say=True)
    run.ours["actor.devices"] = nodes * each
    if nodes > 1:
        run.ours |= {"cluster.devices_per_node": each, "cluster.address": "auto"}
    _role(run, "actor", 1e-6)
    if run.has_critic:
        run.carry(tables.CRITIC_KEYS)
        _role(run, "critic", 1e-5)

    tree = _nested(run.ours)
    if run.defaults:
        run.notes.append(f"Applied verl's defaults: {', '.join(run.defaults)}.")
    try:
        load_config(escape(tree))
    except ConfigError as error:
        run.notes.append(f"The result doesn't load yet: {error}")
    left = [" ".join(f"{written}: {reason}.".split()) for written, reason in dict.fromkeys(run.left_out())]
    comments = "\n# Not carried over:\n" * bool(left) + "".join(f"#   {line}\n" for line in left)
    return dump(tree) + comments, [*(f"Not carried over: {line}" for line in left), *run.notes]


class _Conversion:
    def __init__(self, arguments: Sequence[str]) -> None:
        self.given, self._refused = read_arguments(arguments)
        self.ours: dict[str, Any] = {}
        self.notes: list[str] = []
        self.defaults: list[str] = []
        self._read: set[str] = set()

    @property
    def has_critic(self) -> bool:
        return self.ours.get("algorithm.name") == "ppo"

    def get(self, key: str, default: Any = None, *, say: bool = False) -> Any:
        """verl's value, which must be of its default's kind. `say` reports that the default was used."""
        self._read.add(key)
        if key in self.given and (value := self.given[key].value) is not None:
            if default is None or (isinstance(value, int | float) == isinstance(default, int | float)):
                return value
            self.refuse(key, f"it should be a value like {default}")
        if say:
            self.defaults.append(f"{key}={default}")
        return default

    def refuse(self, key: str, reason: str) -> None:
        self._read.add(key)
        self._refused += [(self.given[key].written, reason)] if key in self.given else []

    def carry(self, table: Mapping[str, Key], role: str = "") -> None:
        for name, (ours, default, conversion) in table.items():
            key, ours = role + name, (role + ours).replace("actor.model.", "model.")
            differs = default is not None and default != self.setting(ours)
            if (value := self.get(key, default, say=differs)) is None or not (differs or key in self.given):
                continue
            try:
                if conversion:
                    value = conversion[value] if isinstance(conversion, dict) else conversion(value)
                self.ours[ours] = value
            except (KeyError, TypeError):
                known = f", only for {', '.join(conversion)}" if isinstance(conversion, dict) else ""
                self.refuse(key, f"{ours} has no match for it{known}")

    def setting(self, key: str) -> Any:
        """What one of our keys is so far."""
        if key in self.ours:
            return self.ours[key]
        if key.startswith("critic."):
            return self.setting(key.replace("critic.model.", "model.").replace("critic.", "actor."))
        node = to_tree(Config())
        for name in key.split("."):
            node = node[name]
        return node

    def count(self, key: str) -> int:
        """One of our sizes, to compute with. Loading the result reports one that is no size."""
        return value if isinstance(value := self.setting(key), int) and value > 0 else 1

    def left_out(self) -> list[tuple[str, str]]:
        def reason(key: str) -> str:
            if key.startswith("critic.") and not self.has_critic:
                return "this algorithm has no critic"
            return next(reason for pattern, reason in tables.REASONS.items() if re.search(pattern, key))

        return self._refused + [(own.written, reason(key)) for key, own in self.given.items() if key not in self._read]


def _paths(run: _Conversion) -> None:
    for split in "train", "val":
        if files := run.get(f"data.{split}_files"):
            run.ours[f"data.{split}"] = [_absolute(file) for file in (files if isinstance(files, list) else [files])]
    tools = (run.get(f"rollout.multi_turn.{name}_path") for name in ("tool_config", "function_tool"))
    if files := [_absolute(file) for file in tools if file]:
        run.ours["rollout.tools"] = files
        run.get("rollout.multi_turn.enable")
    if not (folder := run.get("trainer.default_local_dir")):
        folder = (
            f"runs/{run.get('trainer.project_name', 'verl_examples')}/{run.get('trainer.experiment_name', 'gsm8k')}"
        )
    run.ours["trainer.output_dir"] = _absolute(folder)
    for verl, ours in ("actor.model.path", "model.path"), ("data.train_files", "data.train"):
        if verl not in run.given:
            run.notes.append(f"{ours} is missing. Set it before you train.")


def _length(run: _Conversion) -> None:
    prompts, mini = run.count("trainer.prompts_per_step"), run.get("actor.ppo_mini_batch_size", 256, say=True)
    if mini > 0 and prompts % mini == 0:
        run.ours["algorithm.updates_per_step"] = prompts // mini
    else:
        run.refuse("actor.ppo_mini_batch_size", "it doesn't divide data.train_batch_size")
        run.notes.append(f"Each step makes one update, since {prompts} prompts can't be cut into groups of {mini}.")
    if "trainer.steps" in run.ours:
        return
    epochs = run.get("trainer.total_epochs", 30, say=True)
    try:
        rows = sum(len(read_rows([file], "data.train")) for file in run.ours["data.train"])
    except (ConfigError, KeyError) as error:
        cause = error if isinstance(error, ConfigError) else "There are no files."
        run.refuse("trainer.total_epochs", "the rows can't be counted")
        run.notes.append(f"Set trainer.steps to {epochs} x (rows // {prompts}). The rows can't be counted: {cause}")
        return
    run.ours["trainer.steps"] = steps = int(epochs * max(rows // prompts, 1))
    run.notes.append(f"trainer.steps={steps} is {epochs} epoch(s) of {rows} rows, overlong ones included.")


def _algorithm(run: _Conversion) -> None:
    name = run.setting("algorithm.name")
    if name == "grpo" and not run.get("algorithm.norm_adv_by_std_in_grpo", True):
        run.ours["algorithm.advantage"] = "dr_grpo"
    if name in ("ppo", "reinforce_pp"):
        run.carry({"algorithm.gamma": Key("algorithm.gamma")})
    if run.setting("algorithm.loss") in ("auto", "ppo"):
        run.carry({"actor.clip_ratio_c": Key("algorithm.dual_clip")})
    if run.setting("algorithm.correction") != "auto":
        run.carry({"algorithm.rollout_correction.rollout_is_threshold": Key("algorithm.correction_cap")})
    if run.get("algorithm.filter_groups.enable"):
        run.ours["algorithm.resample_rounds"] = max(run.get("algorithm.filter_groups.max_num_gen_batches", 0), 0) or 10
    if run.get("rollout.val_kwargs.do_sample"):
        run.ours["trainer.eval_temperature"] = run.get("rollout.val_kwargs.temperature", 0.0)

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


def _reward(run: _Conversion) -> None:
    if served := run.get("reward_model.enable") and run.get("reward_model.model.path"):
        run.ours["reward.models.path"] = _model(served)
        run.carry(tables.REWARD_MODEL_KEYS)
    if file := run.get("custom_reward_function.path"):
        name, prefix = run.get("custom_reward_function.name", "compute_score"), "custom_reward_function.reward_kwargs."
        run.ours["reward.functions.name"] = f"{_absolute(file)}:{name}"
        for key in filter(lambda key: key.startswith(prefix), run.given):
            run.ours[key.replace(prefix, "reward.functions.kwargs.")] = run.get(key)
        if served:
            run.notes.append("The function's score is added to the reward model's. It gets no reward_router_address.")
    elif not served:
        run.ours["reward.functions.name"] = "data_source"
    if run.get((buffer := "reward_model.reward_kwargs.overlong_buffer_cfg") + ".enable"):
        run.ours["algorithm.overlong_buffer"] = run.get(f"{buffer}.len", 0) / run.count("rollout.max_new_tokens")
        run.carry({f"{buffer}.penalty_factor": Key("algorithm.overlong_penalty")})
        run.get("reward_model.reward_kwargs.max_resp_len")


def _role(run: _Conversion, role: str, rate: float) -> None:
    prefix, model = f"{role}.", "model" if role == "actor" else "critic.model"
    if path := run.get(f"{role}.model.path"):
        run.ours[f"{model}.path"] = _model(path)
    run.carry({"optim.lr": Key("optimizer.lr", rate), **tables.ROLE_KEYS}, prefix)
    if run.setting(f"{model}.lora.rank"):
        run.carry(tables.LORA_KEYS, prefix)
    elif "model.lora.alpha" in run.ours:
        run.ours[f"{model}.lora"] = {"rank": 0, "alpha": None, "targets": []}
    if run.setting(f"{role}.optimizer.schedule") != "constant":
        run.carry({"optim.min_lr_ratio": Key("optimizer.min_lr_ratio", 0.0)}, prefix)
    if (warmup := run.get(f"{role}.optim.lr_warmup_steps", -1)) < 0:
        ratio = run.get(f"{role}.optim.lr_warmup_steps_ratio", 0.0)
        warmup = int(ratio * run.count("trainer.steps"))
        if ratio and "trainer.steps" not in run.ours:
            run.notes.append(f"Set {role}.optimizer.warmup_steps to {ratio} x trainer.steps.")
    betas = run.get(f"{role}.optim.betas", [0.9, 0.999])
    for name, value in zip(("warmup_steps", "beta1", "beta2"), (warmup, *betas), strict=False):
        if value != run.setting(f"{role}.optimizer.{name}"):
            run.ours[f"{role}.optimizer.{name}"] = value

    # verl's sizes are for one GPU. Ours count sequences over all devices, and tokens over those that share a pass.
    sizes = {name: run.count(f"{role}.parallel.{name}") for name in ("tensor", "pipeline", "sequence")}
    if run.get(f"{role}.use_dynamic_bsz", run.get("actor.use_dynamic_bsz")):
        if tokens := run.get(f"{role}.ppo_max_token_len_per_gpu", 0):
            run.ours[f"{role}.max_tokens_per_micro_batch"] = tokens * sizes["sequence"]
    elif each := run.get(f"{role}.ppo_micro_batch_size_per_gpu", 0):
        run.ours[f"{role}.micro_batch_size"] = each * max(run.count("actor.devices") // math.prod(sizes.values()), 1)
    else:
        run.carry({"ppo_micro_batch_size": Key("micro_batch_size")}, prefix)


def _nested(settings: Mapping[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {section: {} for section in vars(Config())}
    for key, value in settings.items():
        node, (*parents, name) = tree, key.split(".")
        for parent in parents:
            node = node.setdefault(parent, {})
        node[name] = value
    tree["reward"] = {name: [item] for name, item in tree["reward"].items()}
    return {name: section for name, section in tree.items() if section}


def _absolute(path: object) -> str:
    return os.path.abspath(os.path.expanduser(str(path)))


def _model(path: object) -> str:
    return str(path) if is_hub_model(str(path), Path.cwd()) else _absolute(path)
