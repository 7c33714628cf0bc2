"""Ctrl-C ends a command even if the code that it interrupts discards the exception."""

import signal
import time
from contextlib import suppress

import pytest

from plantcompress.cli import interrupts

TIMEOUT_SECONDS = 30


@pytest.fixture(autouse=True)
def default_sigint_handler(monkeypatch):
    """A background process inherits an ignored SIGINT."""
    monkeypatch.setattr(interrupts, "RETRY_INTERVAL_SECONDS", 0.005)
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


def test_discarded_interrupt_is_raised_again():
    has_finished = False
    with pytest.raises(KeyboardInterrupt), interrupts.enforce_interrupts():
        with suppress(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        for _ in range(100 * TIMEOUT_SECONDS):
            time.sleep(0.01)
        has_finished = True
    assert not has_finished
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_interrupt_converted_to_another_error_is_restored_after_its_cleanup():
    has_cleaned_up = False
    with pytest.raises(KeyboardInterrupt), interrupts.enforce_interrupts():
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt as error:
            for _ in range(10):
                time.sleep(interrupts.RETRY_INTERVAL_SECONDS)
            has_cleaned_up = True
            raise ImportError from error
    assert has_cleaned_up
