"""`plantcompress check`."""

import os
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import click

from plantcompress.cli import options, output
from plantcompress.cli.exit_codes import ExitCode, get_exit_code
from plantcompress.console import log_status, log_warning
from plantcompress.errors import InputError

if TYPE_CHECKING:
    from plantcompress.recipe.schema import CheckSpec, ToleranceSpec
    from plantcompress.reporting.checks import CheckResult


class CheckCommand(click.Command):
    """Adds one option for each budget and tolerance, on first use: the schema is slow to import."""

    @cached_property
    def _spec_options(self) -> list[click.Parameter]:
        from plantcompress.recipe.schema import CheckSpec, ToleranceSpec

        return [*options.create_spec_options(CheckSpec), *options.create_spec_options(ToleranceSpec)]

    def get_params(self, ctx: click.Context) -> list[click.Parameter]:
        return [*self._spec_options, *super().get_params(ctx)]


@click.command("check", cls=CheckCommand)
@click.argument("run_path", metavar="RUN", type=Path)
@click.option(
    "--baseline", type=Path, metavar="RUN", help="A saved baseline or an earlier run to compare with."
)
@click.option(
    "--save-baseline",
    "new_baseline_directory",
    type=Path,
    metavar="DIR",
    help="If every check passes, write a small baseline directory to commit.",
)
@click.option(
    "--allow-regression",
    is_flag=True,
    help="Let --save-baseline replace a baseline that the run is worse than or cannot be compared with.",
)
@click.option(
    "--target",
    metavar="NAME",
    help="Fail unless the run was built for this target.",
)
@click.option("--junit", "junit_file", type=Path, metavar="FILE", help="Write the results as JUnit XML.")
@options.timings_option
@options.verbose_option
def check_command(
    run_path: Path,
    baseline: Path | None,
    new_baseline_directory: Path | None,
    allow_regression: bool,
    target: str | None,
    junit_file: Path | None,
    timing_files: tuple[Path, ...],
    **spec_options: str | None,
) -> ExitCode:
    """Check a run against budgets and a baseline; exit 1 on failure."""
    from plantcompress.formats.output_files import check_output_files
    from plantcompress.reporting.baseline import find_replaced_baseline, publish_baseline
    from plantcompress.reporting.ci import is_own_junit_file
    from plantcompress.reporting.gate import check_run

    if allow_regression and not new_baseline_directory:
        raise InputError("--allow-regression requires --save-baseline.")
    if junit_file:
        check_output_files([junit_file], is_own_junit_file)
    replaced_baseline = find_replaced_baseline(new_baseline_directory) if new_baseline_directory else None
    budgets, tolerances = _parse_specs(spec_options, has_baseline=bool(baseline or new_baseline_directory))
    gate_results = check_run(
        run_path,
        budgets,
        baseline_paths=list(dict.fromkeys(path for path in (baseline, replaced_baseline) if path)),
        tolerances=tolerances,
        timing_files=timing_files,
        target=target,
    )
    results = gate_results.list_all()
    if not results and not new_baseline_directory:
        raise InputError(
            f"{run_path}: nothing to check. Give a budget such as --min-accuracy, or --baseline."
        )
    _write_results(results, junit_file)

    meets_budgets = all(result.passed for result in gate_results.run_results)
    passed = meets_budgets and (allow_regression or all(result.passed for result in results))
    if new_baseline_directory and passed:
        publish_baseline(new_baseline_directory, run_path, budgets.model)
        log_status(f"Saved the baseline in {new_baseline_directory}.")
    elif new_baseline_directory:
        hint = " To accept the regression, add --allow-regression." if meets_budgets else ""
        log_warning(f"The baseline was not saved, since a check failed.{hint}")
    return get_exit_code(passed)


def _parse_specs(spec_options: dict[str, str | None], has_baseline: bool) -> tuple[CheckSpec, ToleranceSpec]:
    from plantcompress.recipe.schema import CheckSpec, ToleranceSpec
    from plantcompress.recipe.yaml_parser import validate_spec

    budget_options = {key: spec_options[key] for key in CheckSpec.model_fields}
    tolerance_options = {key: spec_options[key] for key in ToleranceSpec.model_fields}
    budget_values = options.parse_option_values(budget_options, "check")
    tolerance_values = options.parse_option_values(tolerance_options, "check")
    if tolerance_values and not has_baseline:
        first_key = next(iter(tolerance_values))
        raise InputError(f"{tolerance_values.get_location(first_key)} requires --baseline.")
    budgets = validate_spec(CheckSpec, budget_values, "the check")
    tolerances = validate_spec(ToleranceSpec, tolerance_values, "the check")
    return budgets, tolerances


def _write_results(results: list[CheckResult], junit_file: Path | None) -> None:
    """Write `results` to stdout, to `junit_file` if given, and to the step summary in GitHub Actions."""
    from plantcompress.formats.output_files import write_output_files
    from plantcompress.reporting.ci import (
        format_check_counts,
        is_own_junit_file,
        render_junit_xml,
        render_step_summary,
    )

    for result in results:
        status = "pass" if result.passed else "FAIL"
        output.print_text(f"{status}  {result}")
    if results:
        output.print_text(f"{format_check_counts(results)}.")
    if junit_file:
        write_output_files({junit_file: render_junit_xml(results)}, is_own_junit_file)
    step_summary_path = os.environ.get("GITHUB_STEP_SUMMARY")
    if step_summary_path:
        with Path(step_summary_path).open("a", encoding="utf-8") as file:
            file.write(render_step_summary(results))
