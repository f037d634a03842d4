"""Tiny random models, and plain transformers as the reference that they are tested against."""

import copy
import functools
import random
import string
import tempfile
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from families import KINDS
from rl_config import ClusterConfig
from rl_controller import Batch
from rl_controller.models import Device
from rl_controller.models.fast_path import kinds, recurrence

PAD, BOS, EOS = 0, 1, 2
TOKENS = ["<pad>", "<s>", "</s>", *string.ascii_lowercase, *string.digits, *" .,:?+=\n"]
VOCAB = len(TOKENS)
TEMPLATE = "<s>{% for m in messages %}{{ m.role[0] }}:{{ m.content }}</s>\n{% endfor %}a:"

_LLAMA = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
FAST = {
    "llama": ("llama", {**_LLAMA, "tie_word_embeddings": True}),
    "qwen2": ("qwen2", _LLAMA),
    "qwen3": ("qwen3", _LLAMA),
    "qwen3-moe": ("qwen3_moe", {**_LLAMA, **_EXPERTS}),
    "gpt2": ("gpt2", {"n_embd": 32, "n_head": 4, "attn_pdrop": 0.5, "resid_pdrop": 0.5, "embd_pdrop": 0.5}),
    "logit-scale": ("granite", {**_LLAMA, "logits_scaling": 2.0}),
    "head-bias": ("phi", _LLAMA),
    "sliding-window": ("mistral", {**_LLAMA, "sliding_window": 16}),
    "softcap": (
        "gemma2",
        {**_LLAMA, "sliding_window": 16, "final_logit_softcapping": 3.0, "attn_logit_softcapping": 0.5},
    ),
}
PLAIN = {
    "own-attention": (
        "gpt_neo",
        {"hidden_size": 32, "num_heads": 4, "attention_types": [[["global", "local"], 1]], "window_size": 16},
    ),
    "alibi": ("bloom", {"hidden_size": 32, "n_head": 4}),
    "recurrent": ("falcon_mamba", {"hidden_size": 32, "state_size": 4}),
}
FAMILIES = {**FAST, **PLAIN}
_LATENT = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 6}
_ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "n_group": 1, "topk_group": 1}
_SCALED = {"rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 64}
_LLAMA3 = {"rope_parameters": {**_SCALED, "rope_type": "llama3", "low_freq_factor": 1.5, "high_freq_factor": 5.0}}
_YARN = {"rope_parameters": {**_SCALED, "rope_type": "yarn"}}
_GROUPED = {**_ROUTED, "first_k_dense_replace": 1, "num_hidden_layers": 3, "routed_scaling_factor": 2.5}
# These matter only where a model is split over ranks, or built anew by another library.
AWKWARD = {
    "five-layers": (
        "llama",
        {**_LLAMA, **_LLAMA3, "num_hidden_layers": 5, "tie_word_embeddings": True, "pad_token_id": 5},
    ),
    "yarn-moe": ("qwen3_moe", {**_LLAMA, **_EXPERTS, **_YARN, "norm_topk_prob": True, "pad_token_id": 5}),
    "odd-heads": ("llama", {**_LLAMA, "hidden_size": 36, "num_attention_heads": 9, "num_key_value_heads": 3}),
    "stored-buffer": (
        "deepseek_v3",
        {**_LLAMA, **_LATENT, **_ROUTED, "head_dim": 4, "num_key_value_heads": 4, "first_k_dense_replace": 1},
    ),
    # YaRN scales its whole heads by one factor, and their rotated parts by another.
    "deepseek": (
        "deepseek_v3",
        {
            **_LLAMA,
            **_LATENT,
            **_GROUPED,
            "head_dim": 4,
            "num_key_value_heads": 4,
            "n_routed_experts": 12,
            "num_experts_per_tok": 3,
            "n_group": 3,
            "topk_group": 2,
            "n_shared_experts": 2,
            "rms_norm_eps": 1e-3,
            "rope_parameters": {**_SCALED, "rope_type": "yarn", "mscale": 1.5, "mscale_all_dim": 0.7},
        },
    ),
    "glm": (
        "glm4_moe",
        {
            **_LLAMA,
            **_GROUPED,
            **_YARN,
            "n_routed_experts": 8,
            "n_group": 2,
            "attention_bias": True,
            "use_qk_norm": True,
        },
    ),
}

_HOME = tempfile.TemporaryDirectory(prefix="rl-tiny-")


def tokenizer():
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(TOKENS)}, merges=[]))
    core.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


def save_model(folder, family="llama", **changes):
    kind, sizes = (FAMILIES | AWKWARD | KINDS).get(family, (family, _LLAMA))
    ids = {"pad_token_id": None, "bos_token_id": BOS, "eos_token_id": EOS}
    # Large weights make the output depend strongly on the context, so that attending wrongly shows.
    shared = {"vocab_size": VOCAB, "num_hidden_layers": 2, "max_position_embeddings": 256, "initializer_range": 0.2}
    settings = {**shared, **ids, **sizes, **changes}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **copy.deepcopy(settings)))
    for name, weight in [*model.named_parameters(), *model.named_buffers()]:
        if name.endswith("bias") and weight.is_floating_point():
            torch.nn.init.normal_(weight, std=0.1)
        elif name.endswith("norm.weight") and family in KINDS:
            weight.data += 0.1 * torch.randn_like(weight)
        elif name.endswith("A_log") and family in KINDS:
            torch.nn.init.uniform_(weight, -4, 0)  # Recurrent states that fade slowly, so that a wrong one shows.
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


@functools.cache
def model_path(family="llama"):
    """A folder that all tests of this process share. Don't change it."""
    return save_model(Path(_HOME.name, family), family)


def device(memory_gib=None):
    """A GPU where there is one, so that the same tests cover it."""
    return Device.select(ClusterConfig(device_memory_gib=memory_gib))


def reference(path):
    model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32, attn_implementation="eager").eval()
    if torch.cuda.is_available():
        # It stays on the CPU, where transformers 5.17 would call fla-core's kernels all the same.
        for part in kinds.recurrent_modules([model]):
            recurrence.wrap_functions(part)
    return model


def distributions(model, prompt, response, temperature=1.0):
    """Log-probs over the vocabulary at each response token, from one unpadded sequence."""
    logits = model(torch.tensor([[*prompt, *response]]), use_cache=False).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)


def logprobs(model, prompt, response, temperature=1.0):
    return distributions(model, prompt, response, temperature)[range(len(response)), list(response)]


def random_ids(rng: random.Random, shortest, longest):
    return [rng.randrange(VOCAB) for _ in range(rng.randint(shortest, longest))]


def uneven_batch(seed):
    """Shuffled groups of unequal size, with a repeated row, one-token rows and masked tokens."""
    rng = random.Random(seed)
    prompts = [random_ids(rng, n, n) for n in (1, 9, 9, 23)]
    rows = [(p, random_ids(rng, 2, 21)) for p, size in zip(prompts, (2, 1, 3, 4), strict=True) for _ in range(size)]
    rows += [rows[-1], (prompts[1], [EOS])]
    rng.shuffle(rows)
    return weighted_batch(rows, rng)


def weighted_batch(rows, rng: random.Random):
    """(prompt, response) pairs, with a random mask and a random `weight` for each response token."""
    return Batch.from_dict(
        {
            "prompt_ids": [prompt for prompt, _ in rows],
            "response_ids": [response for _, response in rows],
            "loss_mask": [[rng.random() < 0.8 for _ in response] for _, response in rows],
            "weight": [[rng.gauss(0, 1) for _ in response] for _, response in rows],
        }
    )
