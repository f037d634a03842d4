"""Tiny random vision-language models, prompts with pictures, and plain transformers as the reference."""

import functools
import random
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

import tiny
from rl_config import ModelConfig
from rl_controller import Batch
from rl_controller.models.vision.processor import Processor

_QWEN_TOKENS = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
_IDEFICS_TOKENS = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
IMAGE, VIDEO, START, END = range(tiny.VOCAB, tiny.VOCAB + 4)
VOCAB = tiny.VOCAB + 4

_QWEN_CONTENT = (
    "{% if m.content is string %}{{ m.content }}{% else %}{% for b in m.content %}{% if b.type == 'text' %}{{ b.text }}"
    "{% else %}<|vision_start|><|{{ b.type }}_pad|><|vision_end|>{% endif %}{% endfor %}{% endif %}"
)
# It reads only lists of blocks.
_IDEFICS_CONTENT = "{% for b in m.content %}{{ '<image>' if b.type == 'image' else b.text }}{% endfor %}"
_TEXT = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 2}
_TEXT |= {"vocab_size": VOCAB, "num_hidden_layers": 2, "max_position_embeddings": 256, "initializer_range": 0.2}
_TEXT |= {"pad_token_id": None, "bos_token_id": tiny.BOS, "eos_token_id": tiny.EOS}
_PATCHES = {"patch_size": 4, "temporal_patch_size": 2}
_TOWER = {"depth": 2, "num_heads": 2, "spatial_merge_size": 2, "initializer_range": 0.2, **_PATCHES}
_WIDTHS = {"hidden_size": 32, "intermediate_size": 32, "out_hidden_size": 32}
_QWEN = {
    "qwen2_vl": ("Qwen2VL", "Qwen2VL", {"embed_dim": 32, "hidden_size": 32, "mlp_ratio": 1}),
    "qwen2_5_vl": ("Qwen2_5_VL", "Qwen2VL", {**_WIDTHS, "window_size": 16, "fullatt_block_indexes": [1]}),
    "qwen3_vl": ("Qwen3VL", "Qwen3VL", {**_WIDTHS, "num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]}),
}
FAMILIES = [*_QWEN, "idefics3"]
_HOME = tempfile.TemporaryDirectory(prefix="rl-tiny-")


def _qwen(family, tokenizer):
    name, video_name, tower = _QWEN[family]
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}
    text = {**_TEXT, "rope_parameters": rope}
    if family == "qwen3_vl":
        text |= {"head_dim": 16, "rope_parameters": rope | {"mrope_interleaved": True}}
    ids = {"image_token_id": IMAGE, "video_token_id": VIDEO, "vision_start_token_id": START, "vision_end_token_id": END}
    config = AutoConfig.for_model(family, text_config=text, vision_config=_TOWER | tower, **ids)
    sizes = {"size": {"shortest_edge": 64, "longest_edge": 4096}, "merge_size": 2, **_PATCHES}
    return config, getattr(transformers, f"{name}Processor")(
        image_processor=transformers.Qwen2VLImageProcessor(**sizes),
        video_processor=getattr(transformers, f"{video_name}VideoProcessor")(**sizes, cap_pixels_per_frame=False),
        tokenizer=tokenizer,
        chat_template=tiny.TEMPLATE.replace("{{ m.content }}", _QWEN_CONTENT),
    )


def _idefics(tokenizer):
    tower = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    tower |= {"image_size": 16, "patch_size": 4, "initializer_range": 0.2}
    text = {"model_type": "llama", **_TEXT}
    settings = {"image_token_id": IMAGE, "scale_factor": 2, "pad_token_id": None}
    config = AutoConfig.for_model("idefics3", text_config=text, vision_config=tower, **settings)
    images = transformers.Idefics3ImageProcessor(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
    template = tiny.TEMPLATE.replace("{{ m.content }}", _IDEFICS_CONTENT)
    return config, transformers.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=template)


@functools.cache
def model_path(family="qwen3_vl"):
    """A folder that all tests of this process share. Don't change it."""
    folder, tokenizer = Path(_HOME.name, family), tiny.tokenizer()
    tokenizer.add_tokens(_QWEN_TOKENS if family in _QWEN else _IDEFICS_TOKENS, special_tokens=True)
    config, processor = _qwen(family, tokenizer) if family in _QWEN else _idefics(tokenizer)
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config)
    for name, weight in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(weight, std=0.1)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


def picture(seed, width=16, height=16):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def reference(path):
    return AutoModelForImageTextToText.from_pretrained(path, dtype=torch.float32, attn_implementation="eager").eval()


def plain_inputs(processor, messages, images=(), videos=()):
    """As a user of transformers would make them."""
    text = processor.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    given = {"images": list(images)} if images else {}
    if videos:
        times = [{"fps": fps, "total_num_frames": len(x), "frames_indices": list(range(len(x)))} for x, fps in videos]
        given |= {"videos": [x for x, _ in videos], "video_metadata": times, "do_sample_frames": False}
    return text, dict(processor(text=[text], **given, return_tensors="pt"))


@functools.cache
def prompts(family="qwen3_vl"):
    """Each as ids, media, and inputs for plain transformers. The first two have equal ids, and the last no picture."""
    path = model_path(family)
    ours, theirs = Processor(ModelConfig(path=path)), AutoProcessor.from_pretrained(path)
    # This video takes more positions in time than in space.
    videos = [([picture(seed) for seed in range(10, 16)], 1.0)] if family in _QWEN else []
    mixed = ["image", "and", *["video"] * len(videos), "image", "which?"]
    cases = [(["image", "what?"], [picture(seed, 24, 16)], []) for seed in (0, 1)]
    cases += [(mixed, [picture(2, 8, 24), picture(3)], videos), (["only text"], [], [])]
    made = []
    for parts, images, videos in cases:
        content = [{"type": x} if x in ("image", "video") else {"type": "text", "text": x} for x in parts]
        text, inputs = plain_inputs(theirs, [{"role": "user", "content": content}], images, videos)
        ids, media = ours.encode(text, images, videos, []) if images else (inputs["input_ids"][0].tolist(), None)
        made.append((ids, media, inputs))
    return made


def outputs(model, inputs, response):
    """The logits and the last hidden states that predict `response`, from one unpadded sequence."""
    ids, tail = inputs["input_ids"], torch.tensor([response])
    given = {name: x for name, x in inputs.items() if name not in ("attention_mask", "token_type_ids")}
    # transformers would take a sampled placeholder for part of a picture, so only the embedding gets to see it.
    given["input_ids"] = torch.cat([ids, torch.zeros_like(tail)], dim=1)
    if "mm_token_type_ids" in given:
        given["mm_token_type_ids"] = torch.cat([given["mm_token_type_ids"], torch.zeros_like(tail)], dim=1)
    hidden, places = [], slice(ids.shape[1] - 1, -1)
    with (
        model.get_input_embeddings().register_forward_pre_hook(lambda *_: torch.cat([ids, tail], dim=1)),
        model.lm_head.register_forward_pre_hook(lambda _, arguments: hidden.append(arguments[0])),
    ):
        return model(**given, use_cache=False).logits[0, places], hidden[0][0, places]


@torch.no_grad()
def gap(model, inputs, response, logprobs, mask=None):
    """The largest difference from transformers' log-probs."""
    wanted = outputs(model, inputs, response)[0].log_softmax(-1)[range(len(response)), response]
    return ((wanted - torch.tensor(logprobs)) * torch.tensor(mask or [True])).abs().max().item()


def batch(family, groups):
    """Two responses to each of these prompts, of which one has the placeholders' ids. All groups have the same two."""
    rng, own = random.Random(0), prompts(family)
    responses = [tiny.random_ids(rng, 4, 4), [5, IMAGE, VIDEO, IMAGE, 6, 7]]
    rows = [(group, response) for group in groups for response in responses]
    columns = tiny.weighted_batch([(own[group][0], response) for group, response in rows], rng)
    objects = {"media": [own[group][1] for group, _ in rows], "inputs": [own[group][2] for group, _ in rows]}
    return Batch(columns.batch, objects)
