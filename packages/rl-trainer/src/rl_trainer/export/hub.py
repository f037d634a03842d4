"""Uploads an export to the Hugging Face hub, or to the server that `HF_ENDPOINT` names."""

import json
import logging
import tempfile
import textwrap
from pathlib import Path, PurePath

from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from rl_config import ConfigError
from rl_config.support.redaction import redacted, remember
from rl_trainer.errors import TrainingError
from rl_trainer.export import card
from rl_trainer.export.folder import Export, is_weight_file

log = logging.getLogger(__name__)


def check_push(repository: str) -> None:
    """What can be known before the export is written, and without the network."""
    try:
        validate_repo_id(repository)
    except HFValidationError:
        raise ConfigError(f"--push: {repository} is not a repository's name, such as owner/name.") from None
    if not (token := get_token()):
        raise ConfigError("--push needs a token that may write. Run `hf auth login`, or set HF_TOKEN.")
    remember(token)


def push(export: Export, repository: str, public: bool) -> str:
    """Uploads the model's own files in one commit, and returns the repository's address."""
    try:
        return _push(HfApi(), export, repository, public)
    except ConfigError:
        raise
    except Exception as error:  # The client lets those of its HTTP library through, which differs between versions.
        cause = textwrap.shorten(redacted(str(error)), 400, placeholder=" ...")
        raise TrainingError(f"The model is in {export.folder}, but the upload failed: {cause}") from error


def _push(api: HfApi, export: Export, repository: str, public: bool) -> str:
    address = api.create_repo(repository, private=not public, exist_ok=True)
    found = api.model_info(repository := address.repo_id)
    if not (public or found.private):
        raise ConfigError(f"--push: {repository} is public. Add --public, or name a private or new repository.")
    if public and found.private:
        log.warning("%s was private, and stays so, since its earlier commits would become public too.", repository)
    files, present = set(export.files), {file.rfilename for file in found.siblings or ()}
    stale = sorted(name for name in present - files if is_weight_file(name))
    # The hub keeps its own list of large files there.
    files -= {".gitattributes"}
    if card.NAME in present:
        with tempfile.TemporaryDirectory() as scratch:
            there = api.hf_hub_download(repository, card.NAME, revision=found.sha, local_dir=scratch)
            if card.is_the_users(Path(there)):
                files.discard(card.NAME)
                log.warning("The card of %s is yours, so it stays as it is.", repository)
    added = [CommitOperationAdd(name, _public(export.folder / name)) for name in sorted(files)]
    changes: list[CommitOperation] = [*added, *map(CommitOperationDelete, stale)]
    api.create_commit(repository, changes, commit_message="Upload the model with rl export", parent_commit=found.sha)
    return str(address)


def _public(file: Path) -> Path | bytes:
    """What is uploaded for a file. An adapter names its base by its path, of which only the last part goes out."""
    if file.name != "adapter_config.json":
        return file
    settings = json.loads(file.read_bytes())
    base = settings.get("base_model_name_or_path")
    if base and (PurePath(base).is_absolute() or base.startswith(".") or base.count("/") > 1):
        settings["base_model_name_or_path"] = PurePath(base).name
    return json.dumps(settings, indent=2).encode()
