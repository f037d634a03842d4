"""The error that stands for a user's mistake."""


class ConfigError(ValueError):
    """A mistake in settings or data. Its message is complete: the `rl` command prints it alone and exits with 2."""
