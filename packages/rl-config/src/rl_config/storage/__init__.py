"""Settings as text: YAML, plain trees, and the form without secrets that a run folder keeps."""

from rl_config.storage.stored import Unresolved, is_unresolved, stored_tree, without_secrets
from rl_config.storage.syntax import dump, escape, read_file, read_value
from rl_config.storage.trees import to_tree

__all__ = [
    "Unresolved",
    "dump",
    "escape",
    "is_unresolved",
    "read_file",
    "read_value",
    "stored_tree",
    "to_tree",
    "without_secrets",
]
