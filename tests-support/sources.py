"""Tiny model folders in the forms that models are published in, and what an export of one must keep."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

import tiny

IDS = torch.arange(200)[None] % tiny.VOCAB


def publish(path, folder, kind=AutoModelForCausalLM):
    """A copy in bfloat16 and in shards, with a licence, generation settings and the configuration of transformers 4."""
    folder = Path(shutil.copytree(path, folder, ignore=shutil.ignore_patterns("*.safetensors")))
    kind.from_pretrained(path, dtype=torch.bfloat16).save_pretrained(folder, max_shard_size="12KB")
    config = json.loads((folder / "config.json").read_text())
    config |= {"torch_dtype": config.pop("dtype"), "transformers_version": "4.51.0"}
    if rope := config.pop("rope_parameters", None):
        config |= {name: rope.pop(name) for name in ["partial_rotary_factor"] if name in rope}
        theta, plain = rope.pop("rope_theta"), rope["rope_type"] == "default"
        config |= {"rope_theta": 1e6 if plain else theta, "rope_scaling": None if plain else rope}
    if "num_local_experts" in config and config["model_type"] == "qwen3_moe":
        config["num_experts"] = config.pop("num_local_experts")
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text('{"do_sample": true, "temperature": 0.6, "eos_token_id": 2}')
    (folder / "LICENSE").write_text("The licence.")
    (folder / "tokenizer.model").write_bytes(b"\x00\xff")
    return folder


def change_tensors(folder, change):
    """Replaces the tensors of a model that is in one file."""
    file = Path(folder, "model.safetensors")
    tensors = {key: tensor.clone() for key, tensor in change(load_file(file)).items()}
    save_file(tensors, file, {"format": "pt"})


def tensors(folder):
    """By file and key."""
    files = Path(folder).glob("*.safetensors")
    return {(file.name, key): tensor for file in files for key, tensor in load_file(file).items()}


def files(folder):
    return {str(file.relative_to(folder)) for file in Path(folder).rglob("*") if file.is_file()}


@torch.no_grad()
def logits(folder):
    wrapper = "vision_config" in json.loads(Path(folder, "config.json").read_text())
    kind = AutoModelForImageTextToText if wrapper else AutoModelForCausalLM
    return kind.from_pretrained(folder, dtype=torch.float32)(IDS, use_cache=False).logits


def assert_same_model(source, export, added=()):
    """The same files, tensors and logits, but for the files `added` and the type that the weights load in."""
    source, export = Path(source), Path(export)
    assert files(export) == files(source) | set(added)
    for name in files(source) - {"config.json", "model.safetensors.index.json", *added}:
        assert name.endswith(".safetensors") or (export / name).read_bytes() == (source / name).read_bytes()
    assert _settings(export) == _settings(source)
    torch.testing.assert_close(tensors(export), tensors(source), atol=0, rtol=0, check_dtype=False)
    assert torch.equal(logits(export), logits(source))


def _settings(folder):
    def without_dtype(part):
        return {key: None if key.endswith("dtype") else value for key, value in part.items()}

    return json.loads((folder / "config.json").read_text(), object_hook=without_dtype)
