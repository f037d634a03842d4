"""`rl preview`."""

import sys
from statistics import fmean

from rl_config import load_config
from rl_trainer.commands.common import ConfigFile, Json, Overrides
from rl_trainer.data.rendering import load_prompts
from rl_trainer.run import display
from rl_trainer.run.files import json_line


def preview(config_file: ConfigFile, overrides: Overrides = None, json: Json = False) -> None:
    """Show training rows as the model will see them.

    It shows the first three; with --json, every row that is kept.
    """
    prompts = load_prompts(load_config(config_file, overrides or []))
    if json:
        for prompt in prompts:
            row = {"prompt": prompt.prompt, "answer": prompt.example.answer, "text": prompt.text}
            sys.stdout.write(json_line({**row, "tokens": len(prompt.ids)}))
        return
    for prompt in prompts[:3]:
        display.show(f"--- {prompt.example.origin}: {len(prompt.ids)} tokens\n{prompt.text}")
        if prompt.example.answer is None:
            display.show(
                "--- no answer. A reward can read any column; to see one here and in reports, set data.answer_key.\n"
            )
        else:
            display.show(f"--- answer: {display.excerpt(repr(prompt.example.answer))}\n")
    lengths = [len(prompt.ids) for prompt in prompts]
    display.show(f"{len(prompts)} prompts of {min(lengths)} to {max(lengths)} tokens, {fmean(lengths):.0f} on average.")
