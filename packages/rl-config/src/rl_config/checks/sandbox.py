"""Rules for a sandbox's settings."""

from rl_config.errors import ConfigError
from rl_config.sections.sandbox import SandboxConfig
from rl_config.support.endpoints import check_endpoint


def check_sandbox(config: SandboxConfig, key: str) -> None:
    if config.url is None:
        if config.api_key_env:
            raise ConfigError(f"{key}.api_key_env is for a service, and {key}.url is empty.")
        return
    check_endpoint(config.url, config.api_key_env, key)
    for name in ("processes", "disk_mib", "site_packages"):
        if getattr(config, name) != getattr(SandboxConfig(), name):
            raise ConfigError(f"{key}.{name} can't apply to {key}.url: a SandboxFusion service decides that itself.")
