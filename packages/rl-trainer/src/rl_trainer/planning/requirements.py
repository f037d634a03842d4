"""What a run needs besides what its plan reads. It is checked before torch is imported."""

from importlib.util import find_spec

from rl_config import Config, ConfigError, require, require_library
from rl_trainer.planning.placement import place
from rl_trainer.planning.trained import trained_models
from rl_trainer.planning.wanted import Wanted


def check_requirements(config: Config, wanted: Wanted | None = None) -> None:
    """Refuses a run that lacks a library, or the addresses of its servers."""
    wanted = wanted or Wanted.of(config)
    placement = place(config, wanted)
    if placement.external:
        require(config, "rollout.urls")
    if wanted.engines:
        for model in trained_models(config):
            require_library(model.engine.backend, model.role)
    for serving in placement.servings:
        serving.require_library()
    if placement.external:
        placement.external.require_library()
    if not placement.inline and not find_spec("ray"):
        raise ConfigError(
            f"This run needs Ray for its {placement.total_devices} device(s), and Ray is not installed. "
            "Install rl-trainer[ray], or use one device with cluster.executor=inline."
        )
