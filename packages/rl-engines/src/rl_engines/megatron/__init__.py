"""The `megatron` backend. Importing it registers its engines; only building one imports Megatron-Core."""

from rl_engines.megatron.engine import MegatronEngine, MegatronValueEngine

__all__ = ["MegatronEngine", "MegatronValueEngine"]
