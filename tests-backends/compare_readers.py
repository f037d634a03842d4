"""Exports tiny Llama and Qwen models after a step at a rate of 0, and compares each with its source in other readers.

    python tests-backends/compare_readers.py OLD

It needs every extra. OLD is a folder that holds transformers 4.57, as docs/export.md installs it.
"""

import hashlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

FAMILIES = ("llama", "five-layers", "qwen2", "qwen3", "qwen3-moe")
IDS = [3 + index % 40 for index in range(200)]
LOOPBACK = {
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}


def write_exports(root):
    sys.path.append(str(Path(__file__).parents[1] / "tests-support"))
    import sources
    import tiny
    from engine_contract import LANGUAGE, Layout, backward
    from rl_config import LoraConfig

    for family in FAMILIES:
        # vLLM's attention on a CPU takes no smaller heads.
        path = tiny.save_model(root / "unpublished" / family, family, head_dim=32, hidden_size=128)
        source = sources.publish(path, root / family / "source")
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", "additional_special_tokens": ["<s>"]}
        (source / "tokenizer_config.json").write_text(json.dumps(settings))
    for backend in ("fsdp", "megatron", "veomni"):

        def export(backend=backend):
            for family in FAMILIES:
                for rank in [0] if backend == "megatron" else [0, 2]:
                    layout = Layout(backend, 1, folder=str(root / family / "source"))
                    backward(engine := layout.engine(LANGUAGE, lora=LoraConfig(rank=rank)), LANGUAGE, 1)
                    engine.optimizer_step(lr=0)
                    engine.export(root / family / f"{backend}-{'lora' if rank else 'whole'}")

        Layout(backend, 1).run(export)


def in_transformers(folder):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    assert AutoTokenizer.from_pretrained(folder).encode("abc") == [3, 4, 5]
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(torch.tensor([IDS])).logits.detach()


def in_vllm(folder):
    """Log-probs of the whole vocabulary after every twentieth token."""
    import torch
    from vllm import LLM, SamplingParams

    sizes = {"max_model_len": 256, "kv_cache_memory_bytes": 2**24, "gpu_memory_utilization": 0.01, "max_logprobs": -1}
    options = {"skip_tokenizer_init": True, "enforce_eager": True, "distributed_executor_backend": "uni"}
    model = LLM(str(folder), dtype="float32", **sizes, **options)
    asked = SamplingParams(max_tokens=1, logprobs=-1, detokenize=False)
    prompts = [{"prompt_token_ids": IDS[:length]} for length in range(20, len(IDS) + 1, 20)]
    places = [result.outputs[0].logprobs[0] for result in model.generate(prompts, asked, use_tqdm=False)]
    return torch.tensor([[place[token].logprob for token in sorted(place)] for place in places])


def content(folder):
    """Equal for two folders with the same configuration and tensors."""
    import torch
    from safetensors.torch import load_file

    checksum = hashlib.sha256((folder / "config.json").read_bytes())
    for file in sorted(folder.glob("*.safetensors")):
        for key, tensor in sorted(load_file(file).items()):
            checksum.update(f"{file.name} {key} {tensor.dtype}".encode() + tensor.view(torch.uint8).numpy().tobytes())
    return checksum.digest()


def compare(root, reader):
    read, library = (in_vllm, __import__("vllm")) if reader == "vllm" else (in_transformers, __import__("transformers"))
    worst = 0.0
    for family in FAMILIES:
        wanted, exports = read(root / family / "source"), sorted((root / family).glob("*-*"))
        distinct = {content(folder): folder for folder in exports}
        gap = max((read(folder) - wanted).abs().max().item() for folder in distinct.values())
        print(f"{reader} {library.__version__}, {family}: {len(exports)} exports, largest difference {gap:g}")
        worst = max(worst, gap)
    return worst > 0


def main(old):
    with tempfile.TemporaryDirectory() as root:
        os.environ.update(LOOPBACK)
        write_exports(Path(root))
        readers = [("transformers", {}), ("transformers", {"PYTHONPATH": old}), ("vllm", {})]
        runs = [subprocess.run([sys.executable, __file__, root, name], env=os.environ | own) for name, own in readers]
    return any(run.returncode for run in runs)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]) if len(sys.argv) == 2 else compare(Path(sys.argv[1]), sys.argv[2]))
