"""Render check results in the formats that CI systems read."""

from pathlib import Path
from xml.etree import ElementTree

from plantcompress.console import escape_control_characters
from plantcompress.reporting.checks import CheckResult
from plantcompress.reporting.markdown import render_table

SUITE_NAME = "plantcompress"
JUNIT_HEADER_BYTES = 200


def is_own_junit_file(file: Path) -> bool:
    """Return whether `file` starts as the output of `render_junit_xml` does."""
    with file.open("rb") as stream:
        header = stream.read(JUNIT_HEADER_BYTES)
    return header.startswith(b"<?xml") and f'<testsuites><testsuite name="{SUITE_NAME}"'.encode() in header


def render_junit_xml(results: list[CheckResult]) -> bytes:
    """Return a JUnit XML document with one test case for each result."""
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        root,
        "testsuite",
        name=SUITE_NAME,
        tests=str(len(results)),
        failures=str(_count_failures(results)),
    )
    for result in results:
        test_case = ElementTree.SubElement(
            suite, "testcase", classname=escape_control_characters(result.model), name=result.check
        )
        if not result.passed:
            message = escape_control_characters(result.detail)
            failure = ElementTree.SubElement(test_case, "failure", message=message)
            failure.text = escape_control_characters(str(result))
    return bytes(ElementTree.tostring(root, "utf-8", xml_declaration=True))


def format_check_counts(results: list[CheckResult]) -> str:
    """Return how many checks failed, or that all passed."""
    failure_count = _count_failures(results)
    if failure_count:
        return f"{failure_count} of {len(results)} checks failed"
    return f"{len(results)} of {len(results)} checks passed"


def render_step_summary(results: list[CheckResult]) -> str:
    """Return Markdown to append to `GITHUB_STEP_SUMMARY`, with the failures first."""
    rows = [
        ["pass" if result.passed else "FAIL", result.model, result.check, result.detail]
        for result in sorted(results, key=lambda result: result.passed)
    ]
    table = render_table(["Result", "Model", "Check", "Detail"], rows, alignment="---")
    return f"\n### plantcompress: {format_check_counts(results)}\n\n{table}\n"


def _count_failures(results: list[CheckResult]) -> int:
    return len([result for result in results if not result.passed])
