"""The entry point: the command group, logging setup and exit codes."""

import errno
import io
import os
import pkgutil
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import click

from plantcompress.cli import options
from plantcompress.cli.exit_codes import ExitCode
from plantcompress.cli.interrupts import enforce_interrupts
from plantcompress.console import configure_logging, log_debug, log_error, suppress_library_output
from plantcompress.errors import InputError, get_first_line

COMMANDS = {
    "audit": "plantcompress.cli.audit:audit_command",
    "cache": "plantcompress.cli.cache:cache_command",
    "chain": "plantcompress.cli.chain:chain_command",
    "check": "plantcompress.cli.check:check_command",
    "explain": "plantcompress.cli.explain:explain_command",
    "export": "plantcompress.cli.export:export_command",
    "measure": "plantcompress.cli.measure:measure_command",
    "predict": "plantcompress.cli.predict:predict_command",
    "recipes": "plantcompress.cli.recipes:recipes_command",
    "report": "plantcompress.cli.report:report_command",
    "run": "plantcompress.cli.run:run_command",
    "search": "plantcompress.cli.search:search_command",
}
DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
OUT_OF_MEMORY_PATTERN = re.compile(r"MemoryError|out of memory|allocate memory|bad_alloc")


class LazyGroup(click.Group):
    """Imports a module of `COMMANDS` only when its command is requested."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in COMMANDS:
            return pkgutil.resolve_name(COMMANDS[cmd_name])
        # click suggests a correction from the registered commands.
        for name, import_path in COMMANDS.items():
            self.add_command(pkgutil.resolve_name(import_path), name)
        return None

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _abort_on_broken_pipe():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with _abort_on_broken_pipe():
            return super().invoke(ctx)


@contextmanager
def _abort_on_broken_pipe() -> Iterator[None]:
    """Wrap `BrokenPipeError`, for which click would exit with 1, the code of a failed check."""
    try:
        yield
    except BrokenPipeError as error:
        raise click.Abort from error


@click.group(
    cls=LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
)
@click.version_option(package_name="plantcompress")
@options.verbose_option
def root_command() -> None:
    """Turn labelled plant photos into a small, fast, accurate classifier.

    Try: plantcompress run quickstart
    """


def main(arguments: list[str] | None = None) -> None:
    """Run the command in `arguments` (default: `sys.argv`), and exit with an `ExitCode`."""
    _configure_stdout()
    configure_logging(verbose=False)
    try:
        exit_code = _invoke_command(arguments)
    except BaseException as error:
        cause = _unwrap_error(error)
        exit_code = _get_error_exit_code(cause)
        with suppress(OSError):  # stderr may be the stream that failed.
            _log_failure(cause, exit_code)
        _discard_unwritable_output()
    sys.exit(int(exit_code))


def _configure_stdout() -> None:
    """Write files and pipes in UTF-8 on every platform, and escape what a terminal cannot encode."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        encoding = sys.stdout.encoding if sys.stdout.isatty() else "utf-8"
        sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace")


def _invoke_command(arguments: list[str] | None) -> int:
    # `--verbose` receives this stack as the context's object, and closes it.
    with enforce_interrupts(), ExitStack() as output_suppression:
        output_suppression.enter_context(suppress_library_output())
        try:
            exit_code = root_command.main(
                arguments, prog_name="plantcompress", standalone_mode=False, obj=output_suppression
            )
        except SystemExit as exit_request:
            if exit_request.code:
                raise
            return ExitCode.SUCCESS  # click exits in this way after shell completion.
    return exit_code or ExitCode.SUCCESS


def _unwrap_error(error: BaseException) -> BaseException:
    """Return the exception that an `Abort` wraps, or the closed pipe on which rich exits."""
    cause = error.__context__
    if cause and (isinstance(error, click.Abort) or isinstance(cause, BrokenPipeError)):
        return cause
    return error


def _get_error_exit_code(error: BaseException) -> ExitCode:
    if isinstance(error, KeyboardInterrupt):
        return ExitCode.INTERRUPTED
    if isinstance(error, BrokenPipeError):
        return ExitCode.BROKEN_PIPE
    is_file_error = isinstance(error, OSError) and error.errno not in (None, errno.ENOMEM)
    if is_file_error or isinstance(error, InputError | click.ClickException):
        return ExitCode.INVALID_INPUT
    return ExitCode.UNEXPECTED_ERROR


def _log_failure(error: BaseException, exit_code: ExitCode) -> None:
    if isinstance(error, click.ClickException):
        error.show()
        return
    log_debug("".join(traceback.format_exception(error)))
    if exit_code == ExitCode.INTERRUPTED:
        log_error("Interrupted. Repeat the command to resume from the last completed epoch.")
    elif exit_code == ExitCode.UNEXPECTED_ERROR:
        log_error(_format_unexpected_error(error))
    elif exit_code == ExitCode.INVALID_INPUT:
        log_error(_format_os_error(error) if isinstance(error, OSError) else str(error).strip())


def _discard_unwritable_output() -> None:
    """Redirect a failed stream to the null device, or Python's final flush would change the exit code."""
    for stream in (sys.__stdout__, sys.__stderr__):
        if stream is None:
            continue
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _format_unexpected_error(error: BaseException) -> str:
    description = type(error).__name__
    if str(error).strip():
        description += f": {get_first_line(error).rstrip('.')}"
    # torch reports a failed allocation as a RuntimeError.
    if OUT_OF_MEMORY_PATTERN.search(description):
        description += ". Out of memory: reduce `batch_size` or `image_size`"
    return f"Unexpected error: {description}. Repeat the command with --verbose for the traceback."


def _format_os_error(error: OSError) -> str:
    message = f"{error.filename or 'I/O error'}: {error.strerror or error}."
    if error.errno in DISK_FULL_ERRNOS:
        message += " Free disk space, or move the cache with PLANTCOMPRESS_CACHE, and repeat the command."
    return message
