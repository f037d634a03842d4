"""Changes an export's settings where the run differed from its source, so that it answers as it did in validation."""

import json
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from rl_config import episode_keys
from rl_config.storage import stored_tree
from rl_trainer.data.vocabulary import Vocabulary

_NAMED_TEMPLATES = "additional_chat_templates"


def write_as_trained(vocabulary: Vocabulary, folder: Path, tools_in_data: bool) -> None:
    from rl_controller.models import write_config

    model = vocabulary.config.model
    # In bfloat16, the policy was the rounded masters. Unrounded, they can answer quite differently.
    # An adapter computed beside the weights, and rounding their sum would lose much of it.
    if model.dtype != "auto" and not model.lora.rank:
        write_config(model, folder, model.dtype)
    if model.processor:
        _write_processor(vocabulary, folder)
    if template := trained_template(vocabulary, tools_in_data):
        _write_templates(template if isinstance(template, dict) else {"default": template}, folder)
    _add_stop_ids(vocabulary.stop_ids, folder)


def trained_template(vocabulary: Vocabulary, tools_in_data: bool = False) -> str | dict[str, str] | None:
    """The chat template that writes what was trained on, with no settings. None if the model's own does."""
    from rl_rollout.chat import ChatTemplate

    config = vocabulary.config
    with_tools = tools_in_data or bool(episode_keys(config))
    # An export is handed on, so a secret among the arguments stays out of it.
    stored = stored_tree(config)["data"]["chat_template_kwargs"]
    public = {name: value for name, value in stored.items() if "${oc.env:" not in str(value)}
    data = replace(config.data, chat_template_kwargs=public)
    changed = ChatTemplate(vocabulary.tokenizer, vocabulary.stop_ids, data).standalone(with_tools)
    return changed or (vocabulary.tokenizer.chat_template if config.model.chat_template else None)


def _write_processor(vocabulary: Vocabulary, folder: Path) -> None:
    assert vocabulary.processor
    with tempfile.TemporaryDirectory() as scratch:
        vocabulary.processor.save(Path(scratch))
        settings = _read(Path(shutil.copy(Path(scratch, "processor_config.json"), folder)))
    # Older readers take these files.
    for part, name in ("image_processor", "preprocessor_config"), ("video_processor", "video_preprocessor_config"):
        if (file := folder / f"{name}.json").exists():
            _update(file, settings.get(part, {}))


def _write_templates(templates: dict[str, str], folder: Path) -> None:
    """Writes the templates into every file that had one, since readers differ in which they prefer."""
    shutil.rmtree(folder / _NAMED_TEMPLATES, ignore_errors=True)
    for name, text in templates.items():
        file = folder / ("chat_template.jinja" if name == "default" else f"{_NAMED_TEMPLATES}/{name}.jinja")
        file.parent.mkdir(exist_ok=True)
        file.write_bytes(text.encode())
    listed = [{"name": name, "template": text} for name, text in templates.items()]
    for file in (folder / f"{name}.json" for name in ("tokenizer_config", "processor_config", "chat_template")):
        if file.exists() and "chat_template" in _read(file):
            _update(file, {"chat_template": templates["default"] if templates.keys() == {"default"} else listed})


def _add_stop_ids(stop_ids: frozenset[int], folder: Path) -> None:
    """Adds the missing ids to the generation config, after its own: transformers pads with the first id."""
    file = folder / "generation_config.json"
    if file.exists():
        settings = _read(file)
    else:
        config = _read(folder / "config.json")
        config = config.get("text_config", {}) | {key: value for key, value in config.items() if value is not None}
        settings = {key: config[key] for key in ("bos_token_id", "eos_token_id", "pad_token_id") if key in config}
    declared = settings.get("eos_token_id")
    listed = [declared] if isinstance(declared, int) else declared or []
    if missing := sorted(stop_ids.difference(listed)):
        _update(file, settings | {"eos_token_id": listed + missing})


def _read(file: Path) -> dict[str, Any]:
    settings: dict[str, Any] = json.loads(file.read_bytes())
    return settings


def _update(file: Path, changes: dict[str, Any]) -> None:
    from rl_controller.models import write_json

    write_json(file, (_read(file) if file.exists() else {}) | changes)
