"""What the tests of the samplers' routes share."""

import numpy as np
import torch


def own_routes(model, ids):
    """The experts that plain transformers chooses for these ids, as sorted [tokens, layers, chosen]."""
    chosen = []
    routers = [module for module in model.modules() if type(module).__name__.endswith("Router")]
    hooks = [router.register_forward_hook(lambda _, __, output: chosen.append(output[2])) for router in routers]
    with torch.no_grad():
        model(torch.tensor([ids]), use_cache=False)
    for hook in hooks:
        hook.remove()
    return torch.stack([x.flatten(0, -2) for x in chosen], 1).sort().values.numpy()


def assert_routes_match_transformers(model, requests, generations):
    for request, generation in zip(requests, generations, strict=True):
        if not generation.ids:
            assert generation.routes is None
            continue
        wanted = own_routes(model, [*request.prompt_ids, *request.history, *generation.ids[:-1]])
        np.testing.assert_array_equal(np.sort(generation.routes), wanted[request.routes_from :])
