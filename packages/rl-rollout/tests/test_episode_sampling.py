"""Episodes on a real model."""

import contextlib
import time
import zlib

import pytest
import torch

import tiny
from episodes import PADDED, QUESTION, TOKENS, Script, ThreeSteps, add, client, part, play, three_turns, tokenizer, user
from rl_config import ConfigError, ModelConfig
from rl_controller.models import load_model
from rl_rollout import LocalSampler, SamplingParams


@pytest.fixture(scope="module")
def padded_model(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("model"), vocab_size=PADDED)


@pytest.mark.parametrize("kind", ["environment", "agent"])
def test_logprobs_equal_transformers_and_no_token_is_read_twice(padded_model, kind):
    local, counts = LocalSampler(load_model(ModelConfig(path=padded_model, dtype="float32"), tiny.device())), []
    local.model.module.get_input_embeddings().register_forward_pre_hook(lambda _, x: counts.append(x[0].numel()))
    params = SamplingParams(max_new_tokens=200, temperature=0.8, stop_ids=tuple(range(10, 30)))
    code = {kind: user(ThreeSteps if kind == "environment" else three_turns)}
    with local.episode([]):
        rollouts = play(local, [{"size": size} for size in range(1, 7)], params=params, **code)
    assert [(len(rollout.trajectories), rollout.reward) for rollout in rollouts] == [(1, 0.75)] * 6
    made, model = [rollout.trajectories[0] for rollout in rollouts], tiny.reference(padded_model)
    for size, one in enumerate(made, 1):
        assert part(one, False).count(f"\nu:{'x' * size}</s>\na:") == 2
        wanted = tiny.logprobs(model, one.prompt_ids, one.response_ids, 0.8) * torch.tensor(one.loss_mask)
        torch.testing.assert_close(torch.tensor(one.logprobs), wanted, atol=1e-4, rtol=0)
    assert any(token >= len(TOKENS) for one in made for token in one.response_ids)
    # Each sample reads the prompt's last token itself, and never its own last one.
    assert sum(counts) == len(made[0].prompt_ids) - 1 + sum(len(one.response_ids) for one in made)


def test_a_stream_comes_in_pieces_and_has_the_tokens_of_a_plain_request(padded_model):
    async def agent(row, url):
        async with client(url) as api:
            response = await api.chat.completions.create(model="m", messages=QUESTION, stream=row["stream"])
            if not row["stream"]:
                return {"score": zlib.crc32(response.choices[0].message.content.encode())}
            pieces = [chunk.choices[0].delta.content or "" async for chunk in response]
        return {"score": zlib.crc32("".join(pieces).encode()), "pieces": sum(map(bool, pieces))}

    class Unhurried(LocalSampler):
        """The tiny model would be done before the server's thread had a turn."""

        def _step(self, decoder):
            time.sleep(0.01)
            super()._step(decoder)

    local = Unhurried(load_model(ModelConfig(path=padded_model, dtype="float32"), tiny.device()))
    plain, streamed = (play(local, [{"stream": stream}], agent=user(agent))[0] for stream in (False, True))
    assert streamed.trajectories[0].response_ids == plain.trajectories[0].response_ids
    assert (streamed.error, streamed.reward) == (None, plain.reward)
    assert streamed.metrics["pieces"] > 1


def test_a_single_turn_and_templates_that_allow_no_more(padded_model):
    local = LocalSampler(load_model(ModelConfig(path=padded_model), tiny.device()))
    (rollout,) = play(local, prompt="plain", params=SamplingParams(max_new_tokens=30))
    own = rollout.trajectories[0].response_ids
    assert rollout.completion == "".join(TOKENS[i] for i in own if i not in (1, 2, 3) and i < len(TOKENS))
    assert (rollout.messages, rollout.metrics) == ([{"role": "assistant", "content": rollout.completion}], {})
    with pytest.raises(ConfigError, match=r"rollout\.agent needs a chat template"):
        play(local, text=tokenizer(None), agent="users:any")
    with pytest.raises(ConfigError, match="leaves out the model's earlier turns"):
        play(Script("a"), [{"size": 1}], text="{{ messages[-1].content }}", environment=user(ThreeSteps))


@pytest.mark.parametrize("kind", ["tools", "agent"])
def test_the_samplers_error_ends_the_run_whatever_the_agent_does(padded_model, kind):
    async def agent(row, url):
        with contextlib.suppress(Exception):
            await three_turns(row, url)
        return 1

    local = LocalSampler(load_model(ModelConfig(path=padded_model), tiny.device()))
    local.sleep()
    with pytest.raises(RuntimeError, match="needs load_weights"):
        play(local, **({"tools": [user(add)]} if kind == "tools" else {"agent": user(agent)}))
