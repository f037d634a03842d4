"""What a model takes of one device's memory, and so how many tokens fit in one pass."""

from dataclasses import dataclass

import torch

from rl_config import EngineConfig
from rl_controller.models import NF4_BYTES, Device, ModelInfo
from rl_controller.models.vision import Tower

# What a GPU does in a second while it trains, roughly. Only their ratios count, and those vary little.
_OPERATIONS, _MEMORY_BYTES, _NODE_BYTES, _NETWORK_BYTES = 400e12, 3e12, 300e9, 100e9
_NODE_DEVICES = 8


def tile_logits(kind: str) -> int:
    """Logits that the head turns into float32 at one time: on a CPU, few enough for its cache."""
    return 2**20 if kind == "cpu" else 2**26


@dataclass(frozen=True, kw_only=True)
class EngineMemory:
    """Bytes on one device."""

    weights: int
    """The masters, and the copy that computes or the layers that are gathered."""
    gradients: int
    optimizer: int
    activations: int
    """Those of one pass, with the head's logits and the buffers for its gradient."""
    max_tokens_per_micro_batch: int
    """The token budget, whether it was given or chosen."""
    host: int = 0
    """What `offload_optimizer=always` keeps in host memory for this device. The counts above leave it out."""


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """Token counts are those of a whole pass, which `sequence` devices divide among them."""

    info: ModelInfo
    device: Device
    dtype: torch.dtype
    shards: int | None = None
    """The devices that hold one copy of the model. None: it is whole, and nothing is gathered."""
    sequence: int = 1
    gradient_checkpointing: bool | None = None
    chosen_chunk_tokens: int | None = None
    host_masters: bool = False
    """Whether the masters and moments stay in host memory. If they are sharded, so do the shards of all else."""

    def state(self, trainable: bool) -> tuple[int, int, int]:
        """Bytes of weights, gradients and the optimizer's state."""
        info, size, on_host = self.info, self.dtype.itemsize, trainable and self.host_masters
        trained, frozen = self._shard(trainable)
        if self.shards is None:
            if on_host:
                return size * trained + frozen, 4 * trained, 0
            computing = size * trained if size != 4 else 0
            return 4 * trained + frozen + computing, 4 * trained, 8 * trained
        # The layer in use and the next, which arrives in a buffer and is then copied out of it.
        computing = size * (info.outer_parameters + 3 * info.layer_parameters)
        # A unit's whole gradient, and its float32 copy that is reduced.
        unit = info.adapter.parameters // info.layers if info.adapter else info.outer_parameters + info.layer_parameters
        reducing = (size + 4) * unit if trainable else 0
        if on_host:
            return computing, reducing, 0
        return 4 * trained + frozen + computing, 4 * trained + reducing, 8 * trained

    @property
    def head_chunk_tokens(self) -> int:
        logits = min(2**26 if self.device.kind == "cpu" else 2**28, self.device.memory_bytes // 256)
        if self.device.kind != "cpu":
            # Only the last chunk's logits aren't computed twice. From 2**31 on, kernels need wider indices.
            roomy = self.device.working_bytes(sum(self.state(trainable=True))) // (6 * self.dtype.itemsize)
            logits = max(logits, min(roomy, 2**31 - 1))
        return self.chosen_chunk_tokens or max(logits // self.info.vocab_size, 16)

    def budget(self, config: EngineConfig) -> int:
        """The token budget: the one given, or else what fits. That is with recomputation where it is the cheaper."""
        recomputed = self.gradient_checkpointing
        if recomputed is None:
            recomputed = self._fitting(False) < self._break_even_tokens * self.sequence
        return config.max_tokens_per_micro_batch or self._fitting(recomputed)

    def recomputes(self, tokens: int) -> bool:
        """Whether a pass of this size computes its layers again, instead of keeping their activations."""
        return tokens > self._fitting(False) if self.gradient_checkpointing is None else self.gradient_checkpointing

    def estimate(self, config: EngineConfig, pass_tokens: int, response_tokens: int, trainable: bool) -> EngineMemory:
        """See `Engine.estimate_memory`."""
        info, size, budget = self.info, self.dtype.itemsize, self.budget(config)
        tokens = pass_tokens if config.micro_batch_size else min(pass_tokens, budget)
        scored = min(response_tokens, tokens)
        layers = self._pass_bytes(tokens, 0, trainable)
        if trainable and self.gradient_checkpointing is None:
            # A smaller pass keeps its activations, and so may take more.
            layers = max(layers, self._pass_bytes(min(tokens, self._fitting(False)), 0, trainable))
        if info.sees:
            # Prompts may be all pictures, and responses so short that the pass is all prompts.
            layers = max(layers, self._pass_bytes(tokens, min(pass_tokens - response_tokens, tokens), trainable))
        scored = -(-scored // self.sequence)
        logits = min(scored, self.head_chunk_tokens) * info.vocab_size
        head = size * logits + 2 * 4 * min(logits, tile_logits(self.device.kind))
        if trainable and not info.adapter:
            # A chunk's gradient for the output layer, and the float32 sum over the chunks.
            head += (size + 4 * (scored > self.head_chunk_tokens)) * info.vocab_size * info.hidden_size
        weights, gradients, optimizer = self.state(trainable)
        return EngineMemory(
            weights=weights,
            gradients=gradients,
            optimizer=optimizer,
            activations=layers + head + self._derived_bytes,
            max_tokens_per_micro_batch=budget,
            host=self._host_bytes if trainable and self.host_masters else 0,
        )

    def _pass_bytes(self, tokens: int, pictured: int, trainable: bool) -> int:
        """The layers' activations, with the vision tower's for the `pictured` tokens. Each rank may encode them all."""
        tower = Tower.of(self.info.config) if pictured else None
        recomputed = self.recomputes(tokens + (pictured * tower.patches_per_token if tower else 0))
        each = self._token_bytes(recomputed) if trainable else self._layer_bytes
        seeing = tower.activation_bytes(pictured, self.dtype.itemsize, trainable, recomputed) if tower else 0
        return -(-tokens // self.sequence) * each + seeing

    def _shard(self, trainable: bool) -> tuple[int, int]:
        """This device's number of parameters that train, and its bytes of frozen ones."""
        info, shards = self.info, self.shards or 1
        if trainable and not info.adapter:
            return -(-info.parameters // shards), 0
        trained = info.adapter.parameters if trainable and info.adapter else 0
        plain = -(-(info.parameters - info.quantized_parameters) // shards)
        return -(-trained // shards), self.dtype.itemsize * plain + int(NF4_BYTES * info.quantized_parameters)

    @property
    def _host_bytes(self) -> int:
        trained, frozen = self._shard(trainable=True)
        return 16 * trained + frozen if self.shards else 12 * trained

    @property
    def _derived_bytes(self) -> int:
        """The weights that exist in full only while their module runs."""
        info, size = self.info, self.dtype.itemsize
        if info.adapter and info.adapter.experts:
            return 2 * size * info.layer_parameters  # One layer's merged experts, and their gradient.
        if info.quantized_parameters:
            return size * (info.layer_parameters if info.routers else info.hidden_size * info.mlp_size)
        return 0

    @property
    def _layer_bytes(self) -> int:
        """One token's activations in one layer, whose two norms each keep their input in float32."""
        info = self.info
        values = 4 * info.hidden_size + 3 * info.query_size + 4 * info.key_size + 4 * info.mlp_size
        recurrent = max((layer.activation_values for layer in info.recurrent), default=0)
        return self.dtype.itemsize * values + 8 * info.hidden_size + 4 * recurrent

    def _token_bytes(self, recomputed: bool) -> int:
        if recomputed:
            return self.info.layers * self.dtype.itemsize * self.info.hidden_size + 2 * self._layer_bytes
        return self.info.layers * self._layer_bytes

    @property
    def _break_even_tokens(self) -> int:
        """A device's tokens in a pass below which moving the weights takes longer than computing the layers again.

        Training takes 6 operations for a weight and a token, and 8 with recomputation.
        """
        if self.device.kind == "cpu":
            return 0
        if not self.shards or self.shards == 1:
            # A pass reads each weight three times, and adds its gradient to the sum: 16 bytes, which nothing hides.
            return int(16 / _MEMORY_BYTES * _OPERATIONS / (8 - 6))
        # A pass gathers each weight twice and reduces it in float32: 8 bytes, which move while the layers compute.
        link = _NODE_BYTES if self.shards <= _NODE_DEVICES else _NETWORK_BYTES
        gathered = self.info.layer_parameters / max(self.info.active_layer_parameters, 1)
        return int(8 * gathered / link * _OPERATIONS / 8)

    def _fitting(self, recomputed: bool) -> int:
        # A frozen model gets the same budget, since it shares its device with one that trains.
        tokens = self.device.working_bytes(sum(self.state(trainable=True))) // self._token_bytes(recomputed)
        return min(max(tokens // 256 * 256, 256), 65536) * self.sequence
