"""Packs the libraries that a bare GPU machine lacks into one archive, for `check.py --libraries`.

    ./run python tests-backends/gpu/gather.py runs/libraries.tar.xz [NAME ...]

Run it where a package index can be reached. The other machine is taken to be Linux on x86-64 with Python 3.12, torch,
Triton, transformers, accelerate, peft, pytest and the usual libraries for data. Name any further ones that it lacks.
"""

import argparse
import os
import shutil
import subprocess
import tarfile
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
LIBRARIES = {
    "ours": "omegaconf tensordict pyvers orjson starlette uvicorn openpyxl et-xmlfile",
    "data sets": "datasets dill multiprocess",
    "the maths grader": "math-verify latex2sympy2-extended antlr4-python3-runtime==4.13.2",
    "engines": "megatron-core veomni==0.1.12 torchdata fla-core einops",
    "4 bits": "bitsandbytes",
    "Ray": "ray jsonschema jsonschema-specifications referencing rpds-py",
    "the comparison": "trl",
}
UNUSED = ["bin", "ray/jars", "ray/rllib", "ray/serve", "ray/dashboard/client"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("archive", type=Path)
    parser.add_argument("names", nargs="*", help="further libraries; what they depend on is not added")
    args = parser.parse_args()
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["uv"]
    with tempfile.TemporaryDirectory() as folder:
        site, pins = Path(folder, "site"), Path(folder, "pins.txt")
        pins.write_text("\n".join(settings["constraint-dependencies"]))
        command = [os.environ.get("UV", "uv"), "pip", "install", "--quiet", "--no-config", "--no-deps"]
        command += ["--python-version=3.12", "--python-platform=x86_64-manylinux_2_28", f"--target={site}"]
        command += [f"--exclude-newer={settings['exclude-newer']}", f"--constraints={pins}", "--link-mode=copy"]
        subprocess.run([*command, *" ".join(LIBRARIES.values()).split(), *args.names], check=True)
        for name in UNUSED:
            shutil.rmtree(site / name, ignore_errors=True)
        args.archive.parent.mkdir(parents=True, exist_ok=True)
        with tarfile.open(args.archive, "w:xz") as archive:
            archive.add(site, ".")
    print(f"{args.archive}: {args.archive.stat().st_size / 2**20:.0f} MiB")


if __name__ == "__main__":
    main()
