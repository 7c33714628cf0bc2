"""Make Ctrl-C end the command even if a library discards the `KeyboardInterrupt`."""

import _thread
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

RETRY_INTERVAL_SECONDS = 0.2


class _InterruptHandler:
    """A SIGINT handler that raises `KeyboardInterrupt` again at intervals, until it is stopped."""

    def __init__(self) -> None:
        self.was_interrupted = False
        self.is_stopped = False
        self._is_retry = False
        self._timer: threading.Timer | None = None

    def __call__(self, signal_number: int, frame: FrameType | None) -> None:
        self.was_interrupted = True
        if self.is_stopped:
            return
        is_retry = self._is_retry
        self._is_retry = False
        self.cancel_retry()
        self._timer = threading.Timer(RETRY_INTERVAL_SECONDS, self._retry_interrupt)
        self._timer.daemon = True
        self._timer.start()
        # Only a second Ctrl-C, not a retry, aborts the cleanup code that the first one is running.
        if not (is_retry and _is_handling_interrupt()):
            raise KeyboardInterrupt

    def cancel_retry(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def _retry_interrupt(self) -> None:
        self._is_retry = True
        _thread.interrupt_main()


@contextmanager
def enforce_interrupts() -> Iterator[None]:
    """Raise `KeyboardInterrupt` from the block after SIGINT, however the code in the block handles it.

    Python discards the exception in a finalizer or a weak reference callback, both of which run during
    imports, and an extension module may convert it to `ImportError`.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    handler = _InterruptHandler()
    signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        handler.is_stopped = True
        handler.cancel_retry()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if handler.was_interrupted:
            raise KeyboardInterrupt


def _is_handling_interrupt() -> bool:
    error = sys.exception()
    while error is not None and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    return error is not None
