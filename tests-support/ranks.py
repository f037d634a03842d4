"""Runs a function as the ranks of a real process group, each in a process forked from the test's.

The ranks get a launcher's environment and start the group themselves. They use GPUs where there is one for each.
Leave backward passes and GPUs to the ranks: torch can't use either in a fork of a process that already has.
"""

import gc
import multiprocessing
import os
import pickle
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import wait

import torch
import torch.distributed as dist


class RankFailure(AssertionError):
    pass


def run(size, function, *arguments, seconds=90):
    """Each rank's `function(*arguments)`. The first failure ends all ranks, and is raised with its traceback."""
    context, processes, waiting, results = multiprocessing.get_context("fork"), [], {}, {}
    deadline = time.monotonic() + seconds
    folder = tempfile.TemporaryDirectory()
    try:
        for rank in range(size):
            ours, theirs = context.Pipe()
            processes.append(context.Process(target=_rank, args=(rank, size, folder.name, theirs, function, arguments)))
            processes[-1].start()
            theirs.close()
            waiting[ours] = rank
        while waiting:
            if not (ready := wait(list(waiting), max(deadline - time.monotonic(), 0))):
                raise RankFailure(f"Ranks {sorted(waiting.values())} were still running after {seconds} seconds.")
            rank = waiting.pop(ready[0])
            try:
                failure, results[rank] = pickle.loads(ready[0].recv_bytes())
            except EOFError:
                processes[rank].join()
                failure = f"It ended with exit code {processes[rank].exitcode}."
            if failure:
                raise RankFailure(f"Rank {rank} of {size} failed.\n{failure}")
    finally:
        for process in processes:
            process.kill()
        for process in processes:
            process.join()
        folder.cleanup()
    return [results[rank] for rank in range(size)]


def _rank(rank, size, folder, connection, function, arguments):
    gc.freeze()  # A collection would copy every page that the parent's objects are on.
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), GLOO_SOCKET_IFNAME="lo")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1")
    # The ranks meet in a file: a TCPStore listens on every interface, and asks DNS for its peers' names.
    sys.modules["torch.distributed.rendezvous"]._create_c10d_store = lambda *_: dist.FileStore(f"{folder}/store", size)
    if torch.cuda.device_count() < size:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    # The parent's thread pool doesn't survive the fork.
    torch.set_num_threads(1)
    try:
        outcome = pickle.dumps((None, function(*arguments)))
    except BaseException:
        outcome = pickle.dumps((traceback.format_exc(), None))
    connection.send_bytes(outcome)
    # A rank that left now would make its peers fail too, and hide the cause.
    wait([multiprocessing.parent_process().sentinel])
