"""Turns a verl command line into our settings."""

from rl_trainer.commands.from_verl.conversion import convert

__all__ = ["convert"]
