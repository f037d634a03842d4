"""Applies the tables, and converts what depends on several keys."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from rl_config import Config, ConfigError, load_config
from rl_config.storage import dump, escape
from rl_config.support.redaction import redacted
from rl_config.support.terminal import printable
from rl_trainer.commands.from_verl import tables
from rl_trainer.commands.from_verl.objective import convert_algorithm, convert_reward, convert_teacher
from rl_trainer.commands.from_verl.state import Conversion, absolute_path, model_path
from rl_trainer.commands.from_verl.tables import Key
from rl_trainer.data import read_rows


def convert(arguments: Sequence[str]) -> tuple[str, list[str]]:
    """Our YAML for a verl command line, and notes for the user. Each key that is left out is in both."""
    run = Conversion(arguments)
    run.carry(tables.KEYS)
    for name, value in run.under("data.apply_chat_template_kwargs.").items():
        run.ours[f"data.chat_template_kwargs.{name}"] = value
    _paths(run)
    _length(run)
    convert_algorithm(run)
    if convert_teacher(run):
        convert_reward(run)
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
    left = [_one_line(f"{written}: {reason}.") for written, reason in dict.fromkeys(run.left_out())]
    comments = "\n# Not carried over:\n" * bool(left) + "".join(f"#   {line}\n" for line in left)
    return dump(tree) + comments, [*(f"Not carried over: {line}" for line in left), *map(_one_line, run.notes)]


def _one_line(note: str) -> str:
    return printable(redacted(" ".join(note.split())))


def _paths(run: Conversion) -> None:
    for split in "train", "val":
        if files := run.get(f"data.{split}_files"):
            run.ours[f"data.{split}"] = [
                absolute_path(file) for file in (files if isinstance(files, list) else [files])
            ]
    tools = (run.get(f"rollout.multi_turn.{name}_path") for name in ("tool_config", "function_tool"))
    if run.get("rollout.multi_turn.enable", True) and (files := [absolute_path(file) for file in tools if file]):
        run.ours["rollout.tools"] = files
    elif run.get("rollout.multi_turn.enable"):
        run.refuse("rollout.multi_turn.enable", "it names no tools. Set rollout.tools or rollout.environment")
    if not (folder := run.get("trainer.default_local_dir")):
        folder = (
            f"runs/{run.get('trainer.project_name', 'verl_examples')}/{run.get('trainer.experiment_name', 'gsm8k')}"
        )
    run.ours["trainer.output_dir"] = absolute_path(folder)
    for verl, ours in ("actor.model.path", "model.path"), ("data.train_files", "data.train"):
        if not run.get(verl):
            run.notes.append(f"{ours} is missing. Set it before you train.")


def _length(run: Conversion) -> None:
    # The sampler's own length defaults to the data's, and wins over it.
    tokens = run.setting("rollout.max_new_tokens")
    if (sampled := run.get("rollout.response_length", tokens)) != tokens:
        run.refuse("data.max_response_length", "rollout.response_length wins")
        run.ours["rollout.max_new_tokens"] = sampled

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


def _role(run: Conversion, role: str, rate: float) -> None:
    prefix, model = f"{role}.", "model" if role == "actor" else "critic.model"
    if path := run.get(f"{role}.model.path"):
        run.ours[f"{model}.path"] = model_path(path)
    run.carry({"optim.lr": Key("optimizer.lr", rate), **tables.ROLE_KEYS}, prefix)
    if run.setting(f"{model}.lora.rank"):
        rank = run.given.get(f"{role}.model.lora_rank")
        alpha = 32 if rank and ".lora.rank=" in rank.written else 16  # Megatron's section has its own default.
        run.carry({"model.lora_alpha": Key("model.lora.alpha", alpha), **tables.LORA_KEYS}, prefix)
        if adapter := run.get(f"{role}.model.lora_adapter_path") or run.get(f"{role}.model.lora.adapter_path"):
            run.ours[f"{model}.path"] = model_path(adapter)
            run.notes.append(f"{model}.path is the adapter. Its base is the model that its adapter_config.json names.")
    elif "model.lora.alpha" in run.ours:
        run.ours[f"{model}.lora"] = {"rank": 0, "alpha": None, "targets": []}
    if run.setting(f"{role}.optimizer.schedule") != "constant":
        run.carry({"optim.min_lr_ratio": Key("optimizer.min_lr_ratio", 0.0)}, prefix)
    if (warmup := run.get(f"{role}.optim.lr_warmup_steps", -1)) <= 0:
        ratio = run.get(f"{role}.optim.lr_warmup_steps_ratio", 0.0)
        warmup = int(ratio * run.count("trainer.steps"))
        if ratio and "trainer.steps" not in run.ours:
            run.notes.append(f"Set {role}.optimizer.warmup_steps to {ratio} x trainer.steps.")
    betas = run.get(f"{role}.optim.betas", [0.9, 0.999])
    for name, value in zip(
        ("warmup_steps", "beta1", "beta2"), (warmup, *(betas if isinstance(betas, list) else [betas])), strict=False
    ):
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
