"""Compiles the kernels for a model's sizes and the processor at hand."""

import ctypes
import functools
import os
import subprocess
import tempfile
from pathlib import Path

_FLAGS = ["-std=c++17", "-O3", "-march=native", "-fopenmp", "-shared", "-fPIC"]
_TYPES = {"address": ctypes.c_void_p, "size": ctypes.c_int64, "int": ctypes.c_int, "float": ctypes.c_float}
_ARGUMENTS = {
    "attend": "address size address address address " + "address size " * 3 + "address float float address int",
    "convolve": "address address size size size address address address address",
    "scan": "address address size size size size size address address address address address int address int",
    "normalise": "address size size address float float address",
    "rotate": "address size size size address address",
    "linear": "address size size address address size int address address size int",
}


@functools.cache
def library(**sizes: int) -> ctypes.CDLL:
    """It takes a few seconds. Nothing is kept on disk, where another kind of processor might find it."""
    here = Path(__file__).parent
    with tempfile.TemporaryDirectory() as folder:
        output, defines = Path(folder, "kernels.so"), [f"-D{name}={size}" for name, size in sizes.items()]
        included = [
            part for name in ("attention", "layer", "recurrence") for part in ("-include", here / f"{name}.cpp")
        ]
        sources = [*included, here / "linear.cpp"]
        command = [os.environ.get("CXX", "g++"), *_FLAGS, *defines, *map(str, sources), "-o", str(output)]
        compiler = subprocess.run(command, capture_output=True, text=True, check=False, timeout=300)
        if compiler.returncode:
            errors = [line for line in compiler.stderr.splitlines() if "error" in line]
            raise RuntimeError(errors[0] if errors else f"{command[0]} failed. {compiler.stderr}")
        kernels = ctypes.CDLL(str(output))
    for name, arguments in _ARGUMENTS.items():
        if hasattr(kernels, name):
            getattr(kernels, name).argtypes = [_TYPES[argument] for argument in arguments.split()]
    return kernels
