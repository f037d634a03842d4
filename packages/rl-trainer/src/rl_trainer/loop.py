"""The built-in loops. A loop of your own has the same form: see docs/loops.md."""

from rl_config import Config
from rl_trainer.algorithms import dpo, sft
from rl_trainer.algorithms.update import Updater
from rl_trainer.session.session import Loop, Session


def reinforcement_learning(session: Session) -> None:
    updater = Updater(session)
    for step in session.steps():
        batch = session.sample(step)
        metrics = updater.update(batch, step)
        session.publish()
        session.log(metrics)


def sampling_only(session: Session) -> None:
    for step in session.steps():
        session.sample(step)


def built_in_loop(config: Config) -> Loop:
    if config.trainer.mode == "rollout_only":
        return sampling_only
    return {"sft": sft.loop, "dpo": dpo.loop}.get(config.algorithm.name, reinforcement_learning)
