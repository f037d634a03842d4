"""The settings of `reward.sandbox` and `rollout.sandbox`."""

from dataclasses import dataclass

from rl_config.fields import setting


@dataclass(kw_only=True)
class SandboxConfig:
    timeout_seconds: float = setting(5.0, "A program is stopped after this long.", above=0)
    memory_mib: int = setting(1024, "Address space of each of a program's processes.", at_least=64)
    processes: int = setting(8, "The most processes and threads of one program.", at_least=2)
    output_mib: float = setting(1.0, "A program that prints more is stopped.", above=0)
    disk_mib: int = setting(64, "The size of a program's `/tmp`, the only folder that it can write to.", at_least=1)
    site_packages: bool = setting(False, "Let programs import the installed packages, besides the standard library.")
    url: str | None = setting(
        None, "A SandboxFusion service that runs the programs. Null: bubblewrap, on this machine."
    )
    api_key_env: str | None = setting(None, "The name of the environment variable that holds the service's key.")
