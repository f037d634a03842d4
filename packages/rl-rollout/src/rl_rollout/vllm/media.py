"""Gives vLLM a prompt's pictures as they were processed for the trainer, so that it processes none itself."""

from typing import Any

import torch
from vllm.multimodal.inputs import MultiModalFieldConfig, MultiModalKwargsItems, PlaceholderRange

from rl_controller.media import KINDS, Media, position_ids

OPTIONS = {
    "skip_tokenizer_init": False,
    "mm_device_do_normalize": False,
    # It is the other half of a cache in vLLM's own processor.
    "mm_processor_cache_gb": 0,
    "skip_mm_profiling": True,
}
UNUSABLE = ("mm_processor_kwargs", "limit_mm_per_prompt", "language_model_only", "video_pruning_rate")


def engine_input(ids: list[int], media: Media, config: Any) -> dict[str, Any]:
    """vLLM's caches go by the hashes, so it encodes a picture once, and tells equal ids apart by their pictures."""
    items, ranges = {}, {}
    for kind in (kind for kind in KINDS if len(media.places(kind))):
        flat, each, sizes = _fields(media, kind, config)
        fields = dict.fromkeys(flat, MultiModalFieldConfig.flat_from_sizes(kind, sizes))
        fields |= dict.fromkeys(each, MultiModalFieldConfig.batched(kind, keep_on_cpu=True))
        fields["positions"] = MultiModalFieldConfig.shared(kind, len(sizes), keep_on_cpu=True)
        items[kind] = MultiModalKwargsItems.from_hf_inputs({**media.tensors, **flat, **each}, fields)[kind]
        places, mask = media.places(kind), media.tensors[f"{kind}_mask"]
        ends = [
            (int(span[0]), int(span[-1]) + 1) for span in places.split((sizes * len(places) // sizes.sum()).tolist())
        ]
        ranges[kind] = [PlaceholderRange(start, end - start, mask[start:end].clone()) for start, end in ends]
    return {
        "type": "multimodal",
        "prompt_token_ids": ids,
        "mm_kwargs": MultiModalKwargsItems(items),
        "mm_hashes": {
            kind: [f"{media.digest}-{kind}-{at}" for at in range(len(span))] for kind, span in ranges.items()
        },
        "mm_placeholders": ranges,
    }


def _fields(media: Media, kind: str, config: Any) -> tuple[dict[str, Any], dict[str, Any], torch.Tensor]:
    """The tensors that hold the items end to end, those with a row for each, and each item's length in the former."""
    if config.model_type == "idefics3":
        tiles = {name: media.tensors[name][0] for name in ("pixel_values", "pixel_attention_mask")}
        if (edge := tiles["pixel_values"].shape[-1]) != (expected := config.vision_config.image_size):
            raise ValueError(
                f"vLLM takes only this model's own tiles of {expected} pixels, and model.processor.max_image_size "
                f"gives {edge}. Leave that out, or use rollout.backend=local."
            )
        return tiles, {"num_patches": (ones := torch.ones(len(tiles["pixel_values"]), dtype=torch.long))}, ones
    pixels, grid = "pixel_values" if kind == "image" else "pixel_values_videos", media.tensors[f"{kind}_grid_thw"]
    return {pixels: media.tensors[pixels]}, {f"{kind}_grid_thw": grid}, grid.prod(-1)


def use_given_positions(model: Any) -> None:
    """After a long video, vLLM's own positions are not those of transformers."""

    def positions(ids: list[int], features: list[Any]) -> tuple[torch.Tensor, int]:
        if not features:
            return torch.arange(len(ids)).repeat(3, 1), 0
        media = Media("", {"positions": features[0].data["positions"].data})
        return position_ids(range(media.shift, media.shift + len(ids)), [(0, media)])[:, 0], media.shift

    if hasattr(model, "get_mrope_input_positions"):
        model.get_mrope_input_positions = positions
