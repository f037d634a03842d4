"""The sockets at which a run's own processes listen, and who gets in at those of ZMQ."""

import contextlib
import re
import shlex
import socket
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil

RAY_WORKER_PORTS = range(10002, 20000)
"""Those that `ray start` gives its workers, whose own server listens on every interface."""


def family(pids):
    """These processes and their descendants."""
    parents = list(map(psutil.Process, pids))
    return {process for parent in parents for process in (parent, *parent.children(recursive=True))}


def listening(processes):
    """The (address, port) of their TCP servers."""
    found = set()
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            found |= {tuple(one.laddr) for one in process.net_connections("tcp") if one.status == psutil.CONN_LISTEN}
    return found


def speaks_zmq(address):
    """A ZMQ server greets first. gloo, Ray and torch's store don't, or with other bytes."""
    with socket.create_connection(address, timeout=2) as connection, contextlib.suppress(TimeoutError):
        return connection.recv(1) == b"\xff"
    return False


def zmq_admits(address, key=None):
    """Whether any kind of client completes a handshake, in plain or by CURVE with this key. It sends no more."""
    import zmq
    from zmq.utils import z85
    from zmq.utils.monitor import recv_monitor_message

    ends = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
    with zmq.Context() as context:
        for kind in (zmq.SUB, zmq.DEALER, zmq.PUSH):
            with context.socket(kind) as client, client.get_monitor_socket(ends) as monitor:
                client.linger, monitor.rcvtimeo = 0, 30_000
                if key:
                    client.curve_publickey, client.curve_secretkey = zmq.curve_keypair()
                    client.curve_serverkey = zmq.curve_public(z85.encode(key))
                client.connect("tcp://{}:{}".format(*address))
                event = recv_monitor_message(monitor)["event"]
                client.disable_monitor()
            if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                return True
    return False


def visit(address, port):
    """What a stranger finds at a port of a test's own run: "zmq" or "ray" if that refuses it, and else "other"."""
    import grpc

    if speaks_zmq((address, port)):
        assert not zmq_admits((address, port)), port
        assert not zmq_admits((address, port), bytes(32)), port
        return "zmq"
    if port not in RAY_WORKER_PORTS:
        return "other"
    with grpc.insecure_channel(f"{address}:{port}") as channel:
        ended = channel.unary_unary("/ray.rpc.CoreWorkerService/NumPendingTasks").future(b"", timeout=30)
        assert ended.code() == grpc.StatusCode.UNAUTHENTICATED, ended.details()
    return "ray"


def visit_all(servers):
    """At once, since most are silent."""
    with ThreadPoolExecutor(len(servers)) as threads:
        return list(threads.map(lambda server: visit(*server), servers))


def assert_closed_to_strangers(hosts):
    """For hosts of tests-support/network.py on which a run is under way, with a vLLM replica across two of them."""
    servers = []
    for host in hosts:
        for line in host.run("ss --listening --tcp --numeric --processes --no-header").splitlines():
            # vLLM's processes are forks of a worker, and have the name of an idle one.
            if re.search(r'"(ray::(Host|AsyncHost|IDLE)|VLLM)', line):
                address, _, port = line.split()[3].rpartition(":")
                assert address == host.address or int(port) in RAY_WORKER_PORTS, line
                servers.append((host.address, int(port)))
    # This process is given neither token.
    visits = f"import listening; print(*listening.visit_all({servers}))"
    found = Counter(hosts[0].run(f"{sys.executable} -c {shlex.quote(visits)}").split())
    print(f"The run's workers listen at {dict(found)}")
    # The replica's commands and its results. Three stores: of the actor, the replica and the weights.
    assert found >= Counter(ray=len(hosts), zmq=2, other=3), found
