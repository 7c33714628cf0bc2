"""The `measure` command: report on existing model files, or on an architecture with random weights."""

import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from plantcompress.console import log_warning
from plantcompress.errors import InputError, suggest_match
from plantcompress.evaluation.benchmark import measure_speed
from plantcompress.evaluation.evaluator import SessionFactory, evaluate_model_file
from plantcompress.evaluation.machine import describe_machine
from plantcompress.evaluation.session_factories import create_session_factory
from plantcompress.export.int8_graph import UnsupportedLayerError
from plantcompress.formats.report import DataSummary, ModelIdentity, ModelResult, Report
from plantcompress.formats.run_directory import ModelDirectory, RunDirectory, find_model_file
from plantcompress.models.registry import find_architecture, list_architectures
from plantcompress.pipeline import leakage
from plantcompress.recipe.loader import load_recipe
from plantcompress.recipe.paths import resolve_path
from plantcompress.recipe.schema import DataSpec, sanitize_name

FIRMWARE_RUNTIME = "cortex-m4"


@dataclass(frozen=True)
class _ModelFile:
    identity: ModelIdentity
    path: Path


def measure_models(
    source: str,
    data: str | None = None,
    threads: int = 1,
    image_size: int | None = None,
    runtime: str = "onnxruntime",
    device_name: str | None = None,
) -> Report:
    """Measure `source`: a run directory, a model file or directory, or the name of an architecture.

    Accuracy is measured only if `data` is given. `image_size`, in pixels, applies only to an architecture.
    `device_name` labels this machine in the report.
    """
    measure_files = partial(_measure_files, threads=threads, runtime=runtime, device_name=device_name)
    path = Path(source)
    run = RunDirectory(path)
    if path.is_dir() and run.has_report():
        report = run.read_report()
        return measure_files(report.recipe, _list_run_models(run, report), resolve_data_spec(data, run))

    if path.exists():
        file = find_model_file(path)
        model_directory = ModelDirectory(file.absolute().parent)
        name = sanitize_name(model_directory.path.name if file.stem == "model" else file.stem)
        model = _ModelFile(ModelIdentity(name=name, stage="measure", file=str(file)), file.absolute())
        return measure_files(name, [model], resolve_data_spec(data, model_directory.get_run_directory()))

    if find_architecture(source) is None:
        suggestion = suggest_match(source, list_architectures())
        raise InputError(f'"{source}" is not a file, a directory or an architecture. {suggestion}')
    if data:
        raise InputError(
            f'--data requires a trained model, but "{source}" is an architecture. Use `run` first.'
        )
    with tempfile.TemporaryDirectory() as directory:
        file = ModelDirectory(Path(directory)).onnx_file
        file.write_bytes(export_architecture(source, image_size))
        identity = ModelIdentity(name=sanitize_name(source), stage="measure", file="", arch=source)
        return measure_files(identity.name, [_ModelFile(identity, file)], None)


def read_run_data_spec(run: RunDirectory) -> DataSpec | None:
    """Return the `data` section of the run's saved recipe, or None if `run` is not a complete run."""
    if not (run.recipe_file.is_file() and run.has_report()):
        return None
    return load_recipe([run.recipe_file]).spec.data


def resolve_data_spec(data: str | None, run: RunDirectory) -> DataSpec | None:
    """Return the spec for `--data`. It keeps the run's split, so that no training image is evaluated.

    If the run's data is gone and `data` has its name, it has moved, and is read with the run's keys.
    """
    if data is None:
        return None
    path = resolve_path(data, Path.cwd())
    run_data_spec = read_run_data_spec(run)
    if run_data_spec is None:
        return DataSpec(path=path)
    run_path = Path(str(run_data_spec.path))
    if run_path.resolve() == Path(path).resolve():
        return run_data_spec
    kept_keys = {"split_seed", "classes"}
    has_moved = run_path.name == Path(path).name and not run_path.exists()
    if has_moved:
        kept_keys |= {"columns", "fold", "keep_duplicates"}
        # A file of class names has moved too.
        if not isinstance(run_data_spec.class_names, str):
            kept_keys.add("class_names")
    return DataSpec(path=path, **run_data_spec.model_dump(include=kept_keys))


def export_architecture(arch: str, image_size: int | None) -> bytes:
    """Return the serialized ONNX model of `arch` with random weights. This imports torch."""
    from plantcompress.export.onnx_export import export_onnx
    from plantcompress.models.builder import create_reference_model

    return export_onnx(create_reference_model(arch, image_size)).SerializeToString()


def _list_run_models(run: RunDirectory, report: Report) -> list[_ModelFile]:
    models = []
    for result in report.models:
        file = run.get_model_directory(result.name).onnx_file
        if file.is_file():
            identity = ModelIdentity.model_validate(dict(result) | {"target_file": None})
            models.append(_ModelFile(identity, file))
        else:
            log_warning(f"Skipping {result.name}: {file} does not exist.")
    if not models:
        raise InputError(f"{run.path}: the run has no model files.")
    return models


def _create_session_factories(
    models: list[_ModelFile], runtime: str, threads: int
) -> dict[Path, SessionFactory]:
    """Return a factory for each model's path. A run's models that `runtime` cannot run are skipped."""
    factories = {}
    for model in models:
        try:
            factories[model.path] = create_session_factory(runtime, model.path, threads)
        except UnsupportedLayerError as error:
            if model is models[-1] and not factories:
                raise
            log_warning(f"Skipping {model.identity.name}: {error}")
    return factories


def _measure_files(
    report_name: str,
    models: list[_ModelFile],
    data_spec: DataSpec | None,
    threads: int,
    runtime: str,
    device_name: str | None,
) -> Report:
    is_firmware = runtime == FIRMWARE_RUNTIME
    factories = _create_session_factories(models, "c" if is_firmware else runtime, threads)
    models = [model for model in models if model.path in factories]
    sessions = [factories[model.path].create() for model in models]
    max_image_size = max(session.image_size for session in sessions)
    files = [model.path for model in models]
    dataset = leakage.open_evaluation_dataset(data_spec, max_image_size, files) if data_spec else None

    evaluations = [
        evaluate_model_file(model.path, model.identity.name, dataset, session_factory=factories[model.path])
        for model in models
    ]
    results = [
        ModelResult(
            **dict(model.identity),
            **dict(evaluation.cost),
            **dict(evaluation.metrics),
            **dict(speed),
            notes=evaluation.list_notes() + (leakage.list_file_notes(model.path) if dataset else []),
        )
        for model, evaluation, speed in zip(models, evaluations, measure_speed(sessions), strict=True)
    ]
    if is_firmware:
        # Imported here because only this runtime needs the C generator.
        from plantcompress.pipeline.firmware_measurement import measure_firmware

        results = [measure_firmware(result, file) for result, file in zip(results, files, strict=True)]
    return Report(
        recipe=report_name,
        data=dataset.summarize() if dataset else DataSummary(),
        machine=describe_machine(threads, sessions[0].runtime, device_name),
        models=results,
    )
