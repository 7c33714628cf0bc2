"""The budgets of the `check` command, on a stored run whose metrics are constants."""

import pytest
from helpers import REPOSITORY_ROOT

import plantcompress
from plantcompress.recipe.schema import CheckSpec
from plantcompress.reporting.checks import check_budgets

# Its model "int8" has accuracy 0.9969, a worst class recall of 0.9833 and a size of 28,992 bytes.
STORED_RUN = REPOSITORY_ROOT / "tests/stored/format-1"


@pytest.mark.parametrize(
    ("option", "passing_limit", "failing_limit"),
    [
        ("--min-accuracy", 0.996, 0.997),
        ("--min-accuracy", "99.6%", "99.7%"),
        ("--min-class-recall", "{healthy: 98%}", "{blight: 1, healthy: 1, leaf spot: 1, mosaic: 1}"),
        ("--min-class-recall", 0.98, 0.99),
        ("--max-size", "29KB", "28 kb"),
        ("--max-gflops", 1, "1e-6"),
        ("--max-latency-ms", 1e6, 1e-6),
    ],
)
def test_budget_sets_the_exit_code(run_cli, option, passing_limit, failing_limit):
    assert run_cli("check", STORED_RUN, option, passing_limit).exit_code == 0
    assert run_cli("check", STORED_RUN, option, failing_limit).exit_code == 1


def test_value_equal_to_its_limit_passes():
    model = plantcompress.open_report(STORED_RUN).model("int8")
    budgets = CheckSpec(min_accuracy=model.accuracy, max_size=model.size_bytes)
    results = check_budgets([model], budgets, classes=[])
    assert {result.check: result.passed for result in results} == {"min_accuracy": True, "max_size": True}


def test_unmeasured_metric_fails_its_budget():
    model = plantcompress.open_report(STORED_RUN).model("int8").model_copy(update={"accuracy": None})
    (result,) = check_budgets([model], CheckSpec(min_accuracy=0), classes=[])
    assert not result.passed


@pytest.mark.parametrize(
    ("arguments", "expected_name"),
    [
        pytest.param(["--min-accuracy", 98], "--min-accuracy", id="percentage-instead-of-fraction"),
        pytest.param(["--max-slowdown", 0.2], "--baseline", id="tolerance-without-baseline"),
        pytest.param(["--model", "in8", "--max-size", "1MB"], '"int8"', id="misspelled-model"),
        pytest.param(["--min-class-recall", "{rsut: 0.5}"], '"rust"', id="misspelled-class"),
        pytest.param(["--allow-regression"], "--save-baseline", id="flag-without-save-baseline"),
    ],
)
def test_invalid_check_is_rejected(run_cli, arguments, expected_name):
    assert expected_name in run_cli("check", STORED_RUN, *arguments).get_input_error()
