"""Status logging, suppression of library output, and progress reporting."""

import gc
import io
import logging
import sys
import warnings

import pytest

from plantcompress import console


@pytest.fixture(autouse=True)
def unconfigured_logger(monkeypatch):
    """Undo `configure_logging` for the duration of a test."""
    previous_level = console.logger.level
    monkeypatch.setattr(console.logger, "handlers", [])
    monkeypatch.setattr(console.logger, "propagate", True)
    console.logger.setLevel(logging.NOTSET)
    yield
    console.logger.setLevel(previous_level)


def get_global_settings():
    return logging.root.manager.disable, list(warnings.filters), gc.get_threshold()


def test_control_characters_are_escaped_except_newlines():
    assert console.escape_control_characters("é\x1b[2J\r\n") == "é\\x1b[2J\\r\n"


def test_status_is_logged_once_to_the_current_stderr(monkeypatch):
    console.configure_logging()
    console.configure_logging()
    stream = io.StringIO()
    monkeypatch.setattr(sys, "stderr", stream)
    console.log_status("50%s \x07")
    assert stream.getvalue() == "50%s \\x07\n"


@pytest.mark.parametrize(("verbose", "expected_lines"), [(False, ["status"]), (True, ["debug", "status"])])
def test_debug_messages_require_verbose(capsys, verbose, expected_lines):
    console.configure_logging(verbose)
    console.log_debug("debug")
    console.log_status("status")
    assert capsys.readouterr().err.splitlines() == expected_lines


def test_unconfigured_logger_propagates_to_the_callers_handler(monkeypatch, capsys):
    stream = io.StringIO()
    monkeypatch.setattr(logging.root, "handlers", [logging.StreamHandler(stream)])
    console.logger.setLevel(logging.INFO)
    console.log_status("status")
    assert stream.getvalue() == "status\n"
    assert capsys.readouterr().err == ""


def test_suppression_hides_library_output_but_not_status(monkeypatch, capsys, recwarn):
    library_logger = logging.getLogger("example_library")
    monkeypatch.setattr(library_logger, "handlers", [logging.StreamHandler(sys.stderr)])
    console.configure_logging()
    with console.suppress_library_output():
        library_logger.error("library")
        warnings.warn("library", stacklevel=1)
        console.log_debug("debug")
        console.log_status("status")
    assert capsys.readouterr().err == "status\n"
    assert len(recwarn) == 0


def test_suppression_restores_global_settings_after_an_exception():
    expected_settings = get_global_settings()
    with pytest.raises(RuntimeError), console.suppress_library_output():
        assert get_global_settings() != expected_settings
        raise RuntimeError
    assert get_global_settings() == expected_settings


@pytest.fixture
def clock(monkeypatch):
    """A mock of `time.monotonic` that returns `clock["seconds"]`."""
    state = {"seconds": 0}
    monkeypatch.setattr(console.time, "monotonic", lambda: state["seconds"])
    return state


def test_resumed_progress_is_logged_per_interval_with_the_remaining_time(clock, capsys):
    console.configure_logging()
    with console.track_progress("training", total=100, completed=40) as advance_progress:
        for seconds in (10, 20, 30):
            clock["seconds"] = seconds
            advance_progress(10)
    (line,) = capsys.readouterr().err.splitlines()
    assert "60%" in line
    assert "0:00:40" in line


def test_hidden_progress_logs_nothing(clock, capsys):
    console.configure_logging()
    with console.track_progress("training", total=100, hidden=True) as advance_progress:
        clock["seconds"] = 60
        advance_progress(10)
    assert capsys.readouterr().err == ""


def test_terminal_gets_a_progress_bar_with_a_literal_description(monkeypatch, capsys):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with console.track_progress("[bold]training", total=2) as advance_progress:
        advance_progress(2)
    assert "[bold]training" in capsys.readouterr().err
