"""Routing replay, against plain transformers whose routers' `topk` is made to return the recorded experts."""

import pickle
import random
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode
from transformers import AutoConfig

import ranks
import tiny
from engine_contract import LANGUAGE, Layout, Reference, assert_gradients, fsdp, loss, over, settings, stacked, total
from rl_config import ConfigError, EngineConfig, ModelConfig
from rl_controller import Batch
from rl_controller.models import load_info
from rl_engines import FsdpEngine

RECOMPUTED, PADDED = {"gradient_checkpointing": True}, {"input_format": "bshd"}
MORE = {
    "four-layers": ("qwen3-moe", {"num_hidden_layers": 4}),
    "windowed": ("mixtral", {"num_local_experts": 4, "sliding_window": 16}),
    "plain-path": ("minimax", {"num_local_experts": 4}),
    "300-experts": ("qwen3-moe", {"num_experts": 300, "moe_intermediate_size": 4, "num_hidden_layers": 1}),
}


class Choices(TorchFunctionMode):
    """Notes the result of each router's `topk`, or replaces it with one of `forced`."""

    def __init__(self, forced=None):
        super().__init__()
        self.forced, self.seen = forced, []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        # DeepSeek also ranks its groups, through the method or with k=1.
        if function is not torch.topk or result.indices.shape[-1] != 2:
            return result
        chosen = result.indices.clone()
        if self.forced is not None:
            chosen[:-1] = self.forced[:, len(self.seen)]
        self.seen.append(chosen[:-1].sort().values)
        return torch.return_types.topk((args[0].gather(-1, chosen), chosen))


class Routed(Reference):
    def scores(self, batch):
        rows, self.routes = [], []
        for row in (batch[[at]] for at in range(len(batch))):
            with Choices(routes_of(row)[0] if "prompt_routes" in row else None) as choices:
                rows.append(super().scores(row))
            self.routes.append(torch.stack(choices.seen, dim=1))
        return torch.cat(rows, dim=1)


def routes_of(batch):
    return [torch.cat(pair).long() for pair in zip(*map(batch.rows, ("prompt_routes", "response_routes")), strict=True)]


@over(
    [
        fsdp(1, "stored-buffer", heads=[LANGUAGE], **RECOMPUTED),
        fsdp(1, "windowed", heads=[LANGUAGE]),
        fsdp(1, "plain-path", heads=[LANGUAGE]),
        fsdp(1, "300-experts", heads=[LANGUAGE]),
        fsdp(2, "yarn-moe", sequence=2, heads=[LANGUAGE], **RECOMPUTED),
        Layout("veomni", 2, "qwen3-moe", {"expert": 2}, {}, [LANGUAGE]),
        Layout("megatron", 2, "four-layers", {"pipeline": 2}, {"virtual_pipeline": 2, **RECOMPUTED}, [LANGUAGE]),
        Layout("megatron", 2, "yarn-moe", {"expert": 2}, {}, [LANGUAGE]),
        Layout("megatron", 2, "glm", {"pipeline": 2}, RECOMPUTED, [LANGUAGE]),
        Layout("megatron", 2, "stored-buffer", {"tensor": 2, "expert": 2}, {}, [LANGUAGE]),
        Layout("megatron", 4, "qwen3-moe", {"tensor": 2, "sequence": 2, "expert": 2}, PADDED, [LANGUAGE]),
    ]
)
def test_an_update_takes_the_recorded_experts_after_the_router_has_moved(layout, head, tmp_path):
    family, changes = MORE.get(layout.family, (layout.family, {}))
    layout = replace(layout, folder=tiny.save_model(tmp_path, family, **changes))
    rng, options = random.Random(0), settings(head)
    prompts = tiny.random_ids(rng, 7, 7), tiny.random_ids(rng, 12, 12)
    batch = tiny.weighted_batch([(prompts[row % 2], tiny.random_ids(rng, 5, 19)) for row in range(4)], rng)

    def check():
        engine = layout.engine(head, max_tokens_per_micro_batch=30)
        rank, size = engine.data_parallel.rank, engine.data_parallel.size
        # The first share is the whole batch, and any other is empty.
        own = batch if rank == 0 else Batch()
        own = own.with_columns(**engine.forward(own, routes=True, **options).routes)
        sent = [own]
        if layout.devices > 1:
            torch.distributed.broadcast_object_list(sent, src=0)
            torch.testing.assert_close(routes_of(own), routes_of(sent[0]) if rank == 0 else [])
        engine.forward_backward(batch.chunk(size)[rank], loss, **options)
        engine.optimizer_step(lr=0.05)

        # The last row's prompt takes other experts than that of its group, and must keep them.
        later = sent[0][[3, 0, 2, 2]]
        later.rows("prompt_routes")[-1].copy_(torch.tensor([0, 3]))
        own, engine.max_tokens_per_micro_batch = later if rank == 0 else Batch(), 45
        engine.forward_backward(own, loss, **options)
        scores = [stacked(engine.forward(x, **options)) for x in (own, batch)]
        weights, gradients = dict(engine.named_weights()), dict(engine.named_gradients())
        if rank == 0 and engine.data_parallel.collects:
            compare(sent[0], later, weights, *scores, gradients)

    def compare(recorded, later, weights, replayed, free, gradients):
        reference = Routed(layout.path, head)
        with torch.no_grad():
            reference.scores(batch)
            torch.testing.assert_close(routes_of(recorded), reference.routes)
            assert recorded.flat("prompt_routes").itemsize == (2 if "num_experts" in changes else 1)
            for name, weight in weights.items():
                reference.weights[name].copy_(weight)
            torch.testing.assert_close(free, reference.scores(batch), atol=1e-4, rtol=0)
            assert all((old != new).any() for old, new in zip(routes_of(recorded), reference.routes, strict=True))
        torch.testing.assert_close(replayed, wanted := reference.scores(later), atol=1e-4, rtol=0)
        total(wanted, later).backward()
        assert_gradients(SimpleNamespace(named_gradients=gradients.items), reference)
        assert min(x.abs().max() for name, x in gradients.items() if name.endswith(".gate.weight")) > 0.01

    layout.run(check)


@pytest.mark.fsdp
def test_a_replay_still_shares_prompts_and_refuses_routes_that_do_not_fit():
    def check():
        engine, passes = fsdp(1, "qwen3-moe").engine(LANGUAGE), []
        batch = Batch.from_dict({"prompt_ids": [[5, 6, 7]] * 2, "response_ids": [[8], [9]]})
        routed = batch.with_columns(**(routes := engine.forward(batch, routes=True).routes))
        engine.model.module.get_input_embeddings().register_forward_pre_hook(lambda _, ids: passes.append(ids[0].shape))
        engine.forward(routed[[1, 0]])
        assert passes == [(1, 3)]
        with pytest.raises(ValueError, match="has only prompt_routes"):
            engine.forward(batch.with_columns(prompt_routes=routes["prompt_routes"]))
        with pytest.raises(ValueError, match="prompt_routes was not recorded by this model for these tokens"):
            engine.forward(routed.with_columns(prompt_ids=[[5, 6]] * 2))

    ranks.run(1, check)


@pytest.mark.fsdp
@pytest.mark.parametrize(
    ("family", "refusal"),
    [
        *((family, None) for family in ("qwen2_moe", "olmoe", "gpt_oss", "granitemoe", "glm4_moe")),
        ("llama", "no experts"),
        ("phimoe", "PhimoeTopKRouter"),
        ("llama4_text", "Llama4Router"),
    ],
)
def test_the_trial_tells_which_routers_can_be_replayed(family, refusal, tmp_path):
    AutoConfig.for_model(family, num_hidden_layers=2, hidden_size=192).save_pretrained(tmp_path)
    info = pickle.loads(pickle.dumps(load_info(ModelConfig(path=str(tmp_path)))))
    with pytest.raises(ConfigError, match=rf"algorithm\.routing_replay .*{refusal}") if refusal else nullcontext():
        FsdpEngine.check_routing_replay(info, EngineConfig())
