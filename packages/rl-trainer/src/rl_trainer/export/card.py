"""The model card. It is made to be published, so it names no folder, address or argument of the user's."""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path, PurePath
from typing import Any

import yaml

from rl_config import Config, hub_dataset, is_offline, source_weights
from rl_config.storage import stored_tree
from rl_config.support.redaction import redacted
from rl_trainer.metrics import was_scored
from rl_trainer.run.best import by_code
from rl_trainer.run.code import has_custom_loop
from rl_trainer.run.files import read_lines
from rl_trainer.run.origin import read_origin

NAME = "README.md"
_SEAL = "<!-- rl-stack replaces this card until you edit it. Checksum: {} -->\n"
_INHERITED = ("license", "license_name", "license_link", "language", "pipeline_tag")
_SETTINGS = {
    "model": "dtype lora quantization chat_template",
    "data": "system_prompt max_prompt_tokens curriculum",
    "rollout": "samples_per_prompt max_new_tokens temperature top_p top_k min_p stop tools environment agent",
    "actor": "optimizer",
    "trainer": "steps prompts_per_step seed eval_temperature",
}
_OFFLINE_SETTINGS = {
    "model": _SETTINGS["model"],
    "data": "system_prompt max_tokens",
    "actor": "optimizer",
    "trainer": "steps prompts_per_step seed",
}
_PATHS = ("chat_template", "curriculum", "tools", "environment", "agent", "advantage", "loss", "teacher")


def write_card(config: Config, run: Path, step: int, folder: Path) -> None:
    """Takes the place of the base model's card in `folder`, whose licence it keeps."""
    from rl_controller.models import hub_commit

    settings, commit, file = stored_tree(config), hub_commit(config.model), folder / NAME
    base = str(config.model.path) if commit else PurePath(str(config.model.path)).name
    metadata = {key: value for key, value in _metadata(file).items() if key in _INHERITED}
    method = config.algorithm.name if is_offline(config) else "reinforcement-learning"
    metadata |= {"library_name": "transformers", "tags": [method, "rl-stack"]}
    metadata |= {"base_model": base} if commit else {}
    contents = json.loads((run / "run.json").read_text())["contents"]
    origin = read_origin(run)
    trained_with = "a custom loop" if has_custom_loop(origin["code"]) else config.algorithm.name
    facts = {
        "Base model": _code(base) + (f" at {_code(commit)}" if commit else ""),
        "Earlier training": f"up to step {origin['parent']['step']} in another run" if "parent" in origin else "",
        "Training data": _data(settings["data"]["train"], source_weights(config), contents.get("data.train")),
        "Validation data": _data(settings["data"]["val"], {}, contents.get("data.val")),
        "Reward": _rewards(settings["reward"], contents.get("rewards")),
    }
    parts = [
        f"---\n{_yaml(metadata)}---",
        f"# {base}, trained with {trained_with}",
        f"The policy after step {step}, written by rl-trainer {version('rl-trainer')}.",
        "\n".join(f"- {name}: {text}" for name, text in facts.items() if text),
        *_adapter_note(config),
        *_scores(run, step, "val/loss" if is_offline(config) else "val/reward"),
        f"## Settings\n\n````yaml\n{_yaml(_shown(settings, is_offline(config)))}````",
    ]
    text = redacted("\n\n".join(parts)) + "\n\n"
    file.write_bytes(_sealed(text.encode(errors="replace")))


def is_the_users(file: Path) -> bool:
    """Whether there is a card that the user wrote, edited or linked."""
    if file.is_symlink() or not file.is_file():
        return os.path.lexists(file)
    contents = file.read_bytes()
    return contents != _sealed(contents.rpartition(b"<!--")[0])


def _sealed(text: bytes) -> bytes:
    return text + _SEAL.format(hashlib.sha256(text).hexdigest()[:16]).encode()


def _metadata(file: Path) -> Mapping[str, Any]:
    text = file.read_text(encoding="utf-8-sig", errors="replace") if file.exists() else ""
    try:
        metadata = yaml.safe_load(found[1]) if (found := re.match(r"\s*---\n(.*?)\n---", text, re.DOTALL)) else None
    except yaml.YAMLError:
        return {}
    return metadata if isinstance(metadata, dict) else {}


def _data(entries: list[Any], weights: Mapping[str, float], rows: str | None) -> str:
    parts = []
    for entry in entries:
        source: dict[str, Any] = entry if isinstance(entry, dict) else {"path": entry, "name": None}
        paths = [source["path"]] if isinstance(source["path"], str) else source["path"]
        files = " and ".join(_code(path if hub_dataset(path, Path(os.sep)) else PurePath(path).name) for path in paths)
        parts.append(f"{files} as {_code(source['name'])}" if source["name"] else files)
    if weights:
        shares = (weight / sum(weights.values()) for weight in weights.values())
        parts = [f"{part} at {share:.1%}" for part, share in zip(parts, shares, strict=True)]
    names = ", ".join(parts)
    if not rows or rows.startswith("0 rows"):
        return names
    return f"{names} ({rows})" if names else rows


def _rewards(reward: Mapping[str, Any], callables: str | None) -> str:
    named = [(_code(_file_name(function["name"])), function) for function in reward["functions"]]
    for model in reward["models"]:
        kind = "judge" if model["judge"]["prompt"] else "model"
        named.append((f"the {kind} {_code(_file_name(model['path']))}", model))
    for service in reward["services"]:
        named.append((f"the judge {_code(service['model'])}" if service["model"] else "a service", service))
    listed = []
    for name, settings in named:
        scope = f" for {' and '.join(map(_code, settings['sources']))}" if settings["sources"] else ""
        listed.append(f"{name} x {settings['weight']:g}{scope}")
    return ", ".join(listed + ([callables] if callables and callables != "no callables" else []))


def _adapter_note(config: Config) -> list[str]:
    note = (
        "A LoRA adapter is merged into these weights. Load them in float32, since bfloat16 rounds much of it away; "
        "or load `adapter/` onto the base model."
    )
    if config.model.quantization:
        note = (
            "These weights are not quantized. They are the base model as it was in 4 bits (NF4), plus a LoRA adapter. "
            "Load them in float32, since rounding them again loses much of the adapter; or load the base model in NF4 "
            "with bitsandbytes, and `adapter/` onto that."
        )
    return [note] if config.model.lora.rank else []


def _scores(run: Path, step: int, metric: str) -> list[str]:
    """The first and the last validation up to `step`, among those that the same code scored."""
    history = [line for line in read_lines(run / "metrics.jsonl") if line["step"] <= step]
    edits = [edit for edit in read_origin(run)["edits"] if edit["first_step"] <= step]
    validated = [line for line in by_code(history, edits)[-1] if was_scored(line, metric)]
    shown = validated[:1] + validated[1:][-1:]
    if not shown:
        return []
    names = dict.fromkeys(name for line in shown for name in line if name.startswith("val/"))
    rows = [["Validation", *(f"Step {line['step']}" if line["step"] else "Base model" for line in shown)]]
    rows.append(["---"] * len(rows[0]))
    for name in names:
        values = ("" if line.get(name) is None else f"{line[name]:.4g}" for line in shown)
        rows.append([_code(name).replace("|", "\\|"), *values])
    table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    return ["## Scores", table, *([] if shown[-1]["step"] == step else [f"Step {step} was not validated."])]


def _shown(settings: Mapping[str, Any], offline: bool) -> dict[str, Any]:
    algorithm, sections = settings["algorithm"], _OFFLINE_SETTINGS if offline else _SETTINGS
    shown = {name: {key: settings[name][key] for key in keys.split()} for name, keys in sections.items()}
    keys = ["name"] if offline else [key for key in algorithm if key != "beta"]
    if algorithm["name"] == "dpo":
        keys.append("beta")
    shown["algorithm"] = {key: algorithm[key] for key in keys if not isinstance(algorithm[key], dict)}
    if not shown["model"]["lora"]["rank"]:
        del shown["model"]["lora"]
    for section in shown.values():
        for key, value in list(section.items()):
            if value in (None, []):
                del section[key]
            elif key in _PATHS:
                section[key] = [*map(_file_name, value)] if isinstance(value, list) else _file_name(value)
    return shown


def _file_name(path: str) -> str:
    """A hub id or a module's name stays whole."""
    return PurePath(path).name if os.path.isabs(path) else path


def _code(text: str) -> str:
    return f"`{' '.join(text.replace('`', ' ').split())}`"


def _yaml(tree: Mapping[str, Any]) -> str:
    return yaml.safe_dump(json.loads(json.dumps(tree, default=str)), sort_keys=False, allow_unicode=True)
