"""Command lookup, `--verbose`, exit codes and option parsing."""

import errno
import warnings

import pytest

from plantcompress import cache
from plantcompress.cli.main import COMMANDS
from plantcompress.cli.options import parse_option_values
from plantcompress.cli.search import parse_duration
from plantcompress.console import log_debug
from plantcompress.errors import InputError
from plantcompress.recipe.stage_table import STAGES

COMMAND_ARGUMENTS = [[name] for name in COMMANDS] + [["chain", kind] for kind in STAGES]


@pytest.mark.parametrize("arguments", COMMAND_ARGUMENTS, ids=" ".join)
def test_every_command_lists_verbose_in_its_help(run_cli, arguments):
    result = run_cli(*arguments, "--help")
    assert result.exit_code == 0
    assert "--verbose" in result.stdout


def test_misspelled_command_gets_a_suggestion(run_cli):
    assert "predict" in run_cli("predikt").get_input_error()


@pytest.mark.parametrize(
    ("arguments", "is_verbose"),
    [(["--verbose", "cache"], True), (["cache", "--verbose"], True), (["cache"], False)],
)
def test_only_verbose_shows_debug_messages_and_warnings(run_cli, monkeypatch, recwarn, arguments, is_verbose):
    def get_size_with_diagnostics():
        log_debug("debug message")
        warnings.warn("library warning", stacklevel=1)
        return 0

    monkeypatch.setattr(cache, "get_cache_size", get_size_with_diagnostics)
    result = run_cli(*arguments)
    assert result.exit_code == 0
    assert ("debug message" in result.stderr) == is_verbose
    assert bool(recwarn.list) == is_verbose


@pytest.mark.parametrize(
    ("error", "expected_exit_code"),
    [
        (InputError("invalid"), 2),
        (OSError(errno.ENOSPC, "disk full"), 2),
        (KeyboardInterrupt(), 130),
        (ZeroDivisionError("first line\nsecond line"), 3),
        (MemoryError(), 3),
        (OSError(errno.ENOMEM, "Cannot allocate memory"), 3),
        (OSError("cannot open shared object file"), 3),
        (EOFError(), 3),
        (SystemExit(1), 3),
    ],
    ids=repr,
)
def test_error_is_one_line_and_an_exit_code(run_cli, monkeypatch, error, expected_exit_code):
    def raise_error():
        raise error

    monkeypatch.setattr(cache, "get_cache_size", raise_error)
    result = run_cli("cache")
    assert result.exit_code == expected_exit_code
    assert len(result.stderr.strip().splitlines()) == 1
    assert "raise_error" in run_cli("cache", "--verbose").stderr


def test_option_values_are_parsed_as_recipe_values():
    option_values = {"mean": "0.1,0.2,0.3", "sweep": "{lr: [1]}", "min_lr": "0", "control": False, "lr": None}
    values = parse_option_values(option_values, "distill")
    assert values == {"mean": [0.1, 0.2, 0.3], "sweep": {"lr": [1]}, "min_lr": "0", "control": False}
    assert values.get_location("min_lr") == "distill --min-lr"


@pytest.mark.parametrize(("text", "expected_seconds"), [("90s", 90), ("1h30m", 5400), ("1.5 Minutes", 90)])
def test_duration_is_parsed_to_seconds(text, expected_seconds):
    assert parse_duration(text) == expected_seconds


@pytest.mark.parametrize("text", ["15", "0s", "5ms", "-1h"])
def test_invalid_duration_is_rejected(text):
    with pytest.raises(InputError, match="--time"):
        parse_duration(text)
