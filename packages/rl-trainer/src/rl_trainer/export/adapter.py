"""From a peft adapter's folder to a Hugging Face model folder."""

from pathlib import Path

from rl_config import ConfigError, ModelConfig
from rl_trainer.export.folder import Export, files_in
from rl_trainer.run.files import write_folder


def is_adapter(folder: Path) -> bool:
    return (folder / "adapter_config.json").is_file()


def export_adapter(model: ModelConfig, output: Path) -> Export:
    """Merges the adapter that `model.path` names into its base."""
    from rl_engines import write_peft_merged

    try:
        write_folder(output, lambda draft: write_peft_merged(model, draft))
    except OSError as error:
        raise ConfigError(f"Can't write to {output}: {error.strerror}.") from None
    return Export(output, files_in(output))
