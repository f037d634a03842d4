"""A seccomp filter against the system calls that namespaces and resource limits don't contain."""

import errno
import socket
import struct

# Each machine's AUDIT_ARCH, and its column in the numbers below.
MACHINES = {"x86_64": (0xC000003E, 0), "aarch64": (0xC00000B7, 1)}

_DENIED = {
    # They reach into another process, such as the one that checks the program.
    "ptrace": (101, 117),
    "process_vm_readv": (310, 270),
    "process_vm_writev": (311, 271),
    "pidfd_getfd": (438, 438),
    # They hold memory that counts against no limit. In a namespace of its own, a program could mount more.
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "shmget": (29, 194),
    "msgget": (68, 186),
    "semget": (64, 190),
    "mq_open": (240, 180),
    "unshare": (272, 97),
    "setns": (308, 268),
    # The user's keyring and the kernel's log are the same in every namespace.
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    "syslog": (103, 116),
    # Large parts of the kernel that no program needs.
    "bpf": (321, 280),
    "perf_event_open": (298, 241),
    "userfaultfd": (323, 282),
    "io_uring_setup": (425, 425),
}
_SOCKET, _CLONE, _CLONE3 = (41, 198), (56, 220), (435, 435)
_CLONE_NEWUSER = 0x10000000
_FIRST_X32_NUMBER = 0x40000000

# Classic BPF's instructions, the offsets in `struct seccomp_data`, and the filter's verdicts.
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT = 0, 4, 16
_ALLOW, _FAIL_WITH = 0x7FFF0000, 0x00050000


def seccomp_filter(machine: str) -> bytes:
    """The program for bubblewrap's `--seccomp`, on one of `MACHINES`."""
    architecture, column = MACHINES[machine]
    allow, deny = _instruction(_RETURN, _ALLOW), _instruction(_RETURN, _FAIL_WITH | errno.EPERM)
    first_argument = _instruction(_LOAD, _FIRST_ARGUMENT)
    calls = _instruction(_LOAD, _NUMBER) + _when(_IF_AT_LEAST, _FIRST_X32_NUMBER, deny)
    for numbers in _DENIED.values():
        calls += _when(_IF_EQUAL, numbers[column], deny)
    # Some families, such as a virtual machine's AF_VSOCK, lead out of a network namespace.
    calls += _when(_IF_EQUAL, _SOCKET[column], first_argument + _when(_IF_EQUAL, socket.AF_UNIX, allow) + deny)
    calls += _when(_IF_EQUAL, _CLONE[column], first_argument + _when(_IF_ANY_BIT, _CLONE_NEWUSER, deny) + allow)
    # A filter can't read the flags of clone3. On this error the C library uses clone.
    calls += _when(_IF_EQUAL, _CLONE3[column], _instruction(_RETURN, _FAIL_WITH | errno.ENOSYS))
    return _instruction(_LOAD, _ARCHITECTURE) + _when(_IF_EQUAL, architecture, calls + allow) + deny


def _instruction(code: int, value: int, skip_if_false: int = 0) -> bytes:
    return struct.pack("HBBI", code, 0, skip_if_false, value)


def _when(test: int, value: int, body: bytes) -> bytes:
    return _instruction(test, value, len(body) // 8) + body
