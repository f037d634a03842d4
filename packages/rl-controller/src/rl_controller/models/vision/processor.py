"""From a rendered prompt and its pictures to token ids and `Media`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import AutoProcessor

from rl_config import ConfigError, ModelConfig
from rl_controller.media import KINDS, Media
from rl_controller.models.opening import opened
from rl_controller.models.skeleton import load_skeleton
from rl_controller.models.source import holder_of, loading

_TEXT_AS_BLOCKS = (
    "{% set given = namespace(all=[]) %}{% for m in messages %}{% set given.all = given.all + "
    "[dict(m, content=[{'type': 'text', 'text': m.content}]) if m.content is string else m] %}{% endfor %}"
    "{% set messages = given.all %}"
)


class Processor:
    """A vision-language model's processor with `model.processor` applied. Nothing else processes pictures."""

    def __init__(self, model: ModelConfig, chat_template: str | None = None) -> None:
        """`chat_template` is the text of one to use instead of the model's."""
        self._body: Any = load_skeleton(model).base_model
        holder = holder_of(model, "processor_config.json", "preprocessor_config.json")
        with loading(holder, "processor") as (path, options):
            self._own: Any = AutoProcessor.from_pretrained(path, **options)
        config: Any = self._body.config
        processor, settings = self._own, dict(model.processor)
        if "video" in settings and hasattr(processor, "video_processor"):
            processor.video_processor = _changed(
                processor.video_processor, settings.pop("video"), "model.processor.video"
            )
        processor.image_processor = _changed(processor.image_processor, settings, "model.processor")
        if config.model_type == "idefics3":
            step = config.vision_config.patch_size * config.scale_factor
            if (edge := processor.image_processor.max_image_size["longest_edge"]) % step or edge < step:
                raise ConfigError(f"model.processor.max_image_size.longest_edge={edge} must be a multiple of {step}.")
            processor.image_seq_len = (edge // step) ** 2
        names = ("patch_size", "merge_size", "temporal_patch_size", "max_image_size", "image_mean", "image_std")
        self.form = config.model_type, *(getattr(processor.image_processor, name, None) for name in names)
        """Equal for two models of which each can take the other's `Media`."""
        self.tokenizer = tokenizer = processor.tokenizer
        tokenizer.chat_template = chat_template or processor.chat_template or tokenizer.chat_template
        probe = [{"role": "user", "content": "qzprobezq"}]
        if tokenizer.chat_template and "qzprobezq" not in tokenizer.apply_chat_template(probe, tokenize=False):
            # Some templates read only lists of blocks, and leave other content out.
            tokenizer.chat_template = _TEXT_AS_BLOCKS + tokenizer.chat_template

    def encode(
        self, text: str, images: Sequence[Any], videos: Sequence[tuple[Sequence[Any], float]], opening: list[int]
    ) -> tuple[list[int], Media]:
        """A video is its frames and how many make a second. The ids begin with `opening`."""
        processor, config = self._own, self._body.config
        for kind, items in zip(KINDS, (images, videos), strict=True):
            token = getattr(processor, f"{kind}_token", None)
            if items and not token:
                raise ValueError(f"{config.model_type} models take no {kind}s")
            if token and text.count(token) != len(items):
                raise ValueError(f"the rendered prompt has {text.count(token)} of {token} for {len(items)} {kind}s")
        given: dict[str, Any] = {"images": list(images)} if images else {}
        if videos:
            times = [{"fps": fps, "total_num_frames": len(x), "frames_indices": [*range(len(x))]} for x, fps in videos]
            given |= {"videos": [list(x) for x, _ in videos], "video_metadata": times, "do_sample_frames": False}
        tensors = dict(processor(text=[text], **given, add_special_tokens=False, return_tensors="pt"))
        ids = opened(tensors["input_ids"][0].tolist(), opening)
        tensors = {name: x for name, x in tensors.items() if name.startswith("pixel") or "_grid_" in name}
        image, video = (torch.tensor(ids) == getattr(config, f"{kind}_token_id", -1) for kind in KINDS)
        end = int((image | video).nonzero()[-1]) + 2
        if hasattr(self._body, "get_rope_index"):
            grids = {name: x for name, x in tensors.items() if "_grid_" in name}
            kinds = (image + 2 * video)[None]
            positions, _ = self._body.get_rope_index(torch.tensor([ids]), mm_token_type_ids=kinds, **grids)
            tensors["positions"] = positions[:, 0, :end]
        return ids, Media.of(tensors | {"image_mask": image[:end], "video_mask": video[:end]})

    def save(self, folder: Path) -> None:
        self._own.save_pretrained(folder)


def _changed(part: Any, settings: Any, key: str) -> Any:
    if not isinstance(settings, Mapping):
        raise ConfigError(f"{key} must be a mapping of the processor's settings.")
    known = part.valid_kwargs.__annotations__
    if unknown := sorted(settings.keys() - known):
        raise ConfigError(f"{key}.{unknown[0]} is no setting of {type(part).__name__}. It has: {', '.join(known)}.")
    try:
        return type(part).from_dict(part.to_dict() | dict(settings)) if settings else part
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{key}: {error}") from None
