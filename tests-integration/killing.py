"""Kills a run again and again, and starts it anew each time. Each start is a fork, which spares importing torch.

python killing.py PROJECT KILLS
"""

import importlib
import os
import random
import signal
import sys
import threading
from pathlib import Path

import transformers

from rl_config import load_config
from rl_trainer import train

for module in ("rl_trainer.session.driver", "torch._dynamo"):
    importlib.import_module(module)
_ = transformers.LlamaForCausalLM, transformers.AutoTokenizer
WRITES = ("open", "os.rename", "os.mkdir", "os.remove", "os.rmdir")


def attempt(config, rng):
    """With `rng` it dies at one of its next changes to the run folder, or a moment after. Returns that change."""
    left, delay = rng.randint(12, 75) if rng else -1, rng and rng.choice([0, 0, 0, rng.random() / 20])
    reading, writing = os.pipe()
    if child := os.fork():
        os.close(writing)
        with open(reading) as pipe:
            last = pipe.read()
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == (-signal.SIGKILL if last else 0)
        return last

    def watch(event, arguments):
        nonlocal left
        if event in WRITES and config.trainer.output_dir in str(arguments[0]) and not (left := left - 1):
            os.write(writing, f"{event} {arguments[0]}".encode())
            threading.Timer(delay, os.kill, [os.getpid(), signal.SIGKILL]).start() if delay else os.kill(os.getpid(), 9)

    sys.addaudithook(watch)
    try:
        train(config)
        os._exit(0)
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__)
        os._exit(1)


project, rng = Path(sys.argv[1]), random.Random(0)
settings = ["trainer={steps: 40, save_every: 2, eval_every: 3}", "algorithm.kl_coef=0.1", "rollout.max_new_tokens=4"]
attempt(load_config(project / "config.yaml", [*settings, f"trainer.output_dir={project}/unbroken"]), None)
for _ in range(int(sys.argv[2])):
    print(attempt(load_config(project / "config.yaml", settings), rng), flush=True)
attempt(load_config(project / "config.yaml", settings), None)
