"""The script that runs, inside a sandbox, one of reasoning-gym's scorers that evaluate the answer as Python.

stdin is a JSON object of `token`, `module`, `task`, `settings`, `entry` and `answer`. stdout gets lines that begin with
the token: `started`, and then the score.
"""

import ast
import importlib
import importlib.util
import json
import sys


def main() -> None:
    job = json.load(sys.stdin)
    # Their `__init__` would import every task, and matplotlib, which takes seconds.
    for package in ("reasoning_gym", job["module"].rpartition(".")[0]):
        if not (spec := importlib.util.find_spec(package)):
            sys.exit("reasoning-gym isn't installed in the sandbox.")
        sys.modules[package] = importlib.util.module_from_spec(spec)
    # Its scorer calls `eval` to read a list. An answer that is a program could set its own score.
    vars(importlib.import_module(job["module"]))["eval"] = ast.literal_eval
    dataset = importlib.import_module("reasoning_gym.factory").create_dataset(job["task"], **job["settings"])
    print(job["token"], "started", flush=True)
    score = float(dataset.score_answer(job["answer"], job["entry"]))
    print(f"\n{job['token']}", score, flush=True)


if __name__ == "__main__":
    main()
