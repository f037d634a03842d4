"""A vLLM platform plugin that runs the official CUDA wheel on a machine without an accelerator. It is for tests."""

import os
from importlib.metadata import entry_points


def detect() -> str | None:
    """vLLM calls this in each of its processes. A plugin that answers wins over its own platforms, so ask them."""
    from vllm.platforms import builtin_platform_plugins

    others = any(plugin.module != __name__ for plugin in entry_points(group="vllm.platform_plugins"))
    if others or os.path.exists("/dev/nvidiactl") or any(find() for find in builtin_platform_plugins.values()):
        return None
    # An empty list, as Ray sets it, makes vLLM expect a GPU later on, and so use Triton.
    os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
    return f"{__name__}.platform.TorchCpuPlatform"
