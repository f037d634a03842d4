"""Finds the engine class for a model type, a backend and a kind of device."""

from collections.abc import Callable, Sequence
from importlib.metadata import entry_points
from typing import ClassVar

from rl_config import ENTRY_POINTS, ConfigError, EngineConfig, ModelConfig
from rl_controller.models import Device
from rl_engines.base import Engine


class EngineRegistry:
    """Another package adds a backend with an entry point in the group `rl_engines.backends`.

    The entry point has the backend's name and points to a module that calls `register`.
    """

    _engines: ClassVar[dict[tuple[str, str, str], type[Engine]]] = {}

    @classmethod
    def register[E: type[Engine]](
        cls, model_type: str, backend: str, device: str | Sequence[str] = "cuda"
    ) -> Callable[[E], E]:
        def decorate(engine: E) -> E:
            for kind in [device] if isinstance(device, str) else device:
                cls._engines[model_type, backend, kind] = engine
            return engine

        return decorate

    @classmethod
    def get_engine_cls(cls, model_type: str, backend: str, device: str) -> type[Engine]:
        key = (model_type, backend, device)
        if key not in cls._engines:
            for entry_point in entry_points(group=ENTRY_POINTS, name=backend):
                entry_point.load()
        if key not in cls._engines:
            known = "; ".join(f"{b} for a {m} on {d}" for m, b, d in sorted(cls._engines))
            raise ConfigError(f"Backend {backend} has no engine for a {model_type} on {device}. There are: {known}.")
        return cls._engines[key]

    @classmethod
    def new(
        cls,
        model_type: str,
        model: ModelConfig,
        config: EngineConfig,
        device: Device | None = None,
        *,
        trainable: bool = True,
    ) -> Engine:
        """Builds the engine that `config.backend` names, and loads the model into it."""
        device = device or Device.select()
        return cls.get_engine_cls(model_type, config.backend, device.kind)(model, config, device, trainable=trainable)
