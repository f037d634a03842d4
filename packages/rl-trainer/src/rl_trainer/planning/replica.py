"""What a vLLM replica needs on each of its devices besides its weights."""

from dataclasses import dataclass

from rl_config import Serving
from rl_config.checks import vllm_arguments
from rl_controller.models import Device, ModelInfo
from rl_controller.models.vision import Tower
from rl_controller.transport import BUCKET_BYTES

_BLOCK = 16
"""The tokens in a block of the cache."""
_GRAPH_BYTES = 2**30
_GROUP_BYTES = 2**29


def kept_asleep(serving: Serving) -> int:
    """An allowance for a GPU's CUDA graphs, and for the NCCL buffers of a split replica. Sleep frees neither."""
    return _GRAPH_BYTES * (not serving.options.get("enforce_eager")) + _GROUP_BYTES * (serving.replica_size > 1)


@dataclass(frozen=True)
class ReplicaNeeds:
    """In bytes, for a model that generates."""

    serving: Serving
    info: ModelInfo
    device: Device
    tokens: int
    """Those of the longest sequence."""

    @property
    def least_cache(self) -> int:
        """One whole sequence, without which vLLM doesn't start."""
        info, parallel, text = self.info, self.serving.parallel, self.info.config.get_text_config()
        # A layer with a window holds it and the tokens that are being read.
        spans = (layer.span.size + self._batch[0] if layer.span.size else self.tokens for layer in info.attention)
        # One block is never handed out.
        held = [(-(-min(span, self.tokens) // _BLOCK) + 1) * _BLOCK for span in spans]
        if latent := getattr(text, "kv_lora_rank", None):
            values = sum(held) * (latent + text.qk_rope_head_dim)  # All heads read it, so each device has it whole.
        else:
            values = sum(tokens * layer.cache_values for tokens, layer in zip(held, info.attention, strict=True))
            values //= min(parallel.tensor, info.key_heads)
        size = 1 if str(self.serving.options.get("kv_cache_dtype")).startswith("fp8") else self._size
        states = self._size * sum(layer.state_values for layer in info.recurrent) // parallel.tensor
        return int(values * size + states) // parallel.pipeline

    @property
    def activations(self) -> int:
        """One layer's for a full batch, or a vision tower's; and the logits, in float32 before and after a filter."""
        info, (tokens, rows) = self.info, self._batch
        layer = tokens * (4 * info.hidden_size + 3 * info.mlp_size // self.serving.parallel.tensor) * self._size
        if tower := Tower.of(info.config):
            layer = max(layer, tower.activation_bytes(tokens, self._size))
        return layer + 2 * 4 * rows * info.vocab_size

    @property
    def reload(self) -> int:
        """While it takes new weights, one module at a time.

        vLLM allows for three times a device's part of the largest. Each device also gets that module whole, in a
        bucket, and keeps a copy until it is loaded.
        """
        largest = self._size * max(self.info.layer_parameters, self.info.vocab_size * self.info.hidden_size)
        return 3 * largest // self.serving.parallel.tensor + largest + max(largest, BUCKET_BYTES)

    @property
    def _batch(self) -> tuple[int, int]:
        """The most tokens and the most sequences in one of vLLM's steps. Its defaults depend on the GPU's size."""
        given = vllm_arguments(self.serving.options)
        tokens, rows = (16384, 1024) if self.device.memory_bytes >= 70 * 2**30 else (8192, 256)
        return _count(given.get("max_num_batched_tokens"), tokens), _count(given.get("max_num_seqs"), rows)

    @property
    def _size(self) -> int:
        return self.device.compute_dtype(self.serving.model.dtype).itemsize


def _count(option: object, default: int) -> int:
    """vLLM checks its options' values itself."""
    return option if isinstance(option, int) and option > 0 else default
