"""Data-parallel training with the controller alone: python examples/controller/data_parallel.py

Two processes fit a line. Each gets a share of every batch, and they add up their gradients.
"""

import torch
import torch.distributed as dist

from rl_controller import DataProto, Dispatch, Execute, Worker, register
from rl_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup


class Trainer(Worker):
    def __init__(self, lr):
        dist.init_process_group("gloo")
        torch.manual_seed(0)  # Every rank starts from the same weights.
        self.model = torch.nn.Linear(3, 1, bias=False)
        self.lr = lr

    @register(dispatch_mode=Dispatch.DP_COMPUTE_METRIC)
    def train_step(self, data, total_rows):
        # Shares differ in size, so each rank divides by the rows of the whole batch.
        loss = (self.model(data["x"]).squeeze(1) - data["y"]).square().sum() / total_rows
        (gradient,) = torch.autograd.grad(loss, [self.model.weight])
        dist.all_reduce(gradient)
        self.model.weight.data -= self.lr * gradient
        return loss.item()

    @register(execute_mode=Execute.RANK_ZERO)
    def weights(self):
        return self.model.weight.detach().flatten()


if __name__ == "__main__":
    pool = RayResourcePool(process_on_nodes=[2], use_gpu=False)
    with RayWorkerGroup(resource_pool=pool, ray_cls_with_init=RayClassWithInitArgs(Trainer, lr=0.2)) as group:
        for step in range(1, 41):
            x = torch.randn(33, 3)
            batch = DataProto.from_dict({"x": x, "y": x @ torch.tensor([1.0, -2.0, 3.0])})
            loss = sum(group.train_step(batch, len(batch)))
            if step % 10 == 0:
                print(f"step {step}: loss {loss:.2g}")
        print("weights:", *(f"{weight:.2f}" for weight in group.weights()))
