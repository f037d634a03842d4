"""The device that a model runs on, and what it can do."""

import os
from dataclasses import dataclass

import torch

from rl_config import ClusterConfig, ConfigError
from rl_config.support.host import total_memory, usable_cpus
from rl_controller.models import compat


@dataclass(frozen=True)
class Device:
    """One device. Sizes are chosen from its total memory, never from what is free, so that runs repeat."""

    place: torch.device
    memory_bytes: int
    native_bfloat16: bool

    @classmethod
    def select(cls, cluster: ClusterConfig | None = None) -> "Device":
        """The device that `cluster` asks for. Also keeps torch's threads within this process's CPU quota."""
        cluster = cluster or ClusterConfig()
        torch.set_num_threads(min(torch.get_num_threads(), usable_cpus()))
        if cluster.device != "cpu" and torch.cuda.is_available():
            # torchrun shows each process all of a machine's devices; Ray shows it only its own.
            if 0 < (local_rank := int(os.environ.get("LOCAL_RANK", 0))) < torch.cuda.device_count():
                torch.cuda.set_device(local_rank)
            place = torch.device("cuda", torch.cuda.current_device())
            memory = torch.cuda.get_device_properties(place).total_memory
            bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
            # cuDNN's attention builds a plan for each new shape, and nearly all of our shapes are new.
            torch.backends.cuda.enable_cudnn_sdp(False)
        elif cluster.device == "cuda":
            raise ConfigError("cluster.device=cuda, but torch finds no CUDA device. Use cluster.device=cpu or auto.")
        else:
            place, memory = torch.device("cpu"), total_memory()
            bfloat16 = compat.cpu_has_bfloat16()
        if cluster.device_memory_gib is not None:
            memory = int(cluster.device_memory_gib * 2**30)
        return cls(place, memory, bfloat16)

    @property
    def kind(self) -> str:
        return self.place.type

    @property
    def busy_tokens(self) -> int:
        """Tokens in one pass beyond which a larger pass only costs memory."""
        return 1024 if self.kind == "cpu" else 16384

    def training_tokens(self, hidden_size: int) -> int:
        """`busy_tokens` for a training pass. A narrow model needs more, or the Python around it outweighs its work."""
        return max(self.busy_tokens, min(2**19 // hidden_size, 16384))

    def working_bytes(self, state_bytes: int) -> int:
        """What sampling and training may each use in their turn: half of the memory that training's state leaves.

        The other half is for logits, gradients in flight, a reference model and fragmentation.
        """
        return max((self.memory_bytes - state_bytes) // 2, self.memory_bytes // 20)

    def compute_dtype(self, setting: str) -> torch.dtype:
        """The type that `model.dtype` means here."""
        bfloat16 = self.native_bfloat16 if setting == "auto" else setting == "bfloat16"
        return torch.bfloat16 if bfloat16 else torch.float32
