"""Where a run starts: at step 0, at a checkpoint of its own, or at the one that `trainer.resume_from` names."""

import contextlib
import json
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rl_config import Config, ConfigError, ModelConfig, critic_settings, has_critic, load_stored
from rl_trainer.data.pools import ALL_ROWS
from rl_trainer.run import origin
from rl_trainer.run.checkpoints import Checkpoints, Checksums, run_of
from rl_trainer.run.divergence import diverged_after
from rl_trainer.run.identity import pool_checksums

log = logging.getLogger(__name__)

STATE_FILE = "algorithm.json"
CURSOR_FILE = "cursor.json"
_KEY = "trainer.resume_from"


@dataclass(frozen=True)
class StartingPoint:
    step: int = 0
    """The last finished step."""
    checkpoint: Path | None = None
    state: Mapping[str, Any] = field(default_factory=dict)
    """The loop's own."""
    cursor: Mapping[str, Any] = field(default_factory=dict)
    """The place in the data."""


def at_checkpoint(run: Path, step: int) -> StartingPoint:
    checkpoint = Checkpoints(run / "checkpoints").path(step)
    if (checkpoint / CURSOR_FILE).is_file():
        cursor = json.loads((checkpoint / CURSOR_FILE).read_text())
    else:
        # The file is optional in format 1: without it, each step has taken equally many rows.
        cursor = {ALL_ROWS: {"position": step * load_stored(run / "config.yaml").trainer.prompts_per_step}}
    return StartingPoint(step, checkpoint, json.loads((checkpoint / STATE_FILE).read_text()), cursor)


class Parent:
    """The run that `trainer.resume_from` names. It is only read."""

    def __init__(self, config: Config) -> None:
        self._config, source = config, Path(str(config.trainer.resume_from))
        if not (found := run_of(source)):
            advice = " To start from a model's weights alone, name it as model.path." if source.exists() else ""
            raise ConfigError(f"{_KEY}: {source} is not a run folder, or a checkpoint in one.{advice}")
        self.run, self._named_step = found
        if Path(str(config.trainer.output_dir)).resolve().is_relative_to(self.run.resolve()):
            raise ConfigError(f"{_KEY} leaves {self.run} as it is, so choose a trainer.output_dir outside it.")
        self._saved = load_stored(self.run / "config.yaml")
        if self._saved.trainer.mode == "rollout_only":
            raise ConfigError(f"{_KEY}: {self.run} has trainer.mode=rollout_only, so it trained no model.")
        if config.trainer.mode == "rollout_only":
            raise ConfigError(
                f"{_KEY} needs a model to train, and trainer.mode=rollout_only loads none. "
                f"Write the model with `rl export {source}`, and name that as model.path."
            )
        begins_dpo = config.algorithm.name == "dpo" and self._saved.algorithm.name != "dpo"
        if begins_dpo and config.model.path == self._saved.model.path:
            raise ConfigError(
                f"{_KEY}: DPO's reference is model.path, which is the model from before {self.run} trained it. "
                f"Leave {_KEY} out, and set model.path to that run's result, such as {self.run / 'model'}."
            )
        self._check_adapter(self._saved.model, config.model, "model")
        if has_critic(self._saved) and has_critic(config):
            self._check_adapter(critic_settings(self._saved)[0], critic_settings(config)[0], "critic.model")

    @property
    def revision(self) -> str | None:
        """The commit of the hub model that it trained, if the new run names that model too."""
        return self._saved.model.revision if self._saved.model.path == self._config.model.path else None

    @contextlib.contextmanager
    def held(self, contents: Mapping[str, str], checksums: Checksums | None) -> Iterator[StartingPoint]:
        """Its checkpoint, which it doesn't prune meanwhile. `contents` are the new run's."""
        checkpoints, steps = Checkpoints(self.run / "checkpoints"), self._config.trainer.steps
        step = checkpoints.last_whole(checksums) if self._named_step is None else self._named_step
        if not checkpoints.steps():
            raise ConfigError(f"{_KEY}: {self.run} has no checkpoint yet.")
        with checkpoints.held(step):
            if self._named_step is not None and (fault := checkpoints.fault(step, checksums)):
                raise ConfigError(f"{_KEY}: checkpoint {checkpoints.path(step)} is damaged: {fault}.")
            if diverged_after(self.run, step):
                raise ConfigError(f"{_KEY}: {self.run} diverged at step {step}. Name an earlier checkpoint.")
            if steps <= step:
                raise ConfigError(
                    f"trainer.steps is {steps}, but {_KEY} is at step {step}, and the new run counts on from there. "
                    f"For {steps} more steps, set trainer.steps={step + steps}."
                )
            yield self._adapted(at_checkpoint(self.run, step), contents)

    def check_weights(self, checkpoint: Path, records: Mapping[str, origin.ModelRecord]) -> None:
        """Refuses models that the checkpoint's weights don't fit. It reads configurations, and no weight."""
        saved, models = origin.read_origin(self.run)["models"], origin.models_of(self._config)
        for role, key in ("actor", "model.path"), ("critic", "critic.model.path"):
            if key not in models:
                continue
            if not (checkpoint / role).is_dir():
                log.warning("%s has no %s, so the new run's starts untrained.", self.run, role)
                continue
            was = saved.get(key) or origin.ModelRecord(path=str(origin.models_of(self._saved)[key].path))
            if not (difference := origin.difference(key, was, records[key])):
                continue
            refusal = f"{_KEY}: the weights in {checkpoint} don't fit {key}={models[key].path}"
            remedy = f"They were trained from {was['path']}."
            if models[key].lora.rank:
                raise ConfigError(f"{refusal}: an adapter needs its base, and {difference}. {remedy}")
            trained = origin.models_of(self._saved)[key]
            if misfit := _misfit(checkpoint / role, models[key]) or _other_token(trained, models[key]):
                raise ConfigError(f"{refusal}: {misfit}. {remedy}")

    def _adapted(self, start: StartingPoint, contents: Mapping[str, str]) -> StartingPoint:
        """Without what belongs to settings that the new run has changed."""
        saved_contents = json.loads((self.run / "run.json").read_text())["contents"]
        start = replace(start, cursor=_places_kept(start.cursor, saved_contents, contents))
        if self._saved.algorithm.kl_coef != self._config.algorithm.kl_coef:
            start = replace(start, state={name: value for name, value in start.state.items() if name != "kl_coef"})
        return start

    def _check_adapter(self, saved: ModelConfig, new: ModelConfig, key: str) -> None:
        for name, was in vars(saved.lora).items():
            if (now := getattr(new.lora, name)) != was:
                raise ConfigError(
                    f"{_KEY}: the weights of {self.run} were trained with {key}.lora.{name}={was}, not {now}. "
                    f"Set that, or write the model with `rl export {self.run}` and name it as model.path."
                )


def _places_kept(cursor: Mapping[str, Any], saved: Mapping[str, str], contents: Mapping[str, str]) -> dict[str, Any]:
    """The place in each of the new run's pools whose rows the parent had too, under whichever name."""
    before, places = pool_checksums(saved), {}
    for name, checksum in pool_checksums(contents).items():
        same = [old for old in (name, *before) if old in cursor and before.get(old) == checksum]
        if same:
            places[name] = cursor[same[0]]
    return places


def _misfit(saved: Path, model: ModelConfig) -> str | None:
    """How the saved tensors differ from the model's. A critic's head is its own, and is left out."""
    from rl_controller.models import load_skeleton

    shapes = json.loads((saved / "weights" / "index.json").read_text())["shapes"]
    wanted = {name: list(parameter.shape) for name, parameter in load_skeleton(model).named_parameters()}
    for name, shape in shapes.items():
        if name in wanted and wanted[name] != shape:
            return f"{name} has the shape {shape} there, and {wanted[name]} in the model"
    heads = ("lm_head.", "score.") if saved.name == "critic" else ()
    odd = sorted(name for name in wanted.keys() ^ shapes.keys() if not name.startswith(heads))
    return f"only one of them has {odd[0]}" if odd else None


def _other_token(trained: ModelConfig, model: ModelConfig) -> str | None:
    """A token that the weights know by another id than the model's tokenizer gives it."""
    from rl_controller.models import load_tokenizer

    try:
        before = load_tokenizer(trained).get_vocab()
    except ConfigError:
        log.warning("%s is gone, so its tokenizer can't be compared with that of %s.", trained.path, model.path)
        return None
    now = load_tokenizer(model).get_vocab()
    changed = sorted((number, token) for token, number in before.items() if now.get(token) != number)
    return f"its tokenizer doesn't give {changed[0][1]!r} the id {changed[0][0]}" if changed else None
