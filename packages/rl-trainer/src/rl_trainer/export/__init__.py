"""From a run's weights to a Hugging Face model folder, and from there to the hub."""

from rl_trainer.export.checkpoint import export_checkpoint
from rl_trainer.export.folder import Export, save_model
from rl_trainer.export.loading import loadable

__all__ = ["Export", "export_checkpoint", "loadable", "save_model"]
