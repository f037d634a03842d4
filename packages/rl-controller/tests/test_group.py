import asyncio
import gc
import importlib
import sys
import threading
import weakref

import pytest
import torch

from rl_controller import (
    Batch,
    ClassWithInitArgs,
    Dispatch,
    Execute,
    Future,
    ResourcePool,
    Worker,
    WorkerGroup,
    create_colocated_worker_cls,
    make_nd_compute_dataproto_dispatch_fn,
    register,
    register_dispatch_mode,
)


class Base(Worker):
    @register(Dispatch.ONE_TO_ALL)
    def place(self):
        return self.built_as, threading.get_ident()


class Example(Base):
    def __init__(self, log, *, step=1):
        self.log, self.step = log, step
        self.built_as = self.rank, self.world_size

    @register(execute_mode=Execute.RANK_ZERO)
    def run(self, action):
        return action(self)

    @register(Dispatch.DP_COMPUTE)
    def echo(self, name):
        return name

    @register(Dispatch.DP_COMPUTE_PROTO, blocking=False)
    def add(self, data):
        self.log.append("add")
        data["x"].add_(self.step)
        data.meta_info["seen"] = True
        return data

    @register(execute_mode=Execute.RANK_ZERO)
    async def wait(self, action):
        return await action()

    @register(Dispatch.ONE_TO_ALL)
    async def task(self):
        return asyncio.current_task()

    def close(self):
        self.log.append("close")


def start(log=None, **kwargs):
    return WorkerGroup(cls_with_init=ClassWithInitArgs(Example, [] if log is None else log, **kwargs))


def test_the_worker_runs_on_the_callers_thread():
    group = start()
    assert group.world_size == 1
    assert group.place() == [((0, 1), threading.get_ident())]


def test_rank_is_known_inside_the_constructor():
    class CallsSuper(Example):
        def __init__(self):
            Worker.__init__(self)
            super().__init__([])

    assert ClassWithInitArgs(Example, []).build(rank=2, world_size=3).built_as == (2, 3)
    assert ClassWithInitArgs(cls=CallsSuper).build(rank=1, world_size=4).built_as == (1, 4)


def test_rank_zero_returns_the_single_result():
    assert start(step=5).run(lambda worker: worker.step) == 5


def test_only_registered_methods_are_offered():
    with pytest.raises(AttributeError, match=r"'close'.*'echo'"):
        start().close()


def test_futures_chain_across_groups_and_leave_the_callers_batch_alone():
    log = []
    batch = Batch.from_dict({"x": torch.arange(3)})
    first = start(log).add(batch)
    second = start(log, step=10).add(data=first)
    assert second.get()["x"].tolist() == [11, 12, 13]
    assert first.get()["x"].tolist() == [1, 2, 3]
    assert first.get() is first.get()
    assert (batch["x"].tolist(), batch.meta_info, log) == ([0, 1, 2], {}, ["add", "add"])


def test_a_failure_keeps_its_type_and_blocks_the_group():
    log = []
    with start(log) as group:
        with pytest.raises(ZeroDivisionError) as failure:
            group.run(lambda worker: 1 / 0)
        with pytest.raises(RuntimeError, match="call to run failed with ZeroDivisionError") as refusal:
            group.place()
        with pytest.raises(RuntimeError, match="call to run failed"):
            asyncio.run(group.task())
    assert refusal.value.__cause__ is failure.value
    assert log == ["close"]


def test_a_failed_future_raises_from_get_and_blocks_only_its_own_group():
    group, other = start(), start()
    future = group.add(Batch.from_dict({"y": [1]}))
    with pytest.raises(RuntimeError, match="call to add failed"):
        group.place()
    for use in future.get, lambda: other.add(future):
        with pytest.raises(KeyError, match="no column 'x'"):
            use()
    assert other.echo(["fine"]) == ["fine"]


def test_arguments_that_cannot_be_split_do_not_block_the_group():
    group = start()
    with pytest.raises(ValueError, match="one per rank"):
        group.echo(["a", "b"])
    assert group.echo(name=["a"]) == ["a"]


def test_async_calls_overlap():
    async def main():
        group, barrier = start(), asyncio.Barrier(50)
        return await asyncio.gather(*(group.wait(barrier.wait) for _ in range(50)))

    assert sorted(asyncio.run(main())) == list(range(50))


def test_an_async_call_runs_in_the_callers_task_without_yielding():
    async def main():
        turns = []
        asyncio.get_running_loop().call_soon(turns.append, "the loop ran")
        assert await start().task() == [asyncio.current_task()]
        assert turns == []

    asyncio.run(main())


def test_cancellation_reaches_the_worker_and_is_no_failure():
    async def main():
        group, never = start(), asyncio.get_running_loop().create_future()
        call = asyncio.create_task(group.wait(lambda: never))
        await asyncio.sleep(0)
        call.cancel()
        with pytest.raises(asyncio.CancelledError):
            await call
        assert never.cancelled()
        assert group.echo(["fine"]) == ["fine"]

    asyncio.run(main())


def test_the_first_async_failure_is_the_one_reported():
    async def fail():
        await asyncio.sleep(0)
        raise next(errors)

    async def main():
        return await asyncio.gather(group.wait(fail), group.wait(fail), return_exceptions=True)

    group, errors = start(), iter([OSError("cause"), ValueError("effect")])
    assert [type(error) for error in asyncio.run(main())] == [OSError, ValueError]
    with pytest.raises(RuntimeError, match=r"call to wait failed with OSError\('cause'\)"):
        group.place()


def test_shutdown_closes_once_and_frees_the_worker():
    log = []
    with start(log) as group:
        worker = group.run(weakref.ref)
        with pytest.raises(ZeroDivisionError):
            group.run(lambda worker: 1 / 0)
    group.shutdown()
    gc.collect()
    assert (log, worker()) == (["close"], None)
    with pytest.raises(RuntimeError, match="shut down"):
        group.place()


def test_a_constructors_error_keeps_its_type():
    class Broken(Worker):
        def __init__(self):
            raise FileNotFoundError("no model")

    with pytest.raises(FileNotFoundError, match="no model"):
        WorkerGroup(ResourcePool([1]), ClassWithInitArgs(Broken))


class Role(Example):
    def __init__(self, log, name):
        super().__init__(log)
        self.name, self.first = name, self.get_fused_worker_by_name("first")
        log.append(f"build {name}")
        if name == "broken":
            raise OSError("no model")

    @register(make_nd_compute_dataproto_dispatch_fn("mesh"))
    def over_mesh(self, data):
        return self.name, len(data)

    @register(Dispatch.RANK_ZERO, materialize_futures=False)
    def lazy(self, value):
        return value

    def close(self):
        self.log.append(f"close {self.name}")


def fused(log, *names):
    roles = {name: ClassWithInitArgs(Role, log, name) for name in names}
    return WorkerGroup(cls_with_init=create_colocated_worker_cls(roles))


def test_fused_roles_see_each_other_and_close_in_reverse():
    log = []
    with fused(log, "first", "second") as group:
        views = group.spawn({"first", "second"})
        assert views["second"].subgroup([0]).run(lambda worker: (worker.name, worker.first.name)) == ("second", "first")
        assert views["first"].run(lambda worker: worker.get_fused_worker_by_name("second").name) == "second"
        assert views["first"].run(lambda worker: worker.get_fused_worker_by_name("third")) is None
        with pytest.raises(ZeroDivisionError):
            views["first"].run(lambda worker: 1 / 0)
        with pytest.raises(RuntimeError, match="call to run failed"):
            views["second"].place()
    assert log == ["build first", "build second", "close second", "close first"]
    assert start().run(lambda worker: worker.get_fused_worker_by_name("first")) is None


def test_a_role_that_cannot_be_built_closes_the_earlier_ones():
    log = []
    with pytest.raises(OSError, match="role 'broken'"):
        fused(log, "first", "broken")
    assert log == ["build first", "build broken", "close first"]


def test_each_role_registers_its_own_mesh_at_any_time():
    first, second = fused([], "first", "second").spawn(["first", "second"]).values()
    batch = Batch.from_dict({"x": [1, 2]})
    for view, name in (first, "first"), (second, "second"):
        with pytest.raises(ValueError, match="has not called"):
            view.over_mesh(batch)
        view.run(lambda worker: worker._register_dispatch_collect_info("mesh", 0, True))
        assert view.over_mesh(batch) == [(name, 2)]
    with pytest.raises(ValueError, match="registered already"):
        first.run(lambda worker: worker._register_dispatch_collect_info("mesh", 1, True))


def test_a_future_can_arrive_as_one():
    view = fused([], "first").spawn(["first"])["first"]
    arrived = view.lazy(start().add(Batch.from_dict({"x": [1]})))
    assert isinstance(arrived, Future)
    assert arrived.get()["x"].tolist() == [2]


def test_a_failure_reaches_linked_groups_but_a_shutdown_does_not():
    first, second, third, closed = start(), start(), start(), start()
    first.link(second, closed)
    closed.shutdown()
    first.check()
    with pytest.raises(ZeroDivisionError):
        second.run(lambda worker: 1 / 0)
    third.link(first)
    for group in first, second, third:
        with pytest.raises(ZeroDivisionError):
            group.check()


def test_a_dispatch_mode_of_ones_own():
    def double(group, *args, **kwargs):
        return [[2 * value] * group.world_size for value in args], {name: [-value] for name, value in kwargs.items()}

    register_dispatch_mode("doubled", double, lambda group, outputs: (group.world_size, outputs))

    class Own(Worker):
        @register(Dispatch.DOUBLED)
        def both(self, a, b):
            return a, b

    assert WorkerGroup(cls_with_init=ClassWithInitArgs(Own)).both(2, b=3) == (1, [(4, -3)])
    with pytest.raises(ValueError, match="DOUBLED exists"):
        register_dispatch_mode("doubled", double, double)
    del Dispatch.DOUBLED


def test_a_pool_lists_its_local_ranks():
    pool = ResourcePool([2])
    pool.add_node(1)
    assert (pool.store, pool.local_rank_list(), pool.local_world_size_list()) == ([2, 1], [0, 1, 0], [2, 2, 1])


def test_without_ray_the_import_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.delitem(sys.modules, "rl_controller.ray", raising=False)
    with pytest.raises(ImportError, match=r"rl-controller\[ray\]"):
        importlib.import_module("rl_controller.ray")


class Clashing(Worker):
    @register()
    def shutdown(self):
        pass


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda: WorkerGroup(ResourcePool([1, 1]), ClassWithInitArgs(Worker)), ValueError, "one worker.*asks for 2"),
        (lambda: WorkerGroup(cls_with_init=ClassWithInitArgs(Clashing)), ValueError, "Clashing.shutdown"),
        (lambda: WorkerGroup(ResourcePool([1])), TypeError, "cls_with_init"),
        (lambda: ResourcePool([]), ValueError, "at least 1"),
        (lambda: ResourcePool([1, 0]), ValueError, "at least 1"),
        (lambda: ResourcePool([4], n_gpus_per_node=2), ValueError, "n_gpus_per_node=2"),
        (lambda: Worker(cuda_visible_devices="0"), ValueError, "cuda_visible_devices"),
        (lambda: start().spawn(["actor"]), ValueError, "no role 'actor'"),
        (lambda: start().subgroup([1]), ValueError, "from 0 to 0"),
        (lambda: start().subgroup([0, 0]), ValueError, "distinct"),
        (lambda: register({"dispatch_fn": print}), TypeError, "collect_fn"),
        (lambda: ClassWithInitArgs(dict), TypeError, "subclass of Worker"),
        (lambda: register(lambda self: None), TypeError, r"@register\(\)"),
    ],
)
def test_mistakes_are_named(action, error, message):
    with pytest.raises(error, match=message):
        action()
