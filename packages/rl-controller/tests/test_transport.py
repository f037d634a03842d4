import weakref
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from rl_controller import transport
from rl_controller.transport import BroadcastSender, HandoffSender, Sender, open_receiver

CPU = torch.device("cpu")


@pytest.mark.parametrize("handoff", [False, True])
@pytest.mark.parametrize("bucket_bytes", [1, 100, 10_000])
def test_each_receiver_gets_each_stream_whole_in_bounded_buckets(bucket_bytes, handoff, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    weights = {
        "odd": torch.randn(3).bfloat16(),
        "transposed": torch.randn(4, 5, requires_grad=True).T,
        "scalar": torch.tensor(7),
        "empty": torch.empty(0, 2),
        "large": torch.randn(50, 7, dtype=torch.float64),
    }
    sender = HandoffSender(CPU, bucket_bytes) if handoff else BroadcastSender("127.0.0.1", 2, CPU, bucket_bytes)

    def receive(source):
        receiver = open_receiver(source, CPU)
        streams = [{}, {}, {}]
        for stream in streams:
            for name, weight in receiver.receive():
                assert weight.untyped_storage().nbytes() <= max(bucket_bytes, weights["large"].nbytes) + 200
                assert handoff or weight.untyped_storage().nbytes() <= max(bucket_bytes, weight.nbytes) + 200
                stream[name] = weight.clone()
        return streams

    with ThreadPoolExecutor(2) as threads:
        results = threads.map(receive, sender.sources)
        sender.connect()
        for stream in (weights, {}, weights):
            assert [name for name, _ in sender.passing(stream.items())] == list(stream)
    for received in results:
        torch.testing.assert_close(received, [weights, {}, weights], atol=0, rtol=0)


def test_a_handoff_shares_its_memory_once_for_a_stream_and_then_lets_go_of_it(monkeypatch):
    sender, shared, share = HandoffSender(CPU, 2**16), [], HandoffSender._shared

    def recording(sender, size):
        memory, handle = share(sender, size)
        shared.append(weakref.ref(memory))
        return memory, handle

    monkeypatch.setattr(HandoffSender, "_shared", recording)
    weights = {f"layer.{index}": torch.full((2**12 + index,), float(index)) for index in range(20)}
    with ThreadPoolExecutor(1) as thread:
        received = thread.submit(lambda: {n: w.clone() for n, w in open_receiver(*sender.sources, CPU).receive()})
        sender.connect()
        deque(sender.passing(weights.items()), maxlen=0)
    torch.testing.assert_close(received.result(), weights, atol=0, rtol=0)
    assert [memory() for memory in shared] == [None]


def test_the_memory_for_cuda_ipc_is_allocated_without_expandable_segments(monkeypatch):
    """torch takes the settings for real. Only what needs a GPU is left out."""
    given, order = "max_split_size_mb:64, expandable_segments:{}", []
    configure = torch._C._accelerator_setAllocatorSettings
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", given.format(True))
    monkeypatch.setattr(
        torch._C, "_accelerator_setAllocatorSettings", lambda text: order.append(configure(text) or text)
    )
    monkeypatch.setattr(Sender, "_allocate", lambda *_: order.append("allocate"))
    monkeypatch.setattr(transport, "reduce_tensor", lambda memory: (None, "handle"))
    monkeypatch.setattr(torch.cuda, "ipc_collect", lambda: None)
    configure(given.format(True))
    try:
        with (sender := HandoffSender(torch.device("cuda", 0)))._listener:
            sender._shared(16)
    finally:
        configure("expandable_segments:False")
    assert order == [given.format(False), "allocate", given.format(True)]
