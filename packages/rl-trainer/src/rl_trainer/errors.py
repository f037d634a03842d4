"""How a run that had started can end early. A mistake found before it starts is a `ConfigError`."""

from rl_config.support.redaction import redacted


class TrainingError(RuntimeError):
    """The run can't go on. The message is complete: the `rl` command prints it alone and exits with 1.

    `facts` go into the error's line of `warnings.jsonl`, for programs to read.
    """

    def __init__(self, message: object = "", **facts: int) -> None:
        super().__init__(redacted(str(message)))
        self.facts = facts


class LoopError(TrainingError):
    """A loop has used its session in a way that can't work. The message says what to do."""


class WorkerLost(TrainingError):
    """A training worker, a host or a link was lost, and no code is at fault, so another try may go well."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run, after it had saved."""

    def __init__(self, signal: int) -> None:
        super().__init__("Stopped. Every finished step is saved, and the same command resumes.")
        self.signal = signal
