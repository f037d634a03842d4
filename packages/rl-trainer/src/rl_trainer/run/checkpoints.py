"""A run's checkpoints. Each lists its files and their checksums, so that damage is known before anything loads."""

import contextlib
import fcntl
import json
import logging
import re
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rl_config import ConfigError
from rl_trainer.run.files import delete, remove_folder, step_name, write_folder

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_MANIFEST = "checkpoint.json"

Checksums = Callable[[Path, Sequence[str]], dict[str, int]]
"""Gives the CRC-32 of each of these files in a folder. A run has its ranks read them, each those that it wrote."""


def read_checksums(folder: Path, names: Sequence[str]) -> dict[str, int]:
    """`Checksums` that this process reads by itself."""

    def of(name: str) -> int:
        checksum = 0
        with (folder / name).open("rb") as file:
            while chunk := file.read(2**22):
                checksum = zlib.crc32(chunk, checksum)
        return checksum

    with ThreadPoolExecutor(16) as threads:
        return dict(zip(names, threads.map(of, names), strict=True))


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def path(self, step: int) -> Path:
        return self._folder / step_name(step)

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"step-(\d{6,})", path.name) for path in self._folder.glob("step-*"))
        return sorted(int(name[1]) for name in names if name)

    def last_whole(self, checksums: Checksums | None = read_checksums) -> int:
        """The step to resume after, or 0 if nothing was saved. Without `checksums` it is only a first, quiet look."""
        faults: list[str] = []
        for step in reversed(self.steps()):
            with _locked(self.path(step), fcntl.LOCK_SH):
                fault = self.fault(step, checksums)
            if fault and step not in self.steps():
                return self.last_whole(checksums)  # A run has pruned it meanwhile, so there is a newer one.
            if not fault:
                for passed_over in faults if checksums else ():
                    log.warning("%s Resuming after step %d instead.", passed_over, step)
                return step
            faults.append(f"Checkpoint {self.path(step)} is damaged: {fault}.")
        if faults:
            raise ConfigError(f"{faults[0]} There is no whole one. Restore it, or choose another trainer.output_dir.")
        return 0

    @contextlib.contextmanager
    def held(self, step: int) -> Iterator[None]:
        """Inside, no run prunes this checkpoint. A later save does."""
        with _locked(self.path(step), fcntl.LOCK_SH):
            if step not in (steps := self.steps()):
                others = f", only of {', '.join(map(str, steps))}" if steps else ""
                raise ConfigError(f"{self._folder.parent} has no checkpoint of step {step}{others}.")
            yield

    def save(self, step: int, write: Callable[[Path], None], checksums: Checksums = read_checksums) -> None:
        def write_all(folder: Path) -> None:
            write(folder)
            sizes = {str(file.relative_to(folder)): file.stat().st_size for file in folder.rglob("*") if file.is_file()}
            sums = _checksums_of(folder, sizes, checksums)
            manifest = {"format_version": FORMAT_VERSION, "step": step, "files": sizes, "crc32": sums}
            (folder / _MANIFEST).write_text(json.dumps(manifest, indent=2, sort_keys=True))

        for leftover in self._folder.glob(".step-*"):
            if re.fullmatch(r"\.step-\d+\.(partial|removed)", leftover.name):
                delete(leftover)
        self._remove(step)
        write_folder(self.path(step), write_all)

    def prune(self, step: int, keep: int, spare: Collection[int]) -> None:
        """Steps after `step` go too: they are the damaged ones that a resume passed over."""
        steps = self.steps()
        for other in set(steps) - {*spare, *[other for other in steps if other <= step][-keep:]}:
            with contextlib.suppress(BlockingIOError), _locked(self.path(other), fcntl.LOCK_EX | fcntl.LOCK_NB):
                self._remove(other)

    def _remove(self, step: int) -> None:
        """What the user put into a checkpoint moves to a folder beside it."""
        folder = self.path(step)
        try:
            ours = {_MANIFEST, *json.loads((folder / _MANIFEST).read_text())["files"]}
        except (OSError, ValueError, KeyError, TypeError):
            ours = set()
        if ours and not folder.is_symlink():
            for file in [file for file in folder.rglob("*") if file.is_symlink() or file.is_file()]:
                name = str(file.relative_to(folder))
                if not any(listed == name or listed.startswith(f"{name}/") for listed in ours):
                    (kept := self._folder / f"kept-from-{folder.name}" / name).parent.mkdir(parents=True, exist_ok=True)
                    file.rename(kept)
        remove_folder(folder)

    def fault(self, step: int, checksums: Checksums | None = read_checksums) -> str | None:
        """What is wrong with a checkpoint, if anything is. Without `checksums`, its tensors go by size alone."""
        folder = self.path(step)
        try:
            manifest = json.loads((folder / _MANIFEST).read_text())
            version = int(manifest["format_version"])
            if version <= FORMAT_VERSION:
                sizes, written = dict(manifest["files"]), dict(manifest["crc32"])
        except (OSError, ValueError, KeyError, TypeError):
            return f"{_MANIFEST} can't be read"
        if version > FORMAT_VERSION:
            raise ConfigError(f"{folder} has format version {version}, which needs a newer rl-trainer.")
        for name, size in sizes.items():
            if not (folder / name).is_file() or (folder / name).stat().st_size != size:
                return f"{name} is missing or has the wrong size"
        changed = [
            name for name, found in _checksums_of(folder, sizes, checksums).items() if written.get(name) != found
        ]
        return f"{min(changed)} has changed since it was written" if changed else None


@contextlib.contextmanager
def _locked(checkpoint: Path, how: int) -> Iterator[None]:
    """Holds the manifest's lock, if there is a manifest and the file system has locks."""
    with contextlib.ExitStack() as stack:
        try:
            # NFS gives an exclusive lock only on a file that is open for writing.
            manifest = stack.enter_context((checkpoint / _MANIFEST).open("r+b" if how & fcntl.LOCK_EX else "rb"))
            fcntl.flock(manifest, how)
        except BlockingIOError:
            raise
        except OSError:
            pass
        yield


def _checksums_of(folder: Path, names: Collection[str], checksums: Checksums | None) -> dict[str, int]:
    """The JSON files are small, and are read here. The others go to `checksums`, or else are left out."""
    small = [name for name in names if name.endswith(".json")]
    large = [name for name in names if not name.endswith(".json")]
    return read_checksums(folder, small) | (checksums(folder, large) if checksums and large else {})


def run_of(source: Path) -> tuple[Path, int | None] | None:
    """The run folder that `source` is, or that it is a checkpoint of, with that step."""
    run, step = source, None
    if source.parent.name == "checkpoints" and (number := source.name.removeprefix("step-")).isdecimal():
        run, step = source.parents[1], int(number)
    return (run, step) if (run / "run.json").is_file() else None
