"""What a step trains on, and its file, which `rollout_only` writes and `train_only` reads."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import safetensors
import safetensors.torch
import torch

from rl_config import ConfigError
from rl_controller import ROUTES, Batch, Trajectory
from rl_controller.media import Media
from rl_trainer.errors import TrainingError
from rl_trainer.metrics import Metrics
from rl_trainer.run.files import json_line, write_bytes
from rl_trainer.sampling.episodes import Episode
from rl_trainer.sampling.metrics import training_metrics

FORMAT_VERSION = 1
DRIVER_COLUMNS = frozenset({"row", "source", "completion"})
"""These may be large, and need not be fit to leave the driver's process, so no engine gets them."""
_LENGTHS = "/lengths"


@dataclass(frozen=True)
class Experience:
    batch: Batch
    """The scored and failed episodes, with their `reward`. The others count in no baseline and in no denominator."""
    metrics: Metrics
    records: list[dict[str, Any]]
    """The lines of the step's samples file."""
    episodes: Sequence[Episode] = ()
    """None are kept in a saved batch."""

    @classmethod
    def of(cls, episodes: Sequence[Episode]) -> Self:
        scored = [episode for episode in episodes if episode.kept and episode.score.reward is not None]
        rows = [(episode, trajectory) for episode in scored for trajectory in episode.trajectories]
        if not rows:
            raise TrainingError(f"None of the {len(episodes)} episodes has both a reward and a turn of the model.")
        columns = {"reward": [episode.score.reward for episode, _ in rows]}
        if greedy := [episode.greedy.reward for episode, _ in rows if episode.greedy]:
            columns["greedy_reward"] = greedy
        tensors = {name: torch.tensor(values, dtype=torch.float64) for name, values in columns.items()}
        batch = _batch_of(rows).with_columns(**tensors, failed=torch.tensor([e.score.failed for e, _ in rows]))
        return cls(batch, training_metrics(episodes), [episode.record() for episode in episodes], episodes)

    @classmethod
    def unscored(cls, episodes: Sequence[Episode]) -> Self:
        """Of episodes that no reward was asked about."""
        rows = [(episode, trajectory) for episode in episodes for trajectory in episode.trajectories]
        if not rows:
            raise TrainingError(
                f"None of the {len(episodes)} episodes has a turn of the model. {episodes[0].score.error}"
            )
        failed = torch.tensor([episode.rollout.error is not None for episode, _ in rows])
        return cls(
            _batch_of(rows).with_columns(failed=failed), {}, [episode.record() for episode in episodes], episodes
        )

    def save(self, file: Path, vocabulary: str) -> None:
        """As safetensors: each column's values, a ragged one's lengths beside them, and the rest as JSON bytes."""
        tensors = {}
        for name in map(str, self.batch.batch.keys()):
            column = self.batch[name]
            tensors[name] = self.batch.flat(name) if column.is_nested else column
            if column.is_nested:
                tensors[name + _LENGTHS] = torch.tensor(self.batch.lengths(name))
        rest = {"versions": self.batch["versions"], "metrics": self.metrics, "records": self.records}
        if "media" in self.batch:
            rest["media"] = [media and media.digest for media in self.batch["media"]]
            tensors |= {f"media/{m.digest}/{n}": x for m in {*self.batch["media"]} if m for n, x in m.tensors.items()}
        tensors["json"] = torch.frombuffer(bytearray(json_line(rest).encode()), dtype=torch.uint8)
        metadata = {"format_version": str(FORMAT_VERSION), "vocabulary": vocabulary}
        # A server that returns only text leaves no log-probs, and ids that were made from that text.
        metadata["sampled_ids"] = json.dumps(not self.batch.flat("sampler_logprobs").isnan().any())
        write_bytes(file, safetensors.torch.save(tensors, metadata))

    @classmethod
    def load(cls, file: Path) -> Self:
        tensors = safetensors.torch.load(file.read_bytes())
        rest = json.loads(tensors.pop("json").numpy().tobytes())
        stored: dict[str, dict[str, torch.Tensor]] = {}
        for _, digest, name in [key.split("/") for key in tensors if key.startswith("media/")]:
            stored.setdefault(digest, {})[name] = tensors.pop(f"media/{digest}/{name}")
        media = {digest: Media(digest, own) for digest, own in stored.items()}
        objects = {"media": [digest and media[digest] for digest in rest["media"]]} if "media" in rest else {}
        columns = {
            name: list(values.split(tensors[name + _LENGTHS].tolist())) if name + _LENGTHS in tensors else values
            for name, values in tensors.items()
            if not name.endswith(_LENGTHS)
        }
        return cls(
            Batch.from_dict(columns, {"versions": rest["versions"], **objects}), rest["metrics"], rest["records"]
        )


def model_inputs(batch: Batch) -> Batch:
    """The columns that a forward pass reads."""
    tensors = [name for name in ("prompt_ids", "response_ids", "loss_mask", "group_id", *ROUTES) if name in batch]
    return batch.select(tensors, {"media"} & {*batch.non_tensor_batch}, [])


def without_routes(batch: Batch) -> Batch:
    return batch.select([name for name in map(str, batch.batch.keys()) if name not in ROUTES])


def _batch_of(rows: Sequence[tuple[Episode, Trajectory]]) -> Batch:
    texts: dict[str, list[Any]] = {
        "row": [episode.prompt.example.columns for episode, _ in rows],
        "source": [episode.prompt.example.source for episode, _ in rows],
        "completion": [episode.rollout.completion for episode, _ in rows],
    }
    batch = Batch.from_trajectories([trajectory for _, trajectory in rows])
    return batch.select(non_tensor_batch_keys=batch.non_tensor_batch.keys() - DRIVER_COLUMNS).union(
        Batch.from_dict(non_tensors=texts)
    )


def check_file(file: Path, vocabulary: str) -> None:
    """Refuses a batch that is damaged, too new, or in other token ids. Only its header is read."""
    try:
        with safetensors.safe_open(file, "pt") as opened:
            metadata = opened.metadata() or {}
        version = int(metadata["format_version"])
    except (safetensors.SafetensorError, OSError, KeyError, ValueError) as error:
        raise ConfigError(f"trainer.replay: {file} is damaged: {error}.") from None
    if version > FORMAT_VERSION:
        raise ConfigError(f"trainer.replay: {file} has format version {version}, which needs a newer rl-trainer.")
    if metadata.get("sampled_ids") == "false":
        raise ConfigError(
            f"trainer.replay: {file} came from a server that returns no token ids, so it can't be trained on. "
            "Sample with vLLM or with rollout.backend=local."
        )
    if metadata.get("vocabulary") != vocabulary:
        raise ConfigError(f"trainer.replay: {file} was sampled with another vocabulary than that of model.path.")
