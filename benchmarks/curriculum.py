"""How many samples `adaptive` and the plain order need, on a set where four prompts in five are already solved.

python benchmarks/curriculum.py [--seeds N] [key=value ...]

A small random model is first taught 80 of 100 made-up facts. On the other 20 it guesses. GRPO then trains on all 100
until 95 are answered right, so forgetting counts too. It counts samples, so a busy machine gives the same figures.
They differ severalfold between seeds, so a few seeds show little.
"""

import argparse
import itertools
import json
import random
import string
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from rl_config import load_config
from rl_trainer import train

PROMPTS, KNOWN, TARGET = 100, 80, 0.95
ANSWERS = "01234"
TOKENS = ["</s>", *string.ascii_lowercase, *ANSWERS]
SETTINGS = {
    "model": {"dtype": "float32"},
    "reward": {"workers": 1},
    "rollout": {"samples_per_prompt": 8, "max_new_tokens": 1},
    "actor": {"optimizer": {"lr": 3e-4}},
    "cluster": {"device": "cpu"},
    "trainer": {"steps": 300, "prompts_per_step": 8, "eval_every": 2},
}


def make_task(folder: Path, seed: int) -> list[dict[str, Any]]:
    """Saves a model that knows the answers of the first `KNOWN` rows, and returns the rows."""
    rng = random.Random(seed)
    words = rng.sample(["".join(word) for word in itertools.product(string.ascii_lowercase, repeat=3)], PROMPTS)
    rows = [{"prompt": word, "answer": rng.choice(ANSWERS), "known": n < KNOWN} for n, word in enumerate(words)]
    targets = torch.zeros(PROMPTS, len(TOKENS))
    for target, row in zip(targets, rows, strict=True):
        allowed = [TOKENS.index(answer) for answer in (row["answer"] if row["known"] else ANSWERS)]
        target[allowed] = 1 / len(allowed)

    torch.manual_seed(seed)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(TOKENS), bos_token_id=None, eos_token_id=0, **sizes))
    ids = torch.tensor([[TOKENS.index(letter) for letter in word] for word in words])
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    for _ in range(200):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(ids).logits[:, -1], targets).backward()
        optimizer.step()
    model.save_pretrained(folder)
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(TOKENS)}, merges=[]))
    core.decoder = decoders.Fuse()
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>").save_pretrained(folder)
    return rows


def is_right(completions: list[str], answer: list[str], **_: Any) -> list[bool]:
    return [text == wanted for text, wanted in zip(completions, answer, strict=True)]


def measure(model: Path, rows: list[dict[str, Any]], run: Path, overrides: list[str]) -> dict[str, Any]:
    """Trains until the validation reward reaches `TARGET`, or the steps run out."""
    config = load_config(SETTINGS, [f"model.path={model}", f"trainer.output_dir={run}", *overrides])
    history = train(
        config,
        train_rows=rows,
        val_rows=rows,
        rewards=is_right,
        callbacks=lambda step, metrics: metrics.get("val/reward", 0) >= TARGET,
    )
    unknown = {row["prompt"] for row in rows if not row["known"]}
    drawn = [
        json.loads(line)["prompt"] for file in (run / "samples").iterdir() for line in file.read_text().splitlines()
    ]
    return {
        "first_reward": history[0]["val/reward"],
        "reached": history[-1]["val/reward"] >= TARGET,
        "samples": len(drawn),
        "share_on_unsolved": round(sum(prompt in unknown for prompt in drawn) / len(drawn), 3),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()
    results: dict[str, list[dict[str, Any]]] = {"null": [], "adaptive": []}
    with tempfile.TemporaryDirectory() as temporary:
        for seed in range(arguments.seeds):
            rows = make_task(model := Path(temporary, f"model-{seed}"), seed)
            for curriculum, runs in results.items():
                overrides = [f"trainer.seed={seed}", f"data.curriculum={curriculum}", *arguments.overrides]
                result = measure(model, rows, Path(temporary, f"{curriculum}-{seed}"), overrides)
                runs.append(result)
                print(json.dumps({"seed": seed, "curriculum": curriculum, **result}), flush=True)
    for curriculum, runs in results.items():
        medians = {f"median_{key}": median(run[key] for run in runs) for key in ("samples", "share_on_unsolved")}
        print(json.dumps({"curriculum": curriculum, "reached": sum(run["reached"] for run in runs), **medians}))


if __name__ == "__main__":
    main()
