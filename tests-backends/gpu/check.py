"""Everything that one GPU can show, with a line for each thing, in under eight minutes.

    python tests-backends/gpu/check.py [NAME ...]

It uses no network and installs nothing. Each check is a process of its own, so a crash or a hang hides no other.
The tests run side by side, and then each benchmark has the GPU to itself.
"""

import argparse
import contextlib
import os
import re
import signal
import subprocess
import sys
import tarfile
import tempfile
import threading
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FEATURES = Path(__file__).resolve().with_name("test_features.py")
EQUALITY = {
    "models": "packages/rl-controller/tests/test_models.py",
    "kinds": "packages/rl-controller/tests/test_kinds.py",
    "engine": "packages/rl-engines/tests/test_*.py",
    "sampler": "packages/rl-rollout/tests/test_local*.py",
    "kernels": "packages/rl-rollout/tests/local_kernel_checks.py",
    "pictures": "packages/rl-rollout/tests/test_sampling_pictures.py",
}
# They interpret and cross-compile the kernels, which takes minutes and shows nothing more on a GPU.
WITHOUT_A_GPU = {ROOT / "packages/rl-rollout/tests/test_local_kernels.py"}
WORKLOADS = ["gsm8k", "context", "reasoning"]
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
OFFLINE |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1"}
DRY = {"RL_DRY_RUN": "1", "CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
SECONDS = 465
TESTS_SHARE = 0.35
# What a benchmark leaves for each one after it.
RESERVED_SECONDS = 70
GAVE_WAY = re.compile(r"^.*which is slow.*$", re.MULTILINE)
MACHINE = """
import torch, transformers, triton
versions = ", ".join(f"{library.__name__} {library.__version__}" for library in (torch, triton, transformers))
print(torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU", versions, sep=", ")
"""


# The checks have process groups of their own, which a Ctrl-C doesn't reach.
interrupted = threading.Event()


@dataclass(frozen=True)
class Check:
    name: str
    arguments: list[str]
    """Python's."""
    alone: bool = False
    by_default: bool = True


def all_checks(dry):
    pytest = ["-m", "pytest", "-q", "--tb=short", "-rfE", "--show-capture=stderr", "-p", "no:cacheprovider"]
    checks = [Check("machine", ["-c", MACHINE + ("" if dry else "torch.ones(1, device='cuda')")])]
    for part, pattern in EQUALITY.items():
        for file in sorted(set(ROOT.glob(pattern)) - WITHOUT_A_GPU):
            name = f"{part}-{file.stem.removeprefix('test_')}" if "*" in pattern else part
            checks.append(Check(f"equality-{name}", [*pytest, str(file)]))
    for name in re.findall(r"^def test_(\w+)", FEATURES.read_text(), re.MULTILINE):
        checks.append(Check(f"feature-{name}", [*pytest, f"{FEATURES}::test_{name}"]))
    workloads, shape = (["smoke"], ["--shape=tiny"]) if dry else (WORKLOADS, [])
    for name in workloads:
        checks.append(Check(f"bench-{name}", ["-m", "rl_trainer", "bench", f"--workload={name}", *shape], alone=True))
    for name in workloads:
        # TRL takes minutes a workload.
        compare = ["benchmarks/compare.py", name, "--steps=3", "--side=ours", "--side=trl", *shape]
        checks.append(Check(f"trl-{name}", compare, alone=True, by_default=False))
    for name in ("16gb", "80gb"):
        # Each takes minutes, and the second 110 GiB of host memory.
        checks.append(Check(f"memory-{name}", ["tests-backends/gpu/one_gpu.py", name], alone=True, by_default=False))
    return checks


def prepare(site, libraries, dry):
    """Returns the checks' environment. `site` is an empty folder, for what this Python lacks."""
    if libraries:
        with tarfile.open(libraries) as archive:
            archive.extractall(site, filter="data")
    installed = {found.name for found in distributions()}
    for file in ROOT.glob("packages/*/pyproject.toml"):
        if (project := tomllib.loads(file.read_text())["project"])["name"] not in installed:
            write_metadata(site, project)
    folders = [*sorted(ROOT.glob("packages/*/src")), site, *filter(None, [os.environ.get("PYTHONPATH")])]
    own = {"PYTHONPATH": os.pathsep.join(map(str, folders)), "PYTHONUNBUFFERED": "1", "COLUMNS": "200"}
    # What a check leaves when it is killed goes with the folder.
    (temporary := site / ".tmp").mkdir()
    own["TMPDIR"] = str(temporary)
    return os.environ | OFFLINE | own | (DRY if dry else {})


def write_metadata(site, project):
    """What installing would record of one of our packages. Engines are found through it."""
    name, version = project["name"], project["version"]
    (folder := site / f"{name.replace('-', '_')}-{version}.dist-info").mkdir()
    (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    lines = []
    for group, points in project.get("entry-points", {}).items():
        lines += [f"[{group}]", *(f"{point} = {target}" for point, target in points.items())]
    (folder / "entry_points.txt").write_text("\n".join(lines))


def run(check, environment, deadline):
    """Returns whether it passed, its line, and all that it printed."""
    began = time.monotonic()
    if deadline <= began or interrupted.is_set():
        return False, f"FAILED {check.name:32}  no time was left to start it", ""
    variables = environment if check.alone else environment | {"OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        streams = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err}
        process = subprocess.Popen(
            [sys.executable, *check.arguments], cwd=ROOT, env=variables, process_group=0, **streams
        )
        while (status := process.poll()) is None and time.monotonic() < deadline and not interrupted.is_set():
            time.sleep(0.2)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        output, errors = (text_of(stream) for stream in (out, err))
    passed, summary = verdict(check, status, output, errors)
    line = f"{'ok' if passed else 'FAILED':7}{check.name:32}{time.monotonic() - began:4.0f} s  {summary}"
    return passed, line, f"{output}\n{errors}"


def text_of(stream):
    stream.seek(0)
    return stream.read().decode(errors="replace").strip()


def verdict(check, status, output, errors):
    """Whether a check passed, and why, on one line. A `status` of None means that its time ran out."""
    last_output, last_error = (text.rpartition("\n")[2] for text in (output, errors))
    if status is None:
        return False, f"out of time, at: {(last_output or last_error)[-200:]}"
    if failure := re.search(r"^(?:FAILED|ERROR) \S*?(\w+(\.py)?(\[.*?\])?( - .*)?)$", output, re.MULTILINE):
        return False, f"{last_output}; the first: {failure[1][:200]}"
    if status:
        return False, f"status {status}: {(last_error or last_output)[:300]}"
    if not check.alone:
        return True, last_output
    figures = "; ".join([*re.findall(r"^.*: multiplies at .*[^.\n]", errors, re.MULTILINE), *output.splitlines()])
    if gave_way := GAVE_WAY.search(errors):
        return False, f"{figures}; a fast path gave way: {gave_way[0][:200]}"
    return True, figures


def outcomes(checks, environment, began, seconds):
    together, alone = ([check for check in checks if check.alone == kind] for kind in (False, True))
    deadline = began + seconds * (TESTS_SHARE if alone else 1)
    # All at once where there are cores enough, since a test that waited for its turn would be out of time.
    with ThreadPoolExecutor(2 * len(os.sched_getaffinity(0)) - 2 or 1) as pool:
        started = [pool.submit(run, check, environment, deadline) for check in together]
        for future in as_completed(started):
            yield future.result()
    for place, check in enumerate(alone, 1):
        yield run(check, environment, began + seconds - RESERVED_SECONDS * (len(alone) - place))


def main():
    began = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="the checks whose names start so; default: all but trl and memory")
    parser.add_argument("--libraries", type=Path, help="the archive that gather.py wrote")
    parser.add_argument("--log", type=Path, default=Path("runs/gpu-check.log"), help="for all that the checks print")
    parser.add_argument("--seconds", type=float, help=f"the limit for everything; default: {SECONDS}")
    parser.add_argument("--dry-run", action="store_true", help="on the CPU, with a tiny benchmark and an hour's time")
    args = parser.parse_args()
    checks = all_checks(args.dry_run)
    for name in args.names:
        if not any(check.name.startswith(name) for check in checks):
            parser.error(f"no check starts with {name}. There are: {', '.join(check.name for check in checks)}")
    if args.libraries and not args.libraries.is_file():
        parser.error(f"--libraries: {args.libraries} is no file.")
    checks = [own for own in checks if (own.name.startswith(tuple(args.names)) if args.names else own.by_default)]
    seconds, failed = args.seconds or (3600 if args.dry_run else SECONDS), 0
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: interrupted.set())
    args.log.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="rl-gpu-", ignore_cleanup_errors=True) as site, args.log.open("w") as log:
        environment = prepare(Path(site), args.libraries, args.dry_run)
        for passed, line, printed in outcomes(checks, environment, began, seconds):
            failed += not passed
            print(line, flush=True)
            print(f"===== {line}\n{printed}\n", file=log, flush=True)
    print(f"{len(checks) - failed} of {len(checks)} passed in {time.monotonic() - began:.0f} s. See {args.log}.")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
