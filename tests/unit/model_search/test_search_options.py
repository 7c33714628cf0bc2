"""Validation of the options of `search`."""

import pytest


@pytest.mark.parametrize("duration", ["15", "soon", "0m", "-5m", "1,5m"])
def test_time_requires_a_positive_number_and_a_unit(run_cli, tmp_path, duration):
    assert "--time" in run_cli("search", "--data", tmp_path, f"--time={duration}").get_input_error()
