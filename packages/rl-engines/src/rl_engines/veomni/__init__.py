"""The `veomni` backend. Importing it registers the engines; VeOmni itself is imported when one is built."""

from rl_engines.veomni.engine import VeOmniEngine, VeOmniValueEngine

__all__ = ["VeOmniEngine", "VeOmniValueEngine"]
