"""Makes a model folder, for as long as it is needed, of a checkpoint or an adapter."""

import contextlib
import logging
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from rl_config import Config, ConfigError
from rl_trainer.export.adapter import export_adapter, is_adapter
from rl_trainer.export.checkpoint import export_checkpoint
from rl_trainer.run.checkpoints import run_of

log = logging.getLogger(__name__)


@contextlib.contextmanager
def loadable(config: Config) -> Iterator[None]:
    """Inside, `model.path` is a model folder even if it was a run folder, a checkpoint or a peft adapter's folder.

    In 4 bits an adapter stays a folder of its own, since they would round its update away.
    """
    given = config.model
    with contextlib.ExitStack() as stack:
        config.model = replace(given, path=_model_folder(config, stack))
        try:
            if given.quantization and config.model.path:
                from rl_controller.models import is_merged

                if is_merged(config.model):
                    log.warning("A model has a merged adapter, which 4 bits would round away, so it isn't quantized.")
                    config.model.quantization = None
            yield
        finally:
            config.model = given


def _model_folder(config: Config, stack: contextlib.ExitStack) -> str | None:
    path = Path(config.model.path or "")
    if not path.is_absolute() or (path / "config.json").exists():
        return config.model.path
    if is_adapter(path) and not config.model.quantization:
        if path.name == "adapter" and (path.parent / "config.json").is_file():
            return str(path.parent)  # A LoRA result, in which the adapter is merged already.
        folder = stack.enter_context(_scratch(config.trainer.output_dir)) / "model"
        return str(export_adapter(config.model, folder).folder)
    if run_of(path):
        folder = stack.enter_context(_scratch(config.trainer.output_dir)) / "model"
        return str(export_checkpoint(path, output=folder).folder)
    return config.model.path


@contextlib.contextmanager
def _scratch(output_dir: str | None) -> Iterator[Path]:
    """A temporary folder in the run folder, which other nodes see too, or in its nearest parent that exists."""
    places = [Path(output_dir), *Path(output_dir).parents] if output_dir else []
    parent = next((place for place in places if place.is_dir()), None)
    try:
        scratch = tempfile.TemporaryDirectory(prefix=".model-", dir=parent)
    except OSError as error:
        raise ConfigError(f"trainer.output_dir: can't write the model to {parent}: {error.strerror}.") from None
    with scratch as name:
        yield Path(name)
