"""Megatron's `GPTModel` for a transformers configuration, and its schedules."""

import contextlib
import itertools
import logging
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from torch import Tensor, nn

from rl_config import MegatronOptions, ParallelConfig
from rl_controller.models import Device, ModelInfo
from rl_engines.head import Head
from rl_engines.kernels import Kernels
from rl_engines.megatron.attention import Attending
from rl_engines.megatron.families import is_latent, rotary, routed_layers
from rl_engines.megatron.layers import configure, stage_specification
from rl_engines.megatron.planning import may_fuse, stage_layers
from rl_engines.megatron.replicated import sum_over_tensor_ranks
from rl_engines.megatron.routers import steering
from rl_engines.megatron.tokens import Pass, TokenLayout
from rl_engines.passes import Call
from rl_engines.transfer import send

log = logging.getLogger(__name__)


class _Stage(GPTModel):  # type: ignore[misc]
    """Takes RoPE's angles from the positions that it is given, since responses that share a prompt repeat some."""

    frequencies: Tensor
    padding_id: int | None

    def _preprocess(self, input_ids: Tensor, position_ids: Tensor, **_: Any) -> tuple[Tensor | None, ...]:
        hidden = self.embedding(input_ids, None) if self.pre_process else None
        if hidden is not None and self.padding_id is not None:
            # transformers gives this token's embedding no gradient, and it often is the one that ends a turn.
            padding = input_ids.T.eq(self.padding_id).chunk(self.tp_group.size())[self.tp_group.rank()]
            hidden = torch.where(padding[..., None], hidden.detach(), hidden)
        if hidden is not None and torch.is_grad_enabled() and not hidden.requires_grad:
            # After a frozen embedding, the layers that are computed again would be left out of the backward pass.
            hidden = hidden.detach().requires_grad_()
        angles = position_ids[:, None, None, None] * self.frequencies
        return hidden, torch.cat([angles, angles], dim=-1), None, None, None, None


class Model:
    """This rank's stages: one, or several if the pipeline is interleaved. Their weights are not yet loaded."""

    def __init__(
        self,
        info: ModelInfo,
        parallel: ParallelConfig,
        options: MegatronOptions,
        device: Device,
        dtype: torch.dtype,
        kernels: Kernels,
        *,
        values: bool,
    ) -> None:
        fused = _fuses(info, options, device)
        self.layout = TokenLayout(
            packed=options.input_format == "thd",
            # Transformer Engine's attention shares no prefix, so it serves only to split sequences. In float32 it
            # stores every score.
            ring=fused and parallel.sequence > 1 and dtype != torch.float32 and not is_latent(info),
            tensor=parallel.tensor,
            context=parallel_state.get_context_parallel_group(),
            place=device.place,
            kernels=kernels,
        )
        self._vocabulary, self._values, self._routed_layers = info.vocab_size, values, routed_layers(info)
        self._tensor = parallel_state.get_tensor_model_parallel_group()
        self.pipeline = parallel_state.get_pipeline_model_parallel_group()
        self.is_last = self.pipeline.rank() == parallel.pipeline - 1
        self.collects = self.is_last and self._tensor.rank() == self.layout.context.rank() == 0
        self.groups = [self._tensor, self.layout.context, self.pipeline]
        """Between them they hold the ranks that are given this rank's share."""
        self.data_rank = parallel_state.get_data_parallel_rank()

        counts = stage_layers(info.layers, parallel.pipeline * options.virtual_pipeline)
        rope, self.config = rotary(info), configure(info, parallel, counts, dtype, fused)
        parallel_state.set_virtual_pipeline_model_parallel_world_size(self.config.virtual_pipeline_model_parallel_size)
        self.stages: list[Any] = []
        for virtual, index in enumerate(range(self.pipeline.rank(), len(counts), parallel.pipeline)):
            layers = range(sum(counts[:index]), sum(counts[: index + 1]))
            stage = _Stage(
                self.config,
                stage_specification(info, self.config, layers, self.layout.ring),
                vocab_size=info.vocab_size + -info.vocab_size % parallel.tensor,
                max_sequence_length=info.context_length,
                pre_process=index == 0,
                post_process=index == len(counts) - 1,
                # With a tied critic, the first stage would wait for a gradient that the last never sends.
                share_embeddings_and_output_weights=info.tied and not values,
                position_embedding_type="none",
                vp_stage=virtual if options.virtual_pipeline > 1 else None,
            )
            stage.frequencies, stage.padding_id = rope.frequencies.to(device.place), info.config.pad_token_id
            if rope.partial:
                for layer in stage.decoder.layers:
                    layer.self_attention._yarn_concentration_factor = rope.factor
            if values and stage.post_process:
                stage.output_layer = None
                stage.score = nn.Linear(info.hidden_size, 1, device="meta").to_empty(device=device.place)
                for weight in stage.score.parameters():
                    sum_over_tensor_ranks(weight, self.config)
            self.stages.append(stage.to(device.place))

    def run(self, call: Call, passes: list[list[int]], *, chunk_tokens: int, recompute: bool) -> None:
        """`passes` has each one's rows. Only the last stage finishes them.

        The backward passes run if gradients are enabled. They add to this rank's own gradient, and scale nothing.
        """

        def step(numbers: Iterator[int], stage: Any) -> tuple[Tensor, Callable[[Tensor], Any]]:
            own = self.layout.lay_out(call.sequences_at(rows := passes[next(numbers)]))
            positions, attending = self._attending(own)

            def score(hidden_states: Tensor, **_: Any) -> Tensor:
                return own.inputs.spread(self._scores(stage, hidden_states, own, call.head, chunk_tokens))

            ids, keywords = own.grid(own.inputs.ids).T, {"packed_seq_params": attending, "output_processor": score}
            with contextlib.ExitStack() as stack:
                if call.routing:
                    context, tensor = self.layout.context, self._tensor
                    whole = stack.enter_context(call.routing.of_pass(rows, own.inputs, ids.numel() * context.size()))
                    routes = whole.chunk(context.size())[context.rank()].chunk(tensor.size())[tensor.rank()]
                    keywords["extra_block_kwargs"] = {"context_mask": routes}
                output = stage(ids, positions, None, **keywords)
            return output, lambda scores: (call.finish(rows, scores), torch.zeros((), dtype=torch.int), None)

        self.config.recompute_granularity = "full" if recompute else None
        virtual = self.config.virtual_pipeline_model_parallel_size
        parallel_state.set_virtual_pipeline_model_parallel_world_size(virtual)
        with contextlib.ExitStack() as stack:
            if call.routing:
                stack.enter_context(steering(self.stages, self._routed_layers, call.routing.replays))
            get_forward_backward_func(self.pipeline.size(), virtual)(
                forward_step_func=step,
                data_iterator=[itertools.count() for _ in self.stages],
                model=self.stages,
                num_microbatches=len(passes),
                # The stages tell each other the real shapes.
                seq_length=1,
                micro_batch_size=1,
                forward_only=not torch.is_grad_enabled(),
            )

    def _attending(self, own: Pass) -> tuple[Tensor, Any]:
        """The positions for which RoPE's angles are needed, and what tells the attention how tokens relate."""
        if own.bounds is None:
            attending = None if self.layout.ring else Attending(attention=own.inputs.keywords["attention"])
            return own.grid(own.inputs.keywords["position_ids"])[:, 0], attending
        longest = max(end - start for start, end in itertools.pairwise(own.bounds))
        bounds = send(torch.tensor(own.bounds, dtype=torch.int32), self.layout.place)
        return torch.arange(longest, device=self.layout.place), PackedSeqParams(
            qkv_format="thd",
            cu_seqlens_q=bounds,
            cu_seqlens_kv=bounds,
            cu_seqlens_q_padded=bounds,
            cu_seqlens_kv_padded=bounds,
            max_seqlen_q=longest,
            max_seqlen_kv=longest,
            pad_between_seqs=False,
        )

    def _scores(self, stage: Any, hidden: Tensor, own: Pass, head: Head, chunk_tokens: int) -> Tensor:
        """Every tensor rank gets the same scores, from its part of the tokens and of the vocabulary."""
        if self._values:
            values = F.linear(hidden.float(), stage.score.weight, stage.score.bias)
            return own.inputs.select(self._gather(values, partial_gradient=False).flatten(0, 1)).T
        hidden, labels = own.inputs.select(self._gather(hidden, partial_gradient=True).flatten(0, 1)), own.inputs.labels
        tied = stage.share_embeddings_and_output_weights
        weight = stage.shared_embedding_or_output_weight() if tied else stage.output_layer.weight
        if self._tensor.size() == 1:
            return head.linear_scores(hidden, weight, labels, chunk_tokens, split=False)

        start = self._tensor.rank() * len(weight)
        real = weight[: self._vocabulary - start]
        scores = head.linear_scores(hidden, real, (labels - start).clamp(0, len(real) - 1), chunk_tokens, split=True)
        parts = self._gather(scores[None], partial_gradient=False)
        # The distribution is a mixture of the ranks' distributions, with these log-weights.
        shares = parts[:, -1].log_softmax(0)
        rows = [(parts[:, 0] + shares).gather(0, labels[None] // len(weight))[0]]
        if len(scores) == 3:
            rows.append((shares.exp() * (parts[:, 1] - shares)).sum(0))
        return torch.stack(rows)

    def _gather(self, part: Tensor, partial_gradient: bool) -> Tensor:
        whole: Tensor = gather_from_sequence_parallel_region(part, partial_gradient, self._tensor)
        return whole


def _fuses(info: ModelInfo, options: MegatronOptions, device: Device) -> bool:
    """Whether the layers are Transformer Engine's."""
    if device.kind != "cuda" or not may_fuse(info, options):
        return False
    installed = find_spec("transformer_engine") is not None
    if not installed and torch.distributed.get_rank() == 0:
        log.info(
            "Transformer Engine is not installed, so Megatron runs without its fused kernels. "
            "To get them: pip install --no-build-isolation 'megatron-core[te]'"
        )
    return installed
