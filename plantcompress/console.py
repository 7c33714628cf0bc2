"""Status messages and progress bars.

Messages go to the "plantcompress" logger. Only an entry point (the CLI, a Ray worker) calls
`configure_logging` or `suppress_library_output`: a library call changes no logging or warning setting.
"""

import gc
import logging
import re
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

PROGRESS_LOG_INTERVAL_SECONDS = 15
GC_ALLOCATION_THRESHOLD = 50_000
# C0 and C1 controls, zero-width spaces, line separators, bidirectional overrides, surrogates and
# noncharacters. The spaces and joiners that scripts such as Japanese and Persian need are not among them.
CONTROL_CHARACTER_PATTERN = re.compile(
    r"[\x00-\x1f\x7f-\x9f\u200b\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufeff\ufffe\uffff]"
)

logger = logging.getLogger("plantcompress")
_is_library_output_suppressed = False


class _StderrHandler(logging.Handler):
    """Writes to the current `sys.stderr`, which rich replaces while it shows a progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr, flush=True)


_stderr_handler = _StderrHandler()


def configure_logging(verbose: bool = False) -> None:
    """Send status messages to stderr, and debug messages too if `verbose`. Idempotent."""
    logger.addHandler(_stderr_handler)
    logger.setLevel(logging.DEBUG if verbose else logging.INFO)
    # Some dependencies add a handler to the root logger, which would print each message again.
    logger.propagate = False


@contextmanager
def suppress_library_output() -> Iterator[None]:
    """Disable Python warnings and the logs of other libraries. plantcompress's messages are still logged.

    Also raises the garbage collector's threshold: importing and tracing allocate millions of long-lived
    objects.
    """
    global _is_library_output_suppressed
    was_suppressed = _is_library_output_suppressed
    previous_disable_level = logging.root.manager.disable
    previous_gc_thresholds = gc.get_threshold()

    _is_library_output_suppressed = True
    # torch and others set their own levels and handlers on import, so the root level would not reach them.
    logging.disable(logging.ERROR)
    gc.set_threshold(GC_ALLOCATION_THRESHOLD)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        _is_library_output_suppressed = was_suppressed
        logging.disable(previous_disable_level)
        gc.set_threshold(*previous_gc_thresholds)


def escape_control_characters(text: str, keep_newlines: bool = True) -> str:
    """Escape the control characters that a file or class name could send to a terminal or a text file."""
    if keep_newlines and "\n" in text:
        return "\n".join(map(escape_control_characters, text.split("\n")))
    return CONTROL_CHARACTER_PATTERN.sub(lambda match: ascii(match[0])[1:-1], text)


def log_debug(message: str) -> None:
    """Log `message` at level DEBUG, which the CLI shows with `--verbose`."""
    _log_message(logging.DEBUG, message)


def log_status(message: str) -> None:
    """Log `message` at level INFO."""
    _log_message(logging.INFO, message)


def log_warning(message: str) -> None:
    """Log `message` at level WARNING."""
    _log_message(logging.WARNING, message)


def log_error(message: str) -> None:
    """Log `message` at level ERROR."""
    _log_message(logging.ERROR, message)


def _log_message(level: int, message: str) -> None:
    message = escape_control_characters(message)
    if not _is_library_output_suppressed:
        logger.log(level, message, stacklevel=3)
    elif level >= logger.getEffectiveLevel():
        # `logging.disable` applies to every logger, but `Logger.handle` does not check it.
        logger.handle(logger.makeRecord(logger.name, level, __file__, 0, message, args=(), exc_info=None))


@contextmanager
def track_progress(
    description: str,
    total: int,
    completed: int = 0,
    hidden: bool = False,
    get_detail: Callable[[], str] = str,
) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances a task of `total` units by a number of units.

    A terminal gets a progress bar. Otherwise a status message is logged at a fixed interval.
    `completed` is the number of units done before the call, as in a resumed training run.
    `get_detail` returns the text to show after the progress, such as the current loss.
    """
    if hidden:
        yield lambda unit_count: None
    elif sys.stderr.isatty():
        with _show_progress_bar(description, total, completed, get_detail) as advance:
            yield advance
    else:
        yield _create_progress_logger(description, total, completed, get_detail)


@contextmanager
def _show_progress_bar(
    description: str, total: int, completed: int, get_detail: Callable[[], str]
) -> Iterator[Callable[[int], None]]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

    columns = [
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.fields[detail]}", markup=False),
    ]
    with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
        task_id = progress.add_task(
            escape_control_characters(description), total=total, completed=completed, detail=get_detail()
        )
        yield lambda unit_count: progress.update(task_id, advance=unit_count, detail=get_detail())


def _create_progress_logger(
    description: str, total: int, initial_count: int, get_detail: Callable[[], str]
) -> Callable[[int], None]:
    start_time = time.monotonic()
    last_log_time = start_time
    completed = initial_count

    def advance_progress(unit_count: int) -> None:
        nonlocal completed, last_log_time
        completed += unit_count
        now = time.monotonic()
        if now - last_log_time < PROGRESS_LOG_INTERVAL_SECONDS:
            return
        last_log_time = now
        seconds_per_unit = (now - start_time) / (completed - initial_count)
        remaining_time = timedelta(seconds=round(seconds_per_unit * (total - completed)))
        parts = [f"{completed / total:.0%}", f"{remaining_time} remaining", get_detail()]
        log_status(f"{description}: {', '.join(filter(None, parts))}")

    return advance_progress
