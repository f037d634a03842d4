"""Works out the command lines of a Bash script. It starts no program and touches no file."""

from rl_trainer.commands.from_verl.shell.gaps import Gaps, known
from rl_trainer.commands.from_verl.shell.interpreter import Reading, read_script

__all__ = ["Gaps", "Reading", "known", "read_script"]
