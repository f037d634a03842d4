from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from rl_controller.transport import BroadcastSender, HandoffSender, open_receiver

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
        return [dict(receiver.receive()) for _ in range(3)]

    with ThreadPoolExecutor(2) as threads:
        results = threads.map(receive, sender.sources)
        sender.connect()
        for stream in (weights, {}, weights):
            assert [name for name, _ in sender.passing(stream.items())] == list(stream)
    for received in results:
        torch.testing.assert_close(received, [weights, {}, weights], atol=0, rtol=0)
        for weight in received[0].values():
            assert weight.untyped_storage().nbytes() <= max(bucket_bytes, weight.nbytes) + 200
