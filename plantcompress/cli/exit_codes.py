"""The process exit codes."""

from enum import IntEnum


class ExitCode(IntEnum):
    """`CHECK_FAILED` means that the command completed, but a model missed a budget or a tolerance."""

    SUCCESS = 0
    CHECK_FAILED = 1
    INVALID_INPUT = 2
    UNEXPECTED_ERROR = 3
    INTERRUPTED = 130
    BROKEN_PIPE = 141


def get_exit_code(passed: bool) -> ExitCode:
    """Return the exit code of a completed command, given whether all of its checks `passed`."""
    return ExitCode.SUCCESS if passed else ExitCode.CHECK_FAILED
