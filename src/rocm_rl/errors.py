"""Expected failures. The command line prints each as one message, with no traceback."""


class RunError(Exception):
    """A run, check or plan failed."""

    exit_status = 1


class UsageError(RunError):
    """The flags or an input file are wrong."""

    exit_status = 2
