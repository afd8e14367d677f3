"""The ways a command ends early. `cli.run` turns each into a short message and an exit code."""


class UsageError(ValueError):
    """Bad input. The message names the flag or file, and the remedy. Exit code 2."""


class RunError(RuntimeError):
    """Work that started and could not finish. Exit code 1."""


class Diverged(RunError):
    """A value is no longer finite. `Run` adds the step, and the checkpoint that is kept."""


class EnvironmentFailed(RunError):
    """An environment raised, exited or gave NaN. The agent is as it was before that call."""


class Stopped(Exception):
    """A signal asked for a stop. Exit code 128 plus the signal's number, as in a shell."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.exit_code = 128 + signal_number


def require(condition: object, message: str) -> None:
    if not condition:
        raise UsageError(message)
