"""Imports here what every forked rank would otherwise import by itself."""

import torch._dynamo
import torch.distributed.fsdp  # noqa: F401
