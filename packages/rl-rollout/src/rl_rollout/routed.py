"""Sampling on a set of replicas, whose weights may change while a sample is in progress."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rl_controller import Routes
from rl_controller.media import prompt_key
from rl_controller.replicas import ReplicaSet
from rl_rollout.agent import derive_seed
from rl_rollout.base import Generation, Request


class RoutedSampler:
    """Samples of one prompt go to one replica, which computes the prompt once.

    A sample that the set's `pause` aborts goes on after `resume`, from the ids that it has.
    """

    def __init__(self, replicas: ReplicaSet[Any]) -> None:
        self._replicas = replicas

    def episode(self, prompt_ids: Sequence[int]) -> contextlib.AbstractContextManager[None]:
        """Inside, this prompt keeps its replica between turns."""
        return self._replicas.router.staying(prompt_key(prompt_ids))

    async def generate(self, request: Request) -> Generation:
        ids, logprobs = np.empty(0, np.int64), np.empty(0, np.float32)
        versions: list[tuple[int, int]] = []
        routes: Routes | None = None
        on_ids = request.on_ids
        if on_ids:
            # A function can't go to a replica's process, so the replica set brings its calls back.
            request = replace(request, on_ids=None)

        def on_partial(partial: tuple[int, list[int]]) -> None:
            if on_ids:
                on_ids(len(ids) + partial[0], partial[1])

        key, rest = prompt_key(request.prompt_ids, request.media), request
        while True:
            part: Generation = await self._replicas.serve(key, rest, on_partial if on_ids else None)
            if request.params.routes and part.routes is None and len(part.id_array):
                raise RuntimeError("The sampler's backend declares returns_routes, but a sample came without any.")
            if rest is request and part.finish_reason != "abort" and len(part.id_array):
                return part
            versions += [(len(ids) + start, version) for start, version in part.versions if len(part.id_array)]
            ids, logprobs = np.concatenate([ids, part.id_array]), np.concatenate([logprobs, part.logprob_array])
            if part.routes is not None:
                routes = part.routes if routes is None else np.concatenate([routes, part.routes])
            if part.finish_reason != "abort":
                return Generation(ids, logprobs, part.finish_reason, versions, routes)
            if not (left := request.params.max_new_tokens - len(ids)):
                return Generation(ids, logprobs, "length", versions, routes)
            if on_ids:
                on_ids(len(ids) - len(part.id_array), part.id_array.tolist())
            if len(ids):
                params, seed = replace(request.params, max_new_tokens=left), derive_seed(request.seed, len(ids))
                history, resumed = [*request.history, *ids.tolist()], request.resumed + len(ids)
                rest = replace(request, params=params, seed=seed, history=history, resumed=resumed)
                if routes is not None:
                    rest = replace(rest, routes_from=request.routes_from + len(routes))
