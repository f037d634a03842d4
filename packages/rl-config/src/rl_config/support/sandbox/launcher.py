"""The first Python that runs inside bubblewrap: it takes on the limits, and then runs the program.

It is handed to the interpreter as text, and can import only the standard library. The program is the start of stdin.
"""

import os
import resource
import site
import sys

PROGRAM = "/tmp/main.py"
_OPEN_FILES = 256


def limit(user: int, memory_bytes: int, processes: int) -> None:
    if os.getuid() != user:
        os.setgroups([])
        os.setresgid(user, user, user)
        os.setresuid(user, user, user)
    for kind, most in (
        (resource.RLIMIT_AS, memory_bytes),
        (resource.RLIMIT_NPROC, processes),
        (resource.RLIMIT_NOFILE, _OPEN_FILES),
        # Unlike 0, a limit of one byte also keeps a crash from the machine's collector of core dumps.
        (resource.RLIMIT_CORE, 1),
    ):
        inherited = resource.getrlimit(kind)[1]
        lowest = most if inherited == resource.RLIM_INFINITY else min(most, inherited)
        resource.setrlimit(kind, (lowest, lowest))


def main() -> None:
    started, code_bytes, user, memory_bytes, processes = map(int, sys.argv[1:6])
    limit(user, memory_bytes, processes)
    code = b""
    while len(code) < code_bytes:
        code += os.read(0, code_bytes - len(code)) or sys.exit("The program didn't arrive.")
    with open(PROGRAM, "wb") as file:
        file.write(code)
    sys.path += sys.argv[6:]
    sys.argv = [PROGRAM]
    site.setquit()  # Defines `exit` and `quit`, which `python -S` lacks.
    module = sys.modules["__main__"] = type(sys)("__main__")
    module.__file__ = PROGRAM
    os.write(started, b".")
    os.closerange(3, max(started + 1, _OPEN_FILES))
    try:
        exec(compile(code, PROGRAM, "exec"), vars(module))
    except Exception as error:
        # Without this function's frame.
        error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
        sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(1)


if __name__ == "__main__":
    main()
