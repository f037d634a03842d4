"""Makes a model folder, for as long as it is needed, of a checkpoint or an adapter."""

import contextlib
import json
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from rl_config import Config, ConfigError, ModelConfig
from rl_trainer.export.checkpoint import export_checkpoint
from rl_trainer.run.checkpoints import run_of


@contextlib.contextmanager
def loadable(config: Config) -> Iterator[None]:
    """Inside, `model.path` is a model folder even if it was a run folder, a checkpoint or a peft adapter's folder."""
    given = config.model.path
    path = Path(given or "")
    is_adapter = (path / "adapter_config.json").is_file()
    if not path.is_absolute() or (path / "config.json").exists() or not (is_adapter or run_of(path)):
        yield
        return
    with contextlib.ExitStack() as stack:
        if is_adapter and path.name == "adapter" and (path.parent / "config.json").is_file():
            folder = path.parent  # A LoRA result, in which the adapter is merged already.
        else:
            folder = stack.enter_context(_scratch(config.trainer.output_dir)) / "model"
            if is_adapter:
                _merge(config.model, path, folder)
            else:
                export_checkpoint(path, output=folder)
        config.model.path = str(folder)
        try:
            yield
        finally:
            config.model.path = given


@contextlib.contextmanager
def _scratch(output_dir: str | None) -> Iterator[Path]:
    """In the run folder, which workers on other nodes see too, or else in the nearest folder above that exists."""
    places = [Path(output_dir), *Path(output_dir).parents] if output_dir else []
    parent = next((place for place in places if place.is_dir()), None)
    try:
        scratch = tempfile.TemporaryDirectory(prefix=".model-", dir=parent)
    except OSError as error:
        raise ConfigError(f"trainer.output_dir: can't write the model to {parent}: {error.strerror}.") from None
    with scratch as name:
        yield Path(name)


def _merge(model: ModelConfig, adapter: Path, folder: Path) -> None:
    from rl_controller.models import TOKENIZER_PATTERNS, matches
    from rl_engines import write_peft_merged

    try:
        settings = json.loads((adapter / "adapter_config.json").read_bytes())
    except ValueError as error:
        raise ConfigError(f"model.path: {adapter / 'adapter_config.json'} is not JSON: {error}.") from None
    if not (base := settings.get("base_model_name_or_path")):
        raise ConfigError(f"model.path: {adapter / 'adapter_config.json'} has no base_model_name_or_path.")
    write_peft_merged(replace(model, path=base, revision=settings.get("revision")), adapter, folder)
    if (adapter / "tokenizer_config.json").is_file():
        for file in [file for file in folder.iterdir() if matches(file.name, TOKENIZER_PATTERNS)]:
            file.unlink()
        for file in [file for file in adapter.iterdir() if matches(file.name, TOKENIZER_PATTERNS)]:
            shutil.copyfile(file, folder / file.name)
