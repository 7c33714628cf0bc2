"""`measure` for another tool's ONNX file: a report that `report` can merge with a run's."""

import os
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from plantcompress.cache import compute_sha256
from plantcompress.data.dataset import Dataset
from plantcompress.data.model_classes import match_class_spelling, read_class_file
from plantcompress.errors import InputError
from plantcompress.evaluation.benchmark import measure_speed
from plantcompress.evaluation.evaluator import SessionFactory, evaluate_model_file
from plantcompress.evaluation.machine import describe_machine
from plantcompress.export.foreign_onnx import ForeignModel, ForeignSession, adapt_foreign_model
from plantcompress.formats.publishing import check_output_directory, list_run_files, publish_files
from plantcompress.formats.report import DataSummary, ModelIdentity, ModelResult, Report
from plantcompress.formats.run_directory import RunDirectory
from plantcompress.models.registry import IMAGENET_NORMALIZATION
from plantcompress.pipeline import leakage
from plantcompress.pipeline.measurement import read_run_data_spec
from plantcompress.recipe.config import RgbValues
from plantcompress.recipe.paths import resolve_path
from plantcompress.recipe.schema import DataSpec, sanitize_name
from plantcompress.reporting.render import render_report_files


@dataclass(frozen=True, kw_only=True)
class ForeignOptions:
    """What an ONNX file does not say. `classes` is a file, or comma-separated names, in output order."""

    classes: str | None = None
    mean: RgbValues | None = None
    std: RgbValues | None = None
    image_size: int | None = None


def measure_foreign_model(
    model: ForeignModel,
    options: ForeignOptions,
    data: str | None = None,
    threads: int = 1,
    device_name: str | None = None,
    output_directory: Path | None = None,
) -> Report:
    """Measure `model`, and write its report to `output_directory` if that is given.

    `data` is a dataset, or a run directory whose data and split are used.
    """
    name = sanitize_name(model.file.stem)
    _validate_options(model, options, has_data=data is not None)
    if output_directory is not None:
        check_output_directory(output_directory, name, list_run_files([]))
    adapt_model = partial(
        adapt_foreign_model,
        model,
        mean=options.mean or IMAGENET_NORMALIZATION.mean,
        std=options.std or IMAGENET_NORMALIZATION.std,
        image_size=options.image_size,
    )
    classes = _parse_classes(options.classes)
    session = ForeignSession(adapt_model(classes), threads)
    dataset = None if data is None else _open_dataset(data, session.image_size, model.file)
    if dataset is not None:
        classes = match_class_spelling(session.classes, dataset.classes)

    with tempfile.TemporaryDirectory() as directory:
        file = Path(directory) / model.file.name
        file.write_bytes(adapt_model(classes))
        session_factory = SessionFactory("foreign", partial(ForeignSession, file))
        evaluation = evaluate_model_file(file, name, dataset, session_factory=session_factory)
    file_values = {"size_bytes": model.size_bytes, "sha256": compute_sha256(model.file)}
    (speed,) = measure_speed([session])
    result = ModelResult(
        **dict(ModelIdentity(name=name, stage="measure", file="")),
        **dict(evaluation.cost.model_copy(update=file_values)),
        **dict(evaluation.metrics),
        **dict(speed),
        notes=evaluation.list_notes() + (leakage.list_file_notes(model.file) if dataset else []),
    )
    report = Report(
        recipe=name,
        data=dataset.summarize() if dataset else DataSummary(),
        machine=describe_machine(threads, session.runtime, device_name),
        models=[result],
    )
    if output_directory is not None:
        publish_files(output_directory, name, dict(render_report_files(report)))
    return report


def _validate_options(model: ForeignModel, options: ForeignOptions, has_data: bool) -> None:
    if model.takes_raw_pixels and (options.mean or options.std):
        raise InputError(f"{model.file}: its uint8 input takes raw pixels. Remove --mean and --std.")
    has_normalization = model.takes_raw_pixels or (options.mean and options.std)
    if has_data and not (options.classes and has_normalization):
        raise InputError(
            f"{model.file}: another tool wrote this file, so --data requires --classes, its class names in "
            "output order, and for a float input --mean and --std. ImageNet's are "
            "--mean 0.485,0.456,0.406 --std 0.229,0.224,0.225."
        )


def _parse_classes(text: str | None) -> list[str] | None:
    if text is None:
        return None
    # `os.path.isfile` returns False for a list of names that is too long to be a path.
    is_file = os.path.isfile(text)  # noqa: PTH113
    classes = read_class_file(Path(text)) if is_file else [name.strip() for name in text.split(",")]
    if len(classes) < 2 or len(set(classes)) < len(classes):
        raise InputError(
            f"--classes {text}: expected a file, or comma-separated names, with no repeated name."
        )
    return classes


def _open_dataset(data: str, image_size: int, model_file: Path) -> Dataset:
    run = RunDirectory(Path(data))
    data_spec = read_run_data_spec(run) if Path(data).is_dir() else None
    data_spec = data_spec or DataSpec(path=resolve_path(data, Path.cwd()))
    return leakage.open_evaluation_dataset(data_spec, image_size, [model_file])
