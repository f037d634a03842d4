"""The sockets at which a run's own processes listen, and who gets in at those of ZMQ."""

import contextlib
import socket

import psutil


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
    with socket.create_connection(address, timeout=0.5) as connection, contextlib.suppress(TimeoutError):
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
