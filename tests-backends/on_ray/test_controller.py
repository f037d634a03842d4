"""Worker groups on a cluster of two nodes with pretend GPUs. Starting a process is slow, so tests share groups."""

import asyncio
import gc
import os
import pickle
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import ray
import torch
import torch.distributed as dist

from local_ray import cluster
from rl_config import ConfigError
from rl_config.support.host import usable_cpus
from rl_controller import (
    Batch,
    Dispatch,
    Execute,
    Future,
    Worker,
    WorkerError,
    make_nd_compute_dataproto_dispatch_fn,
    register,
    signing,
)
from rl_controller.ray import (
    RayClassWithInitArgs,
    RayResourcePool,
    RayWorkerGroup,
    create_colocated_worker_cls,
    merge_resource_pool,
    split_resource_pool,
    start_ray,
)
from rl_controller.ray import pool as pools

pytestmark = pytest.mark.timeout(180)
# Workers cannot import a test module.
ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])
LARGE = 2**19
PASSED_ON = {"HF_HOME": "/somewhere", "NCCL_IB_PKEY": "0x8001", "FI_PROVIDER": "efa", "TRITON_CACHE_DIR": "/cache"}
PASSED_ON |= {"VLLM_BATCH_INVARIANT": "1", "VLLM_MAX_TOKENS_PER_EXPERT_FP4_MOE": "163840"}
KEPT_BACK = {"HF_TOKEN": "a-secret", "VLLM_API_KEY": "12345678", "HF_ENDPOINT": "http://me:word@127.0.0.1:1"}
KEPT_BACK |= {"VLLM_HOST_IP": "127.0.0.9"}


def spread(group, text):
    return ([f"{text}{rank}" for rank in range(group.world_size)],), {}


class Plain(Worker):
    def __init__(self, meet=True):
        self.seen = []
        self.built_with = dict(os.environ)
        self._register_dispatch_collect_info("pairs", self.rank // 2, is_collect=self.rank != 0)
        if meet:
            dist.init_process_group("gloo")

    @register(Dispatch.ONE_TO_ALL)
    def run(self, action, *args):
        return action(self, *args)

    @register(Dispatch.ONE_TO_ALL, blocking=False)
    def later(self, action, *args):
        return action(self, *args)

    @register(Dispatch.DP_COMPUTE_PROTO)
    def train_step(self, data):
        data.batch["rank"] = torch.full((len(data),), self.rank)
        data["x"].mul_(2)
        return data

    @register(Dispatch.DP_COMPUTE_PROTO, blocking=False)
    def map(self, data, action):
        return action(self, data)

    @register(make_nd_compute_dataproto_dispatch_fn("pairs"))
    def in_pairs(self, data):
        self.share = data["x"].flatten().tolist()
        return self.train_step(data)

    @register(Dispatch.DP_COMPUTE)
    def each(self, value):
        return value

    @register(Dispatch.DP_COMPUTE_METRIC, materialize_futures=False)
    def lazy(self, data):
        return isinstance(data, Future) and len(data.get())

    @register({"dispatch_fn": spread, "collect_fn": lambda group, outputs: "/".join(outputs)})
    def custom(self, text):
        return text.upper()

    def unregistered(self, value):
        return self.rank, value


class Server(Plain):
    def __init__(self):
        super().__init__(meet=False)
        self.sibling = self.get_fused_worker_by_name("actor")
        self.event = asyncio.Event()

    @register(execute_mode=Execute.RANK_ZERO)
    async def serve(self, action):
        return await action(self)


def build(pool, cls=Plain, **kwargs):
    return RayWorkerGroup(resource_pool=pool, ray_cls_with_init=RayClassWithInitArgs(cls=cls, **kwargs))


def numbered(rows, width=1):
    return Batch.from_dict({"x": torch.arange(rows).float()[:, None].repeat(1, width)}, meta_info={"step": 3})


def until(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return True


def processes(group):
    return [psutil.Process(pid) for pid in group.run(lambda _: os.getpid())]


def gone(found):
    return until(lambda: not any(process.is_running() for process in found))


def total(worker, value=1):
    tensor = torch.tensor(value)
    dist.all_reduce(tensor)
    return tensor.item()


@pytest.fixture(scope="module")
def pool():
    with (
        pytest.MonkeyPatch.context() as patch,
        cluster([{"num_cpus": 3, "num_gpus": 2}, {"num_cpus": 3, "num_gpus": 2}]),
        RayResourcePool(process_on_nodes=[2, 2]) as pool,
    ):
        for name, value in (PASSED_ON | KEPT_BACK).items():
            patch.setenv(name, value)
        yield pool


@pytest.fixture(scope="module")
def groups(pool):
    """Four ranks with `@ray.remote`, and two fused ones without on the middle devices, built at once."""
    fused = create_colocated_worker_cls({"actor": RayClassWithInitArgs(Plain), "rollout": RayClassWithInitArgs(Server)})
    with ThreadPoolExecutor() as threads:
        first = threads.submit(build, pool, ray.remote(Plain))
        second = threads.submit(RayWorkerGroup, split_resource_pool(pool, [1, 2, 1])[1], fused)
    with first.result() as four, second.result() as two:
        yield {"four": four, **two.spawn(["actor", "rollout"])}


@pytest.fixture
def four(groups):
    return groups["four"]


@pytest.fixture
def actor(groups):
    return groups["actor"]


@pytest.fixture
def rollout(groups):
    return groups["rollout"]


def test_ranks_follow_node_and_gpu_and_parts_of_a_pool_are_the_same_devices(pool, four, actor):
    def device(worker):
        return ray.get_runtime_context().get_node_id(), worker.built_with["CUDA_VISIBLE_DEVICES"]

    devices = four.run(device)
    assert devices == sorted(set(devices))
    assert [gpu for _, gpu in devices] == ["0", "1", "0", "1"]
    assert actor.run(device) == devices[1:3]
    nodes = [ray.util.placement_group_table(group)["bundles_to_node_id"][0] for group in pool.get_placement_groups()]
    assert nodes == [devices[0][0], devices[2][0]]
    assert [(node.cpus, node.gpus) for node in start_ray().nodes] == [(3, 2), (3, 2)]
    assert not start_ray().own


def test_pools_split_and_merge(pool):
    left, right = split_resource_pool(pool, 2)
    assert merge_resource_pool(right, left).get_placement_groups() == pool.get_placement_groups()[::-1]
    with pytest.raises(ConfigError, match="in common"):
        merge_resource_pool(left, pool)
    for size in 3, 0, [1, 2], [4, 0]:
        with pytest.raises(ConfigError, match="does not divide the 4 devices"):
            split_resource_pool(pool, size)


def test_the_environment_is_set_before_the_constructor(four, actor):
    def read(worker):
        return " ".join(worker.built_with[name] for name in ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"])

    assert four.run(read) == ["0 4 0 2", "1 4 1 2", "2 4 0 2", "3 4 1 2"]
    assert actor.run(read) == ["0 2 0 1", "1 2 0 1"]
    assert set(four.run(Worker.get_master_addr_port)) == {("127.0.0.1", four.master_port)}
    assert four.master_port != actor.master_port
    assert (four.run(total), actor.run(total)) == ([4] * 4, [2] * 2)
    assert four.run(lambda _: torch.get_num_threads()) == [max(1, usable_cpus() // 4)] * 4
    variables = four.run(lambda worker: worker.built_with)[0]
    assert variables.items() >= (PASSED_ON | {"HOME": os.environ["HOME"], "NCCL_RAS_ENABLE": "0"}).items()
    assert not set(KEPT_BACK.values()) & set(variables.values())


def test_ranks_load_only_pickles_that_are_signed_with_a_token_that_ray_does_not_show(four):
    def gather(worker, stranger):
        """The stranger is a rank that signs with another token."""
        values, token = [None] * 4, os.environ[signing.TOKEN]
        os.environ[signing.TOKEN] = "another run's" if worker.rank == stranger else token
        try:
            dist.all_gather_object(values, {"rank": worker.rank})
        except pickle.UnpicklingError as error:
            return str(error)
        finally:
            os.environ[signing.TOKEN] = token
        return [value["rank"] for value in values]

    assert all("not signed with this run's token" in result for result in four.run(gather, 2))
    assert four.run(gather, None) == [[0, 1, 2, 3]] * 4
    shown = four.run(lambda _: ray.get_runtime_context().get_runtime_env_string())
    assert "HF_HOME" in shown[0]
    assert signing.drivers_token() not in shown[0]


@pytest.mark.parametrize("workers", [2, 3, 4])
@pytest.mark.parametrize("rows", [1, 5, 7])
def test_any_batch_divides(four, actor, rows, workers):
    group = actor if workers == 2 else four.subgroup(range(workers))
    result = group.train_step(numbered(rows))
    assert result["x"].flatten().tolist() == [2 * row for row in range(rows)]
    assert result["rank"].bincount().max() == -(-rows // workers)
    assert result.meta_info == {"step": 3}


def test_the_other_ways_to_call(four):
    assert four.subgroup([3, 1]).each(["a", "b"]) == ["a", "b"]
    assert four.subgroup([3, 1]).execute_rank_zero_sync("unregistered", value=5) == (3, 5)
    assert four.custom("r") == "R0/R1/R2/R3"
    assert four.execute_all_sync("unregistered", list("abcd")) == list(enumerate("abcd"))
    assert ray.get(four.execute_all_async("unregistered", ray.put("z"))) == [(rank, "z") for rank in range(4)]
    assert ray.get(four.execute_rank_zero("unregistered", 1)) == (0, 1)
    assert [ray.get_actor(name) for name in four.worker_names] == four.workers


def test_ranks_of_a_mesh_share_their_data(four):
    group = four.subgroup([0, 1, 2])
    assert group.in_pairs(numbered(3))["rank"].tolist() == [1, 1, 2]
    assert group.run(lambda worker: worker.share) == [[0, 1], [0, 1], [2]]


def test_values_of_every_kind_arrive_unchanged(actor):
    base = torch.arange(2.0 * LARGE).view(2, -1)
    tensors = [base.bfloat16(), base.t(), base[:, ::2], base[0, 5], base[:0], base > 3, base[:1, :1].expand(2, 2)]
    tensors += [torch.tensor([1j]).conj(), torch.nn.Parameter(base), torch.eye(2).to_sparse()]
    ragged = Batch.from_dict({"ids": [base[0].bfloat16(), [], base[1, :3].bfloat16()]}, {"text": np.array(list("abc"))})
    array = np.asfortranarray(base.numpy())
    (back, batch, same), _ = actor.run(lambda _, *values: values, tensors, ragged, array)
    for sent, got in zip(tensors, back, strict=True):
        torch.testing.assert_close(got, sent, rtol=0, atol=0)
        assert (type(got), got.requires_grad) == (type(sent), sent.requires_grad)
    assert np.array_equal(same, array)
    for result in batch, actor.map(ragged, lambda _, data: data).get():
        assert torch.equal(result.flat("ids"), ragged.flat("ids"))
        assert (result.lengths("ids"), result["text"].tolist()) == ([LARGE, 0, 3], ["a", "b", "c"])


@pytest.mark.parametrize("width", [2, LARGE])
def test_writing_in_place_changes_only_the_writers_copy(four, width):
    def add(worker, data, array):
        data["x"].add_(worker.rank + 1)
        array += worker.rank + 1
        dist.barrier()
        return data["x"][0, 0].item(), array[0]

    batch = numbered(4, width)
    future = four.map(batch, lambda _, data: data)
    future.get()["x"].fill_(-1)
    for data in batch, future, future:
        assert four.run(add, data, np.zeros(width)) == [(rank, rank) for rank in range(1, 5)]
    for group in four, four.subgroup([0]):
        results = [group.train_step(data) for data in (batch, future, batch)]
        results[0]["x"].zero_()
        assert [result["x"][:, -1].tolist() for result in results] == [[0] * 4, [0, 2, 4, 6], [0, 2, 4, 6]]
    assert torch.equal(batch["x"], numbered(4, width)["x"])


class Traced:
    """Leaves a line in a file whenever a process pickles or unpickles it."""

    def __init__(self, file):
        self.file = file
        file.touch()

    def note(self, event):
        with self.file.open("a") as file:
            file.write(f"{event} {os.getpid()}\n")

    def count(self, event):
        """How often this process did that."""
        return self.file.read_text().splitlines().count(f"{event} {os.getpid()}")

    def __getstate__(self):
        self.note("packed")
        return self.file, np.zeros(LARGE)

    def __setstate__(self, state):
        self.file, _ = state
        self.note("unpacked")


def test_an_argument_for_several_ranks_is_serialised_once(four, tmp_path):
    traced = Traced(tmp_path / "trace")
    four.run(lambda *_: None, traced)
    four.map(numbered(4), lambda _, data, traced=traced: data).get()
    assert traced.count("packed") == 2


@pytest.mark.parametrize("rows", [0, 1, 7])
def test_futures_pass_between_groups_of_different_sizes_without_the_driver(four, actor, rows, tmp_path):
    def mark(worker, data):
        return data.union(Batch.from_dict(non_tensors={"mark": [Traced(tmp_path / "trace") for _ in range(len(data))]}))

    ids = [[row] * (1 + row % 4) for row in range(rows)]
    batch = numbered(rows).union(Batch.from_dict({"prompt_ids": ids, "response_ids": ids}))
    batch = batch.with_columns(group_id=torch.arange(rows) % 3)
    traced = Traced(tmp_path / "trace")
    future = four.map(batch, mark)
    result = actor.train_step(actor.map(future, lambda _, data: data.select(non_tensor_batch_keys=[])))
    assert sum(actor.lazy(future)) == rows
    assert actor.run(lambda _, data: data["x"].flatten().tolist(), future) == [list(range(rows))] * 2
    assert four.each(four.later(lambda worker: worker.rank)) == [0, 1, 2, 3]
    assert traced.count("unpacked") == 0
    expected = actor.train_step(batch)
    assert [result[name].tolist() for name in ("x", "rank")] == [expected[name].tolist() for name in ("x", "rank")]
    assert (result.lengths("response_ids"), result.meta_info) == (batch.lengths("response_ids"), {"step": 3})
    assert len(future.get()["mark"]) == traced.count("unpacked") == rows


@pytest.mark.parametrize("role", ["four", "rollout"])
def test_calls_keep_their_order_behind_one_that_waits_for_a_future(groups, role, tmp_path):
    def note(worker, value, *_):
        worker.seen.append(int(value))

    group, source = groups[role], groups["actor" if role == "four" else "four"]
    group.run(lambda worker: worker.seen.clear())
    gate = source.later(lambda _: until((tmp_path / "open").exists))
    counter = torch.zeros(())
    for _ in range(30):
        group.later(note, counter, *[gate] * (counter == 1))
        counter += 1
    assert not gate.done()
    (tmp_path / "open").touch()
    assert group.run(lambda worker: worker.seen) == [list(range(30))] * group.world_size


def test_async_calls_overlap_on_one_lasting_loop(rollout):
    async def begin(worker):
        worker.task = asyncio.create_task(worker.event.wait())
        worker.barrier = asyncio.Barrier(1100)
        return worker.sibling.rank

    async def many():
        return await asyncio.gather(*(last.serve(lambda worker: worker.barrier.wait()) for _ in range(1100)))

    last = rollout.subgroup([1])
    assert asyncio.run(last.serve(begin)) == 1
    assert sorted(asyncio.run(many())) == list(range(1100))
    assert last.run(lambda worker: worker.event.set() or asyncio.run(asyncio.sleep(0, "own loop"))) == ["own loop"]
    assert asyncio.run(last.serve(lambda worker: worker.task)) is True


def test_cancellation_reaches_the_worker_and_is_no_failure(rollout):
    async def forever(worker):
        try:
            await asyncio.Event().wait()
        finally:
            worker.cancelled = True

    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(rollout.serve(forever), 0.2))
    until(lambda: rollout.run(lambda worker: hasattr(worker, "cancelled")) == [True, False])


def test_the_drivers_memory_and_the_object_store_stay_flat(four):
    def own_memory():
        memory = psutil.Process().memory_info()
        return memory.rss - memory.shared

    batch, used = numbered(4, 2 * LARGE), []
    gc.disable()
    try:
        for _ in range(25):
            four.train_step(four.map(batch, lambda _, data: data))
            used.append(own_memory())
    finally:
        gc.enable()
    assert used[-1] - used[4] < 4 * batch["x"].nbytes
    held = ray._private.worker.global_worker.core_worker.get_all_reference_counts
    until(lambda: len(held()) < 10)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda _: build(RayResourcePool([8], use_gpu=False)), "wants 8 CPUs and 0 GPUs.*are 6 CPUs and 4 GPUs"),
        (lambda _: build(RayResourcePool([3])), "wants 3 CPUs and 3 GPUs.*2 with 3 CPUs and 2 GPUs"),
        (lambda _: build(RayResourcePool([1], accelerator_type="H100")), "too small.*H100"),
        (lambda _: RayResourcePool([1], detached=True), "detached=True"),
        (lambda pool: pool.get_placement_groups("SPREAD"), "strategy='SPREAD'"),
        (lambda pool: RayWorkerGroup(pool, RayClassWithInitArgs(Plain), detached=True), "detached=True"),
        (lambda pool: RayWorkerGroup(pool, RayClassWithInitArgs(Plain), profile_steps=[1]), "profile_steps"),
        (lambda pool: build(pool, ray.remote(max_restarts=2)(Plain)), "max_restarts=2"),
    ],
)
def test_what_cannot_be_done_is_refused_at_once(pool, action, message):
    with pytest.raises(ConfigError, match=message):
        action(pool)


def test_a_wait_for_busy_devices_is_reported_and_ends(pool, monkeypatch, caplog):
    monkeypatch.setattr(pools, "_BUSY_SECONDS", 1)
    monkeypatch.setattr(pools, "_WARNING_SECONDS", 0.3)
    second = RayResourcePool([1], use_gpu=False)
    pool.get_placement_groups()
    with RayResourcePool([1, 1], use_gpu=False) as first:
        part = split_resource_pool(first, 1)[0]
        with pytest.raises(ConfigError, match=r"no room.*wants 1 CPUs"):
            second.get_placement_groups()
    assert "Waiting up to" in caplog.text
    with second:
        assert len(second.get_placement_groups()) == 1
    with pytest.raises(ConfigError, match="released"):
        build(part)


def test_a_rank_that_raises_in_its_constructor_while_its_peer_waits(pool, tmp_path):
    class Broken(Worker):
        def __init__(self):
            (tmp_path / str(os.getpid())).touch()
            until(lambda: len(list(tmp_path.iterdir())) == 2)
            if self.rank == 1:
                raise FileNotFoundError("no model")
            dist.init_process_group("gloo")

    with pytest.raises(WorkerError, match=r"(?s)Broken.__init__ failed on rank 1.*no model") as caught:
        build(split_resource_pool(pool, 2)[0], Broken)
    assert type(caught.value.__cause__) is FileNotFoundError
    until(lambda: not any(psutil.pid_exists(int(file.name)) for file in tmp_path.iterdir()))


def test_a_death_is_the_cause_and_ends_waits_in_a_linked_group(pool, four):
    def die(worker):
        if worker.rank == 1:
            dist.destroy_process_group()
            time.sleep(0.3)
            os.kill(os.getpid(), signal.SIGKILL)
        total(worker)

    left, right, _ = split_resource_pool(pool, [2, 1, 1])
    with ThreadPoolExecutor() as threads:
        dying, waiting = threads.map(build, [left, right])
    found = processes(dying) + processes(waiting)
    waiting.link(dying)
    future = dying.later(die)
    with pytest.raises(WorkerError, match=r"Plain.later: rank 1 died") as caught:
        waiting.run(lambda _: time.sleep(600))
    assert caught.value.rank == 1
    for use in dying.check, future.get, lambda: four.run(lambda *_: None, future):
        with pytest.raises(WorkerError, match="rank 1 died"):
            use()
    assert gone(found)
    assert four.run(total) == [4] * 4


def test_an_idle_death_a_stuck_close_and_a_forgotten_group(pool, tmp_path):
    class Stuck(Plain):
        def close(self):
            (tmp_path / "closed").touch()
            time.sleep(600)

    with RayResourcePool([1], use_gpu=False, max_colocate_count=3) as small, ThreadPoolExecutor() as threads:
        idle, stuck, forgotten = threads.map(lambda cls: build(small, cls, meet=False), [Plain, Stuck, Plain])
        with pytest.raises(ConfigError, match="max_colocate_count=3"):
            build(small)
        found = processes(idle) + processes(stuck) + processes(forgotten)
        del forgotten
        idle.check()
        found[0].kill()
        stuck.shutdown()
        assert (tmp_path / "closed").exists()
        assert gone(found)
        with pytest.raises(WorkerError, match="rank 0 died"):
            until(idle.check)


def test_a_rank_that_raises_while_its_peers_wait_in_a_collective(groups):
    """Last, since it ends a shared group."""

    def fail_on_rank_one(worker):
        if worker.rank == 1:
            raise KeyError("the real cause")
        total(worker)

    actor, rollout = groups["actor"], groups["rollout"]
    found, start = processes(actor), time.monotonic()
    earlier = actor.later(total)
    until(earlier.done)
    failed, retry = actor.later(fail_on_rank_one), actor.later(total, 100)
    with pytest.raises(WorkerError) as caught:
        asyncio.run(rollout.serve(lambda _: asyncio.sleep(600)))
    assert time.monotonic() - start < 10
    for part in "Plain.later (role actor) failed on rank 1", "in fail_on_rank_one", "KeyError: 'the real cause'":
        assert part in str(caught.value)
    assert (caught.value.rank, type(caught.value.__cause__)) == (1, KeyError)
    assert earlier.get() == [2, 2]
    for use in failed.get, retry.get, lambda: rollout.subgroup([0]).run(total):
        with pytest.raises(WorkerError, match="the real cause"):
            use()
    assert gone(found)
