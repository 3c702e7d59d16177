"""Expected failures. The command line prints each as one message, with no traceback."""


class RunError(Exception):
    """A run, check or plan failed."""

    exit_status = 1


class UsageError(RunError):
    """The flags or an input file are wrong."""

    exit_status = 2


class EngineDied(RunError):
    """The loop survives this by starting another."""


class RankDied(RunError):
    """The job survives this by resuming from its last checkpoint."""


class StepRefused(RunError):
    """A loss or gradient is not finite. Every rank has left its weights as they were."""


class Terminated(RunError):
    """SIGTERM has been obeyed."""

    exit_status = 143
