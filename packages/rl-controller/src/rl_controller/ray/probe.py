"""What the driver asks each host. It travels by value and imports only the standard library.

So it starts in a moment, and also on a host that lacks this package or has another version of it.
"""

import asyncio
import hashlib
import os
from importlib import metadata, util
from pathlib import Path

Address = tuple[str, int]


class Probe:
    def versions(self, distributions: list[str]) -> dict[str, str]:
        """Of those that are installed."""
        found = {}
        for name in distributions:
            try:
                # A head without GPUs may have another build of the same torch, such as 2.14.0+cpu.
                found[name] = metadata.version(name).partition("+")[0]
            except metadata.PackageNotFoundError:
                continue
            if name.startswith("rl-"):
                # Clones at different commits have the same version.
                found[name] += f" (source {_digest(name.replace('-', '_'))})"
        return found

    def missing(self, paths: list[str]) -> list[str]:
        return [path for path in paths if not os.path.exists(path)]

    def unreachable(self, peers: list[Address], seconds: float) -> list[Address]:
        """Those that accept no connection in that time."""

        async def answers(peer: Address) -> bool:
            try:
                _, writer = await asyncio.wait_for(asyncio.open_connection(*peer), seconds)
            except OSError:
                return False
            writer.close()
            return True

        async def ask_all() -> list[bool]:
            return await asyncio.gather(*map(answers, peers))

        return [peer for peer, answered in zip(peers, asyncio.run(ask_all()), strict=True) if not answered]


def _digest(package: str) -> str:
    spec, digest = util.find_spec(package), hashlib.sha256()
    for folder in (spec and spec.submodule_search_locations) or ():
        for file in sorted(Path(folder).rglob("*.py")):
            digest.update(file.read_bytes())
    return digest.hexdigest()[:8]
