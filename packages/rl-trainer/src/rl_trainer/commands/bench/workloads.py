"""Model shapes and GRPO workloads, made of random weights and random words, so that nothing is downloaded.

A random model almost never stops, so nearly every response has its full length.
"""

from __future__ import annotations

import random
from dataclasses import dataclass
from itertools import count, islice, product
from pathlib import Path
from string import ascii_lowercase
from typing import TYPE_CHECKING, Any

from rl_trainer.planning.floors import StepSize

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedConfig

REWARD_FILE = Path(__file__).with_name("variety.py")
_BYTE_OF_SPACE = "Ġ"
_SINGLE = ["<unk>", "<s>", "</s>", _BYTE_OF_SPACE, *ascii_lowercase]


@dataclass(frozen=True)
class Shape:
    family: str
    vocabulary: int
    tied: bool
    hidden: int
    mlp: int
    layers: int
    heads: int
    key_heads: int
    head_size: int

    def config(self) -> PreTrainedConfig:
        from transformers import AutoConfig

        config: PreTrainedConfig = AutoConfig.for_model(
            self.family,
            vocab_size=self.vocabulary,
            tie_word_embeddings=self.tied,
            hidden_size=self.hidden,
            intermediate_size=self.mlp,
            num_hidden_layers=self.layers,
            num_attention_heads=self.heads,
            num_key_value_heads=self.key_heads,
            head_dim=self.head_size,
            max_position_embeddings=32768,
            bos_token_id=1,
            eos_token_id=2,
            pad_token_id=2,
        )
        return config


# Those of SmolLM2, Qwen2.5 and Qwen3.
SHAPES = {
    "tiny": Shape("qwen2", 49152, True, 128, 256, 2, 4, 2, 32),
    "135M": Shape("llama", 49152, True, 576, 1536, 30, 9, 3, 64),
    "0.5B": Shape("qwen2", 151936, True, 896, 4864, 24, 14, 2, 64),
    "1.5B": Shape("qwen2", 151936, True, 1536, 8960, 28, 12, 2, 128),
    "4B": Shape("qwen3", 151936, True, 2560, 9728, 36, 32, 8, 128),
    "8B": Shape("qwen3", 151936, False, 4096, 12288, 36, 32, 8, 128),
}


@dataclass(frozen=True)
class Workload(StepSize):
    """`prompt_tokens` is the mean. Prompts are up to a fifth shorter or longer."""

    def settings(self, model: Path, data: Path, steps: int) -> dict[str, Any]:
        """The config of a run. All that isn't part of the workload is left at its default."""
        return {
            "model": {"path": str(model)},
            "data": {"train": str(data), "shuffle": False, "max_prompt_tokens": self.prompt_tokens * 6 // 5},
            "reward": {"functions": f"{REWARD_FILE}:variety"},
            "rollout": {"samples_per_prompt": self.samples, "max_new_tokens": self.new_tokens},
            "trainer": {"steps": steps, "prompts_per_step": self.prompts, "output_dir": str(data.with_name("run"))},
        }

    def rows(self, shape: Shape, steps: int) -> list[dict[str, str]]:
        """Each step's prompts have new lengths, as real ones do, and the same mean."""
        rng, words, spread = random.Random(0), _words(shape), self.prompt_tokens // 5
        lengths = []
        for _ in range(steps):
            offsets = [rng.randint(0, spread) for _ in range(self.prompts // 2)]
            lengths += [self.prompt_tokens + sign * offset for offset in offsets for sign in (1, -1)]
            if self.prompts % 2:
                lengths.append(self.prompt_tokens)
        return [{"prompt": "".join(rng.choices(words, k=length))} for length in lengths]


# Prompts are as long as a GSM8K question in a chat template, alone or after one, three or ten worked examples.
WORKLOADS = {
    "smoke": Workload(prompts=2, samples=4, prompt_tokens=290, new_tokens=8),
    "short": Workload(prompts=4, samples=8, prompt_tokens=93, new_tokens=128),
    "long": Workload(prompts=2, samples=8, prompt_tokens=700, new_tokens=64),
    "gsm8k": Workload(prompts=64, samples=8, prompt_tokens=93, new_tokens=256),
    "context": Workload(prompts=8, samples=16, prompt_tokens=2100, new_tokens=256),
    "reasoning": Workload(prompts=16, samples=8, prompt_tokens=93, new_tokens=2048),
}
FOR_CPUS, FOR_GPUS = ["short", "long"], ["gsm8k", "context", "reasoning"]


def save_model(shape: Shape, folder: Path, place: torch.device) -> None:
    """A model folder with random weights, which are drawn on `place`, and a tokenizer that has a word for each id."""
    import torch
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

    torch.manual_seed(0)
    with place:
        model = AutoModelForCausalLM.from_config(shape.config(), dtype=torch.bfloat16)
    model.save_pretrained(folder)
    # Byte-level pairs, since transformers builds a Qwen's tokenizer as such whatever the files say.
    words = [word.replace(" ", _BYTE_OF_SPACE) for word in _words(shape)]
    ids = {token: id for id, token in enumerate(_SINGLE + words)}
    core = Tokenizer(models.BPE(ids, merges=[(word[:-1], word[-1]) for word in words]))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    PreTrainedTokenizerFast(tokenizer_object=core, **special).save_pretrained(folder)


def _words(shape: Shape) -> list[str]:
    """A space and some letters each. Every word is an earlier one with one more letter, and so is one token."""
    words = (" " + "".join(word) for length in count(1) for word in product(ascii_lowercase, repeat=length))
    return list(islice(words, shape.vocabulary - len(_SINGLE)))
