"""Several hosts on this machine, joined only to each other. It needs root.

A host has its own network, name, processes, /tmp and /dev/shm. A veth pair joins it to a bridge, which lies in a
namespace too. Nothing is added to the machine's own network or mounts, and all of it ends when a pipe from this
process closes, also if this process is killed.
"""

import contextlib
import os
import shlex
import subprocess
import sys
from pathlib import Path

import psutil

INTERFACE = "cluster0"
_REPOSITORY = Path(__file__).parents[1]
_OWN_PROCESSES = ["--pid", "--fork", "--kill-child", "--mount-proc"]


class _Namespaces:
    """Namespaces that last as long as their first process, which runs `setup` and then waits for its input to end."""

    def __init__(self, unshare, setup):
        command = [*unshare, *_OWN_PROCESSES, "bash", "-ec", f"{setup}\necho ready\nread _"]
        pipe = subprocess.PIPE
        self._holder = psutil.Popen(command, stdin=pipe, stdout=pipe, text=True, start_new_session=True)
        if self._holder.stdout.readline() != "ready\n":
            self.close()
            raise RuntimeError(f"Hosts need root, iproute2 and util-linux. This failed: {shlex.join(command)}")
        self.first = next(process for process in self._holder.children(recursive=True) if process.name() == "bash")
        self.enter = ["nsenter", f"--target={self.first.pid}", "--net", "--mount", "--pid", "--uts"]

    def shell(self, script):
        subprocess.run([*self.enter, "bash", "-ec", script], check=True)

    def close(self):
        """The kernel kills every process inside."""
        self._holder.stdin.close()
        self._holder.stdout.close()
        self._holder.wait()


class Host:
    """One host. `folder / "tmp"` is its /tmp, and `variables` is the environment of what it runs."""

    def __init__(self, switch, folder, address, names, shared):
        self.name, self.address, self.folder = folder.name, address, folder
        self.variables = {name: value for name, value in os.environ.items() if not _is_about_this_machine(name)}
        self._switch, self._shared = switch, shared
        (folder / "tmp").mkdir(parents=True)
        # As on Debian, a host's own name leads to loopback.
        lines = [f"{'127.0.1.1' if name == self.name else at} {name}\n" for name, at in names.items()]
        (folder / "hosts").write_text("".join(["127.0.0.1 localhost\n", *lines]))
        (folder / "resolv.conf").write_text("nameserver 127.0.0.1\n")
        switch.shell(f"""
            ip netns add {self.name}
            ip link add {self.name} type veth peer name {INTERFACE} netns {self.name}
            ip link set {self.name} master switch
            ip -n {self.name} address add {address}/24 dev {INTERFACE}
            ip -n {self.name} link set {INTERFACE} up
            ip -n {self.name} link set lo up
        """)
        self.boot()

    def boot(self):
        kept = {self._shared, _REPOSITORY, Path(sys.prefix), Path(sys.base_prefix)}
        setup = [f"cd {shlex.quote(str(self.folder))}", f"echo {self.name} > /proc/sys/kernel/hostname"]
        setup += [f"mount --bind {file} /etc/{file}" for file in ("hosts", "resolv.conf")]
        for path in (shlex.quote(str(path)) for path in sorted(kept) if path.is_relative_to("/tmp")):
            setup += [f"mkdir -p .{path}", f"mount --bind {path} .{path}"]
        setup += ["mount --rbind tmp /tmp", "mount -t tmpfs shm /dev/shm"]
        inside = [*self._switch.enter, "ip", "netns", "exec", self.name]
        self._namespaces = _Namespaces([*inside, "unshare", "--uts"], "\n".join(setup))
        self._switch.shell(f"ip link set {self.name} up")

    def kill(self):
        """As a power cut does: its peers are told nothing."""
        self._switch.shell(f"ip link set {self.name} down")
        self._namespaces.close()

    def start(self, script, cwd="/", **variables):
        """Runs a script for bash, with all its output in one pipe. A variable that is None is unset."""
        command = [*self._namespaces.enter, "env", f"--chdir={cwd}", "bash", "-ec", script]
        env = {name: str(value) for name, value in (self.variables | variables).items() if value is not None}
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return psutil.Popen(command, env=env, text=True, **streams)

    def run(self, script, cwd="/", **variables):
        """The output of a script that must succeed."""
        with self.start(script, cwd, **variables) as process:
            output = process.stdout.read()
        assert process.returncode == 0, output
        return output

    def programs(self):
        """The names of the processes that have outlived the script that started them, and of their children."""
        names = []
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in self._namespaces.first.children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    names.append(process.name())
        return names

    def tries_to_leave(self):
        """How often something here has aimed at an address outside the hosts, to which there is no route."""
        names, counts = self.run("grep ^Ip: /proc/net/snmp").splitlines()
        return int(dict(zip(names.split(), counts.split(), strict=True))["OutNoRoutes"])

    def close(self):
        self._namespaces.close()


class Network:
    """`hosts`, and a folder `shared` that they all see."""

    def __init__(self, switch, hosts, shared):
        self._switch, self.hosts, self.shared = switch, hosts, shared

    @contextlib.contextmanager
    def cut(self, one, other, packets=""):
        """Inside, all packets between these two are dropped, or those of an nftables match. Both reach the rest."""
        between = f"iif {INTERFACE} ip saddr {{ {one.address}, {other.address} }}"
        rules = f"type filter hook input priority 0; {between} {packets} drop"
        for host in one, other:
            host.run(f"nft 'table ip cut {{ chain incoming {{ {rules}; }}; }}'")
        try:
            yield
        finally:
            for host in one, other:
                host.run("nft delete table ip cut")

    @contextlib.contextmanager
    def delay(self, host, milliseconds):
        """Inside, each packet to or from `host` takes this much longer. Not every kernel has netem."""
        self._switch.shell("""
            ip link add detour up type bridge
            ip tuntap add near mode tap && ip link set near master detour txqueuelen 10000 up
            ip tuntap add far mode tap && ip link set far master switch txqueuelen 10000 up
        """)
        command = f"dpipe vde_plug tap://near = wirefilter -d {milliseconds} = vde_plug tap://far >&2 &"
        wire = _Namespaces([*self._switch.enter, "unshare"], command)
        try:
            self._switch.shell(f"ip link set {host.name} master detour")
            yield
        finally:
            wire.close()
            self._switch.shell(f"ip link set {host.name} master switch")
            self._switch.shell("for link in near far detour; do ip link delete $link; done")


@contextlib.contextmanager
def network(folder, count):
    """Hosts named host1, host2, ... with addresses in that order. Their files are kept in `folder`."""
    (shared := folder / "shared").mkdir()
    names = {f"host{number}": f"10.77.0.{number}" for number in range(1, count + 1)}
    # `ip netns` keeps its names in /run.
    setup = "mount -t tmpfs run /run && ip link add switch up type bridge"
    with contextlib.ExitStack() as stack:
        switch = stack.enter_context(contextlib.closing(_Namespaces(["unshare", "--net", "--uts"], setup)))
        hosts = [
            stack.enter_context(contextlib.closing(Host(switch, folder / name, address, names, shared)))
            for name, address in names.items()
        ]
        yield Network(switch, hosts, shared)


def _is_about_this_machine(variable):
    prefixes = ("RAY_", "GLOO_", "NCCL_", "VLLM_HOST", "TMPDIR")
    return variable.startswith(prefixes) or variable.upper().endswith("_PROXY")
