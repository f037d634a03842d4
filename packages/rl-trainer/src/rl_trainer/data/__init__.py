"""From data files to token ids. Importing this loads nothing heavy, so that bad data is reported at once."""

from rl_trainer.data.examples import Example, to_examples
from rl_trainer.data.prompts import Prompt, tokenize
from rl_trainer.data.rows import Row, read_rows

__all__ = ["Example", "Prompt", "Row", "read_rows", "to_examples", "tokenize"]
