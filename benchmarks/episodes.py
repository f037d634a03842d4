"""One episode against 64 at once, with an environment whose every step waits, in one run.

    ./run python benchmarks/episodes.py

The model is tiny, so that the waiting and our own overhead are what is left to see.
"""

import asyncio
import sys
import time
from pathlib import Path

from rl_config import ModelConfig, RolloutConfig
from rl_controller.models import load_model, load_tokenizer
from rl_rollout import LocalSampler, SamplingParams, Task, load_agent

sys.path.append(str(Path(__file__).parents[1] / "tests-support"))
TURNS, WAIT = 3, 1.0


class Slow:
    """Its steps run as tools' calls do. Unlike a tool, it needs no model that knows how to call it."""

    def reset(self):
        self.turns = 0

    def step(self, text):
        time.sleep(WAIT)
        self.turns += 1
        return "go on", 0.0, self.turns == TURNS


async def main():
    import tiny

    model = ModelConfig(path=tiny.model_path())
    tokenizer, sampler, stops = load_tokenizer(model), LocalSampler(load_model(model)), range(2, 14)
    agent = load_agent(RolloutConfig(), tokenizer, frozenset(stops), None, environment=Slow)
    prompt, params = [{"role": "user", "content": "begin"}], SamplingParams(max_new_tokens=200, stop_ids=stops)
    ids, seconds = tokenizer.encode(agent.render(prompt, {}), add_special_tokens=False), {}
    for count in (1, 1, 64):
        began = time.perf_counter()
        rollouts = await asyncio.gather(
            *(agent.run(sampler, Task(prompt, ids, {}, params, n, 0, n)) for n in range(count))
        )
        seconds[count] = time.perf_counter() - began
        assert all(rollout.metrics["turns"] == TURNS for rollout in rollouts)
    await agent.aclose()
    print(f"1 episode: {seconds[1]:.2f} s. 64: {seconds[64]:.2f} s, {seconds[64] / seconds[1]:.2f} times as long.")


if __name__ == "__main__":
    asyncio.run(main())
