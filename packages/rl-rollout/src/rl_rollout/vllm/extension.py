"""What runs inside vLLM's own processes."""

import logging
import traceback
import warnings
from collections import deque
from typing import Any

import torch
from torch import Tensor
from vllm.utils.nccl import unpinned_nccl_env
from vllm.v1.executor.multiproc_executor import MultiprocExecutor

from rl_config import ModelConfig
from rl_controller.models import StoredForm
from rl_controller.models.vision import sees
from rl_controller.transport import Source, open_receiver
from rl_rollout.vllm import loading as loading  # Registers our loader, before a worker loads its model.
from rl_rollout.vllm.media import use_given_positions
from rl_rollout.vllm.network import secure
from rl_rollout.weights import checked_weights

secure()
# Said of every tied head and table of rotations at each reload, of every cast, and of a tokenizer that isn't needed.
_HARMLESS = ("%s: Failed to load weights", "Attempted to load weight %s with dtype", "Using None for EOS")
for module in ("model_executor.model_loader.reload.layerwise", "model_executor.models.utils", "renderers.base"):
    logging.getLogger(f"vllm.{module}").addFilter(lambda record: not str(record.msg).startswith(_HARMLESS))
warnings.filterwarnings("ignore", "The given buffer is not writable|.*all_gather_into_tensor` is deprecated")


class Executor(MultiprocExecutor):  # type: ignore[misc]
    """Makes an engine's process import this module before it meets the others."""


class Extension:
    """vLLM mixes this into the class of its workers, of which each device has one."""

    def rl_prepare(self: Any, path: str, trust_remote_code: bool, revision: str | None) -> None:
        model = ModelConfig(path=path, trust_remote_code=trust_remote_code, revision=revision)
        self.rl_form = StoredForm(model)
        self.rl_skeleton = skeleton = self.rl_form.skeleton
        # A stream needn't have the buffers, of which vLLM holds some as parameters. Those must outlive a sleep.
        buffers = {name.rpartition(".")[2] for name, _ in skeleton.named_buffers()} - {"weight", "bias"}
        names = [name for name, _ in self.get_model().named_parameters() if name.rpartition(".")[2] in buffers]
        self.model_config.sleep_preserve_parameter_names = names
        if sees(skeleton.config):
            use_given_positions(self.get_model())
        if sampler := self.model_runner.sampler:
            _report_unfiltered(sampler)

    def rl_connect(self: Any, sources: list[Source]) -> None:
        layout = self.parallel_config
        source = sources[layout.data_parallel_index * layout.world_size + self.rank]
        # With VLLM_BATCH_INVARIANT=1, vLLM gives NCCL settings that the sender lacks, and the two would never agree.
        with unpinned_nccl_env():
            self.rl_receiver = open_receiver(source, self.device)

    def rl_receive(self: Any) -> str | None:
        """Returns what went wrong. Raising it would leave the other workers' answers for the next call to find."""
        stream = self.rl_receiver.receive()
        try:
            with torch.no_grad():
                # vLLM keeps a layer's tensors until it has them all, and only warns of one that is missing.
                copies = ((name, weight.clone()) for name, weight in checked_weights(self.rl_skeleton, stream))
                self.reload_weights(item for layer in self.rl_form.layers(copies) for item in layer.items())
        except Exception as error:
            return "".join(traceback.format_exception_only(error)).strip()
        finally:
            # The sender and the other receivers wait for this one.
            deque(stream, maxlen=0)
        return None


def _report_unfiltered(sampler: Any) -> None:
    """vLLM takes log-probs before the temperature, or after min-p, top-p and top-k. A trainer's lie in between."""
    sample, states = sampler._sample_random, sampler.sampling_states
    apply_min_p = states.apply_min_p

    def wrapped(logits: Tensor, rows: Any, rows_np: Any, places: Any, k: Any, p: Any, *args: Any, **kwargs: Any) -> Any:
        # The GPU's runner keeps a copy on the host. The CPU's has one tensor.
        if getattr(states.min_p, "np", states.min_p)[rows_np].any():
            # After top-k and top-p, as in transformers and the local sampler.
            filtered, k, p = states.apply_top_k_top_p(logits.clone(), rows, rows_np), None, None
            apply_min_p(filtered, rows, rows_np)
        else:
            filtered = logits if k is None and p is None else logits.clone()
        return sample(filtered, rows, rows_np, places, k, p, *args, **kwargs)[0], logits

    sampler._sample_random, states.apply_min_p = wrapped, lambda *_: None
