"""The files that a program sees under bubblewrap: the interpreter and the system's libraries, all read-only."""

import os
import site
import sys
from pathlib import Path

# Not all of /usr: containers often keep their application in /usr/src or /usr/local.
_SYSTEM = "/bin /lib /lib64 /usr/bin /usr/lib /usr/lib64 /usr/share/zoneinfo /etc/ld.so.cache".split()
_DEVICES = "/dev/null /dev/zero /dev/random /dev/urandom".split()


def interpreter() -> str:
    """This process's Python, outside any virtual environment."""
    return os.path.realpath(sys.executable if sys.prefix == sys.base_prefix else sys._base_executable)  # type: ignore[attr-defined]


def package_folders() -> list[str]:
    """Where this environment's packages are installed. An editable install's source is elsewhere."""
    return [os.path.realpath(folder) for folder in site.getsitepackages() if os.path.isdir(folder)]


def mount_options(disk_bytes: int, packages: list[str]) -> list[str]:
    """bubblewrap's options, in the order in which it has to mount."""
    options = ["--perms", "1777", "--size", str(disk_bytes), "--tmpfs", "/tmp", "--chdir", "/tmp", "--dir", "/dev"]
    for device in _DEVICES:
        options += ["--dev-bind", device, device]
    options += ["--symlink", "/tmp", "/dev/shm"]
    prefix = Path(sys.base_prefix).resolve()
    shown = [*_SYSTEM, interpreter(), str(prefix / "lib"), str(prefix / sys.platlibdir)]
    for path in dict.fromkeys(shown):
        if os.path.islink(path) and path in _SYSTEM[:3]:
            options += ["--symlink", os.readlink(path), path]
        elif os.path.exists(path):
            options += [*_parents(path), "--ro-bind", path, path]
    # The interpreter's own packages lie among its libraries.
    for folder in dict.fromkeys(map(os.path.realpath, site.getsitepackages([str(prefix)]))):
        if os.path.isdir(folder) and folder not in packages:
            options += [*_parents(folder), "--tmpfs", folder, "--remount-ro", folder]
    for folder in packages:
        options += [*_parents(folder), "--ro-bind", folder, folder]
    return [*options, "--remount-ro", "/"]


def _parents(path: str) -> list[str]:
    """Makes the folders above a mount. Left to bubblewrap, they would be closed to all but their owner."""
    return ["--dir", os.path.dirname(path)]
