"""Servers on loopback, and runs of a model that has only a few things to say, for tests of environment libraries."""

import contextlib
import socket
import statistics
import threading

import torch
import uvicorn
from tokenizers import Tokenizer, decoders, models
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from episodes import HERMES, eventually
from rl_config import load_config
from rl_trainer import train


@contextlib.contextmanager
def reserved_port():
    """A socket that refuses connections until something serves on it, and its URL."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved, f"http://127.0.0.1:{reserved.getsockname()[1]}"


@contextlib.contextmanager
def serving(app):
    """Gives the URL of an ASGI app. `stop` ends it early, and drops its connections."""
    server = uvicorn.Server(uvicorn.Config(app, log_level="critical", timeout_graceful_shutdown=0.1))
    with reserved_port() as (reserved, url):
        thread = threading.Thread(target=server.run, args=([reserved],), daemon=True)

        def stop():
            server.should_exit = True
            thread.join()

        thread.start()
        try:
            eventually(lambda: server.started)
            yield url, stop
        finally:
            stop()


def train_on(folder, phrases, steps, *, data, rollout, functions=(), **arguments):
    """Trains a random model, each of whose tokens but the end of a turn is `a` or one of `phrases`, which end it."""
    tokens = ["</s>", "a", *phrases]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges=[], unk_token="a"))
    core.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, chat_template=HERMES, eos_token="</s>")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = LlamaConfig(vocab_size=len(tokens), bos_token_id=None, eos_token_id=0, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    settings = {
        "model": {"path": str(folder / "model"), "dtype": "float32"},
        "data": data,
        "reward": {"workers": 1, "functions": list(functions)},
        "rollout": {"samples_per_prompt": 8, "max_new_tokens": 64, "stop": phrases} | rollout,
        "actor": {"optimizer": {"lr": 1e-2}},
        "cluster": {"device": "cpu"},
        "trainer": {"steps": steps, "prompts_per_step": 1, "output_dir": str(folder / "run")},
    }
    return train(load_config(settings), **arguments)


def first_and_last_rewards(history, steps=3):
    rewards = [line["reward/mean"] for line in history if "reward/mean" in line]
    return statistics.fmean(rewards[:steps]), statistics.fmean(rewards[-steps:])
