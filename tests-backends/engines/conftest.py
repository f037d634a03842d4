"""Imports here what every forked rank would otherwise import by itself."""

import pytest
import torch._dynamo
import torch.distributed.fsdp  # noqa: F401

from rl_engines.megatron.runtime import import_megatron


@pytest.fixture(autouse=True)
def _megatron(request):
    if request.node.get_closest_marker("megatron"):
        import_megatron()
