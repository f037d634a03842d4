"""vLLM's CPU worker, with torch in the place of its kernels."""

from typing import Any

import torch
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.distributed.device_communicators.shm_broadcast import SpinCondition
from vllm.model_executor.layers import utils as layers
from vllm.model_executor.layers.attention.mla_attention import MLACommonBackend
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts
from vllm.v1.attention.backend import MultipleOf
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend
from vllm.v1.attention.backends.mla.cpu_mla import CPUMLABackend
from vllm.v1.worker.cpu import standalone_model_runner
from vllm.v1.worker.cpu_worker import CPUWorker

from rl_vllm_cpu import kernels
from rl_vllm_cpu.routes import RoutedRunner

_MOST_CACHE_BYTES = 2**30

for name, kernel in kernels.BY_NAME.items():
    setattr(torch.ops._C, name, kernel)
CPUAttentionBackend.get_supported_kernel_block_sizes = staticmethod(lambda *_, **__: [MultipleOf(1)])
for backend in (CPUAttentionBackend, CPUMLABackend, MLACommonBackend):
    backend.get_supported_head_sizes = staticmethod(list)
CPUUnquantizedExperts.output_alignment = 1
CPUUnquantizedExperts.process_weights_after_loading = lambda *_: None
CPUUnquantizedExperts.apply = staticmethod(kernels.experts)
CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = kernels.gather_uneven, kernels.scatter_uneven
standalone_model_runner.StandaloneCPUModelRunner = RoutedRunner
layers.check_cpu_sgl_kernel = lambda *_: False
# A process that waits for a message would spin for a second, on a core that the sender needs.
SpinCondition.__init__.__defaults__ = (0,)


class TorchCpuWorker(CPUWorker):  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # CPUWorker's own only binds the process to a memory node.
        super(CPUWorker, self).__init__(*args, **kwargs)
        torch.compiler.set_stance("force_eager")

    def init_device(self) -> None:
        # CPUWorker disables this function for the sake of binding threads, which isn't done.
        set_num_threads = torch.set_num_threads
        super().init_device()
        torch.set_num_threads = set_num_threads

    def determine_available_memory(self) -> int:
        """All of the cache gets touched, so it is no larger than is useful, even if more is allowed."""
        model, layout = self.model_config, self.parallel_config
        values = 2 * model.get_num_layers(layout) * model.get_num_kv_heads(layout) * model.get_head_size()
        longest = values * model.dtype.itemsize * (model.max_model_len + 2 * self.cache_config.block_size)
        useful = max(longest, min(longest * self.scheduler_config.max_num_seqs, _MOST_CACHE_BYTES))
        return int(min(useful, self.cache_config.kv_cache_memory_bytes or useful))

    def sleep(self, level: int = 1) -> None:
        """Frees nothing, but loses the weights that a GPU would."""
        model = self.get_model()
        lost = self._discardable_parameters(model) if level == 2 else ()
        for weight in model.parameters():
            if weight.untyped_storage().data_ptr() in lost:
                weight.data.zero_()

    def wake_up(self, tags: list[str] | None = None) -> None:
        pass
