"""Vision-language models: their towers, and the processing of pictures."""

from rl_controller.models.vision.tower import FAMILIES, Tower, language_model, patch_count, sees

__all__ = ["FAMILIES", "Tower", "language_model", "patch_count", "sees"]
