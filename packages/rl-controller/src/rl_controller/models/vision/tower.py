"""Runs a vision-language model's tower, and puts its features in the place of the tokens that stand for them."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from rl_controller.media import KINDS, Media, Shown
from rl_controller.models import families

FAMILIES = tuple(name for name, family in families.FAMILIES.items() if family.pictures)
_INPUTS = {
    "image": ("pixel_values", "pixel_attention_mask", "image_grid_thw"),
    "video": ("pixel_values_videos", "video_grid_thw"),
}


def sees(config: Any) -> bool:
    return config.model_type in FAMILIES


def language_model(module: PreTrainedModel) -> PreTrainedModel:
    """The part that reads tokens, which for a model of text alone is all of it."""
    body: Any = module.base_model
    if not sees(module.config) and module.config.get_text_config() is module.config:
        return module
    return getattr(body, "language_model", None) or getattr(body, "text_model", module)


def patch_count(config: Any, shown: Shown) -> int:
    """What the tower computes, in units that each keep no more activations than a token does."""
    tokens = sum(len(media.places(kind)) for _, media in shown for kind in KINDS)
    return tokens and tokens * _patches_per_token(config)


def _patches_per_token(config: Any) -> int:
    return int(getattr(config, "scale_factor", 0) or config.vision_config.spatial_merge_size) ** 2


@dataclass(frozen=True)
class Tower:
    """The sizes of a vision tower, for estimates."""

    layers: int
    width: int
    layer_values: int
    """What a layer keeps of one patch, besides its norms' inputs in float32."""
    patches_per_token: int

    @classmethod
    def of(cls, config: Any) -> "Tower | None":
        if not sees(config):
            return None
        own = config.vision_config
        width = getattr(own, "embed_dim", None) or own.hidden_size
        mlp_size = getattr(own, "intermediate_size", None) or int(own.mlp_ratio * width)
        layers = getattr(own, "depth", None) or own.num_hidden_layers
        values = 8 * width + 3 * mlp_size
        if own.hidden_act == "silu":
            values += 4 * width + mlp_size  # Such a tower has a gate, and RMS norms that keep more.
        return cls(layers, width, values, _patches_per_token(config))

    def activation_bytes(self, tokens: int, itemsize: int, backward: bool = False, recomputed: bool = False) -> int:
        """For pictures that stand for this many tokens."""
        layer = itemsize * self.layer_values + 8 * self.width
        if backward:
            layer = self.layers * itemsize * self.width + 2 * layer if recomputed else self.layers * layer
        return tokens * self.patches_per_token * layer


@contextlib.contextmanager
def showing(module: PreTrainedModel, shown: Shown) -> Iterator[None]:
    """Inside, a forward pass over one row has the features of `shown`. Those outside the row aren't computed.

    The model's own way to take pixels goes by ids, so it fails on a sampled placeholder and on a row's slice.
    """

    def fill(text: PreTrainedModel, arguments: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        embedded, places, features = keywords["inputs_embeds"], [], []
        for start, media in shown:
            for kind in KINDS:
                at = media.places(kind) + start
                if (inside := (at >= 0) & (at < embedded.shape[1])).any():
                    places.append(at[inside])
                    features.append(_encode(module, media, kind, embedded.device)[:, inside])
        if features:
            at, order = torch.cat(places).to(embedded.device).sort()
            first, *deeper = torch.cat(features, dim=1)[:, order].to(embedded.dtype)
            keywords["inputs_embeds"] = embedded.index_copy(1, at, first[None])
            if deeper:
                mask = torch.zeros_like(embedded[..., 0], dtype=torch.bool).index_fill_(1, at, True)
                keywords |= {"visual_pos_masks": mask, "deepstack_visual_embeds": deeper}
        elif torch.is_grad_enabled():
            # Other ranks may have pictures, and all must reduce the same gradients in the same order.
            tower = (w for part in module.base_model.children() if part is not text for w in part.parameters())
            keywords["inputs_embeds"] = embedded + sum(w[:0].sum().to(embedded.dtype) for w in tower if w.requires_grad)
        return arguments, keywords

    with language_model(module).register_forward_pre_hook(fill, with_kwargs=True):
        yield


def _encode(module: PreTrainedModel, media: Media, kind: str, place: torch.device) -> Tensor:
    """[levels, tokens, size]: the embeddings, then what Qwen3-VL adds after each of its first layers."""
    inputs = {name: media.tensors[name].to(place) for name in _INPUTS[kind] if name in media.tensors}
    output = getattr(module.base_model, f"get_{kind}_features")(**inputs, return_dict=True)
    levels = [output.pooler_output, *(output.get("deepstack_features") or ())]
    parts = ([level] if isinstance(level, Tensor) else level for level in levels)
    return torch.stack([torch.cat([part.flatten(0, -2) for part in level]) for level in parts])
