"""Add latencies that were measured on other machines to a report."""

from collections.abc import Sequence
from pathlib import Path

from plantcompress.errors import InputError
from plantcompress.formats.json_file import read_json_file
from plantcompress.formats.report import DeviceTiming, Report


def add_timings(report: Report, timing_files: Sequence[Path]) -> Report:
    """Return a copy of `report` with the latencies in `timing_files`, written by `measure --json`.

    Models are matched by SHA-256, not by name. A timing replaces a previous one from the same machine.
    """
    models = [model.model_copy() for model in report.models]
    report = report.model_copy(update={"models": models})
    for file in timing_files:
        if not file.is_file():
            raise InputError(f"{file}: no such file. Write it with `plantcompress measure RUN --json`.")
        device_report = read_json_file(Report, file, "timings")
        timings_by_sha256 = {
            model.sha256: DeviceTiming(
                machine=device_report.machine,
                latency_ms=model.latency_ms,
                latency_p95_ms=model.latency_p95_ms,
            )
            for model in device_report.models
            if model.sha256
        }
        if not any(model.sha256 in timings_by_sha256 for model in report.models):
            raise InputError(
                f'{file}: no `sha256` in it matches a model of "{report.recipe}". Measure this run again.'
            )
        for model in report.models:
            if model.sha256 in timings_by_sha256:
                model.devices = [
                    timing for timing in model.devices if timing.machine != device_report.machine
                ]
                model.devices.append(timings_by_sha256[model.sha256])
    return report
