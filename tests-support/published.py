"""Tiny model folders as today's models are published: in wrappers, in FP8 or MXFP4, and as adapters."""

import json
import shutil
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

import families
import sources
import tiny

_TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_TOWER = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 32}
_PATCHES = {"image_size": 28, "patch_size": 14}
_LLAMA4_TOWER = {"intermediate_size": 32, "vision_output_dim": 8, "projector_input_dim": 8, "projector_output_dim": 8}
# The text model, and the wrapper's own settings.
WRAPPERS = {
    "qwen3_5": (families.KINDS["qwen3.5"], {"vision_config": _QWEN_TOWER}),
    "qwen3_5_moe": (families.KINDS["qwen3.5-moe"], {"vision_config": _QWEN_TOWER}),
    "gemma3": (families.KINDS["gemma3"], {"vision_config": _TOWER | _PATCHES, "mm_tokens_per_image": 4}),
    "gemma4": (
        families.KINDS["gemma4"],
        {"vision_config": _TOWER | {"num_key_value_heads": 2, "head_dim": 4, "position_embedding_size": 4}},
    ),
    "mistral3": (
        ("ministral3", tiny.FAST["qwen3"][1]),
        {"vision_config": _TOWER | _PATCHES | {"model_type": "pixtral", "head_dim": 4}, "image_token_index": 99},
    ),
    "llama4": (families.KINDS["llama4"], {"vision_config": _TOWER | _PATCHES | _LLAMA4_TOWER}),
}
# The values of MXFP4's 4 bits.
_FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6])


def save_wrapper(folder, family, **changes):
    """In bfloat16, so that an export that passes the tower through float32 shows."""
    (text_type, sizes), settings = WRAPPERS[family]
    text = {"vocab_size": tiny.VOCAB, "num_hidden_layers": 2, "initializer_range": 0.2, "max_position_embeddings": 256}
    text |= {"model_type": text_type, "pad_token_id": tiny.PAD, "eos_token_id": tiny.EOS, **sizes, **changes}
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, text_config=text, **settings)
    AutoModelForImageTextToText.from_config(config).to(torch.bfloat16).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


def change_config(folder, name="config.json", **changes):
    file = Path(folder, name)
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def save_fp8(plain, folder, block=(20, 20), suffix="_scale_inv", method="fp8", **settings):
    """Writes `plain` in FP8 to `folder`, and rounds `plain` to the same values. No block: one scale for a matrix."""
    shutil.copytree(plain, folder)
    rounded = {}

    def quantize(tensors):
        for key in [key for key in tensors if key.endswith("proj.weight") and tensors[key].ndim == 2]:
            weight = tensors[key].float()
            rows, columns = block or weight.shape
            places = torch.arange(weight.shape[0])[:, None] // rows, torch.arange(weight.shape[1]) // columns
            scales = (1 + torch.rand(places[0].max() + 1, places[1].max() + 1)) / 256
            tensors[key] = (weight / scales[places]).to(torch.float8_e4m3fn)
            tensors[key + suffix] = scales if block else scales.squeeze()
            tensors[key.removesuffix("weight") + "activation_scale"] = torch.ones(())
            rounded[key] = tensors[key].float() * scales[places]
        return tensors

    sources.change_tensors(folder, quantize)
    sources.change_tensors(plain, lambda tensors: tensors | rounded)
    change_config(folder, quantization_config={"quant_method": method, "weight_block_size": block, **settings})
    return str(folder)


def save_mxfp4(plain, folder, **changes):
    """Writes gpt-oss with MXFP4 experts to `folder`, and with the same values unquantized to `plain`."""
    shutil.copytree(tiny.save_model(plain, "gpt-oss", **{"intermediate_size": 64, **changes}), folder)
    values = {}

    def quantize(tensors):
        for key in [key for key in tensors if key.endswith("_proj")]:
            experts, inputs, outputs = tensors.pop(key).shape
            codes = torch.randint(16, (experts, outputs, inputs // 32, 32), dtype=torch.uint8)
            powers = torch.randint(-6, -3, codes.shape[:-1])
            tensors[f"{key}_blocks"] = codes[..., ::2] | codes[..., 1::2] << 4
            tensors[f"{key}_scales"] = (powers + 127).to(torch.uint8)
            values[key] = (_FP4[codes.long()] * 2.0 ** powers[..., None]).flatten(2).mT.contiguous()
        return tensors

    sources.change_tensors(folder, quantize)
    sources.change_tensors(plain, lambda tensors: tensors | values)
    change_config(folder, quantization_config={"quant_method": "mxfp4"})
    return str(folder)


def save_adapter(base, folder, kind=None, **settings):
    """Writes a random peft adapter for `base`, and returns peft's model."""
    import peft

    model = kind.from_pretrained(base, dtype=torch.float32) if kind else tiny.reference(str(base))
    settings = {"r": 2, "lora_alpha": 3, "target_modules": ["q_proj"], "init_lora_weights": False, **settings}
    torch.manual_seed(0)
    adapted = peft.get_peft_model(model, peft.LoraConfig(**settings)).eval()
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted
