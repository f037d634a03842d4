"""Self-play with no data set. The model writes sentences, and is then asked to put them into capitals.

As the solver it is rewarded for a right answer. As the proposer it is rewarded for a sentence on which the solver's
attempts differ, since there is most to learn from those. The best such sentence is asked again in the next step.

    ./run python examples/loops/self_play.py [key=value ...]
"""

import random
import sys
from difflib import SequenceMatcher

import torch

from rl_config import load_config
from rl_controller import Batch
from rl_trainer import train
from rl_trainer.algorithms import advantages, token_weights

CONFIG = {
    "model": {"path": "HuggingFaceTB/SmolLM2-135M-Instruct"},
    "rollout": {"samples_per_prompt": 4, "max_new_tokens": 24},
    "actor": {"optimizer": {"lr": 2e-5}},
    "trainer": {"steps": 10, "prompts_per_step": 2, "output_dir": "runs/self_play"},
}
TOPICS = ["a dog", "the sea", "a train", "rain", "a garden", "music", "bread", "the moon"]


def likeness(completion, answer):
    return SequenceMatcher(None, completion.strip().upper(), answer).ratio() + (completion.strip() == answer)


def task(sentence, proposal=None):
    """A row, as a data file would hold it. Its further columns come back with each of its samples."""
    return {"prompt": f"Write this in capital letters: {sentence}", "answer": sentence.upper(), "proposal": proposal}


def reinforce_loss(outputs, batch):
    return -(outputs.logprobs * batch.flat("advantages") * batch.flat("weights")).sum(), {}


def loop(session):
    config = session.config
    for step in session.steps():
        # Drawn from the step's number, so that a resumed run draws the same.
        topics = random.Random(step).choices(TOPICS, k=config.trainer.prompts_per_step)
        proposals = session.sample(step, [f"Write one short sentence about {topic}." for topic in topics], score=False)
        sentences = [text.strip().partition("\n")[0] for text in proposals["completion"]]

        tasks = [task(sentence, index) for index, sentence in enumerate(sentences)]
        if "hardest" in session.state:
            tasks.append(task(session.state["hardest"]))
        attempts = session.sample(step, tasks)

        spread = torch.zeros(len(proposals), dtype=torch.float64)
        for rows in attempts.groups():
            index = attempts["row"][rows[0]]["proposal"]
            if index is not None:
                spread[index] = attempts["reward"][rows].std(correction=0)
        session.state["hardest"] = sentences[spread.argmax()]

        batch = Batch.concat([proposals.with_columns(reward=spread), attempts])
        batch = batch.with_tokens(advantages=advantages(batch, config.algorithm), weights=token_weights(batch))
        session.actor.update(batch, reinforce_loss)
        session.publish()
        session.log({"proposer/reward": spread.mean()})


if __name__ == "__main__":
    train(load_config(CONFIG, sys.argv[1:]), rewards=likeness, loop=loop)
