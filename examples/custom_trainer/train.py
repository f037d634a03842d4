"""A trainer from the packages' parts, in one process and with no session: rejection sampling on the quickstart task.

Each step samples a group for each prompt, and fine-tunes on the best sample of each group.

    ./run python examples/custom_trainer/train.py [key=value ...]
"""

import asyncio
import random
import sys
from pathlib import Path

import torch

from rl_config import load_config
from rl_controller import Batch
from rl_controller.models import Device, load_tokenizer
from rl_engines import EngineRegistry, learning_rate
from rl_reward import RewardLoop
from rl_rollout import LocalSampler, SamplingParams, Task, derive_seed, load_agent
from rl_trainer import load_prompts, score_episodes

QUICKSTART = Path(__file__).parents[1] / "quickstart" / "config.yaml"


def imitation_loss(outputs, batch):
    # The engine adds up the micro-batches' losses, so the divisor is a count over the whole batch.
    return -outputs.logprobs.sum() / batch.meta_info["tokens"], {}


async def main(overrides):
    own = ["trainer.steps=10", "actor.optimizer.lr=5e-5", "trainer.output_dir=runs/custom_trainer"]
    config = load_config(QUICKSTART, [*own, *overrides])
    prompts, tokenizer = load_prompts(config), load_tokenizer(config.model)
    engine = EngineRegistry.new("language_model", config.model, config.actor, Device.select(config.cluster))
    sampler = LocalSampler(engine.model, config.rollout, tokenizer)  # The engine's own model: nothing to sync.
    params = SamplingParams.of(config.rollout, tokenizer.eos_token_id)
    rng, size = random.Random(config.trainer.seed), config.rollout.samples_per_prompt

    agent = load_agent(config.rollout, tokenizer, frozenset(), None, data=config.data)

    async def roll_out(prompt, step, episode):
        seed = derive_seed(config.trainer.seed, step, episode)
        task = Task(prompt.prompt, prompt.ids, prompt.example.row, params, seed, episode // size, episode)
        return await agent.run(sampler, task)

    with RewardLoop(config.reward) as rewards:
        for step in range(1, config.trainer.steps + 1):
            chosen = [prompt for prompt in rng.choices(prompts, k=config.trainer.prompts_per_step) for _ in range(size)]
            rollouts = await asyncio.gather(*(roll_out(prompt, step, index) for index, prompt in enumerate(chosen)))
            scores = await score_episodes(rewards, zip(chosen, rollouts, strict=True), tokenizer)
            trajectories = [rollout.trajectories[0] for rollout in rollouts]

            # An unscored sample is NaN here, which equals no best reward.
            reward = torch.tensor([torch.nan if score.reward is None else score.reward for score in scores])
            groups = reward.view(-1, size)
            best = groups == groups.nan_to_num(-torch.inf).amax(1, keepdim=True)
            batch = Batch.from_trajectories(trajectories)[best.flatten()]
            batch.meta_info["tokens"] = sum(batch.lengths("response_ids"))

            loss = engine.forward_backward(batch, imitation_loss)["loss"]
            engine.optimizer_step(learning_rate(config.actor.optimizer, step, config.trainer.steps))
            print(f"step {step}: reward {reward.nanmean():.3f}, loss {loss:.3f} on {len(batch)} samples")

    await agent.aclose()
    folder = Path(config.trainer.output_dir, "model")
    engine.export(folder)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1:]))
