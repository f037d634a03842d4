"""Rows that hold their own responses, for SFT and DPO. Importing this loads nothing heavy."""

from rl_trainer.data.written.reading import WrittenExample, read_written
from rl_trainer.data.written.rows import WrittenRow, WrittenSequence, tokenize_written, written_batch

__all__ = ["WrittenExample", "WrittenRow", "WrittenSequence", "read_written", "tokenize_written", "written_batch"]
