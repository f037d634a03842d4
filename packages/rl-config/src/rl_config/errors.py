"""The error that stands for a user's mistake."""

import contextlib
import re
from collections.abc import Iterator

from rl_config.support.redaction import redacted


class ConfigError(ValueError):
    """A mistake in settings or data. Its message is complete: the `rl` command prints it alone and exits with 2."""

    def __init__(self, message: object = "") -> None:
        super().__init__(redacted(str(message)))


@contextlib.contextmanager
def renaming(key: str) -> Iterator[None]:
    """What loads a model speaks of `model.path`. Inside, that means `key`."""
    try:
        yield
    except ConfigError as error:
        message = re.sub(r"(?<![\w./])model\.path", key, str(error))
        if key.endswith(".path"):
            message = re.sub(r"(?<![\w./])model\.(?=trust_remote_code|lora)", key.removesuffix("path"), message)
        if key == "algorithm.teacher":
            message = message.replace("model.trust_remote_code", "algorithm.teacher_trust_remote_code")
        raise ConfigError(message) from error
