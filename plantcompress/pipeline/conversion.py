"""The `export` command: convert a model for another runtime, and compare the result with its ONNX file."""

import tempfile
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from plantcompress.data.dataset import Dataset
from plantcompress.errors import InputError, get_first_line, import_extra
from plantcompress.evaluation.backends.base import create_backend
from plantcompress.evaluation.benchmark import benchmark_interleaved
from plantcompress.evaluation.metrics import get_session_labels, predict_dataset
from plantcompress.formats.output_files import check_output_files, write_output_files
from plantcompress.formats.run_directory import ModelDirectory, find_model_file
from plantcompress.inference.litert_session import format_labels
from plantcompress.inference.onnxruntime_session import OnnxRuntimeSession
from plantcompress.inference.openvino_session import OpenVINOSession
from plantcompress.inference.session import InferenceSession
from plantcompress.pipeline import leakage
from plantcompress.pipeline.exported_files import (
    WEIGHTS_SUFFIX,
    is_directory_format,
    is_exported_file,
    list_output_files,
)
from plantcompress.pipeline.measurement import resolve_data_spec
from plantcompress.pipeline.target_conversion import convert_for_target
from plantcompress.recipe.schema import DataSpec, ToleranceSpec
from plantcompress.reporting.regression import compare_predictions
from plantcompress.targets import TARGETS, Target

MAX_ACCURACY_DROP = 0.005


@dataclass(frozen=True, kw_only=True)
class Conversion:
    """The result of `export`. The field names are its `--json` keys. Accuracies are None without data."""

    files: list[str]
    size_bytes: int
    """Of the model's files; flash for C."""
    ram_bytes: int | None
    """The arena of tflite-micro, or the RAM of the C firmware."""
    operators: list[str]
    """The builtin operators of a .tflite file."""
    unsure_below: float
    runtime: str
    latency_ms: float
    accuracy: float | None = None
    onnx_accuracy: float | None = None
    agreement: float | None = None
    """The fraction of the test images for which both files predict the same class."""
    failures: list[str] = field(default_factory=list)
    """Each significant loss against the ONNX file, with its fix."""
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class _ConvertedModel:
    contents: list[bytes]
    """In the order of `list_output_files`, without the labels file."""
    session: InferenceSession
    size_bytes: int
    ram_bytes: int | None = None
    operators: list[str] = field(default_factory=list)
    calibration_spec: DataSpec | None = None
    loss_fix: str
    """What the user can do if the conversion loses accuracy."""


def convert_model(model: Path, to: str, out: Path, data: str | None = None) -> Conversion:
    """Convert `model`, an ONNX file or its directory, to "openvino" or to a full-integer target.

    `out` is the file to write, or a directory for it. If `data` is given, both files are evaluated on its
    test split. Nothing is written to `out` unless the conversion and the evaluation succeed.
    """
    onnx_file = find_model_file(model).absolute()
    onnx_session = OnnxRuntimeSession(onnx_file)
    output_files = list_output_files(out, to)
    is_own_file = partial(is_exported_file, to=to, classes=onnx_session.classes)
    check_output_files(output_files, is_own_file)
    data_spec = resolve_data_spec(data, ModelDirectory(onnx_file.parent).get_run_directory())

    if to == "openvino":
        converted = _convert_to_openvino(onnx_file)
    else:
        converted = _convert_to_target(onnx_file, onnx_session, data_spec, TARGETS[to])
    (latency,) = benchmark_interleaved([converted.session])
    conversion = Conversion(
        files=sorted(str(file) for file in output_files),
        size_bytes=converted.size_bytes,
        ram_bytes=converted.ram_bytes,
        operators=converted.operators,
        unsure_below=onnx_session.unsure_below,
        runtime=converted.session.runtime,
        latency_ms=latency.latency_ms,
    )
    # Calibration produces a model that no report has measured, so evaluate it even without `data`.
    evaluation_spec = data_spec or converted.calibration_spec
    if evaluation_spec is not None:
        dataset = leakage.open_evaluation_dataset(evaluation_spec, onnx_session.image_size, [onnx_file])
        conversion = _add_test_results(conversion, converted, onnx_session, dataset)
        conversion = replace(conversion, notes=leakage.list_file_notes(onnx_file))

    labels = [] if is_directory_format(to) else [format_labels(onnx_session.classes).encode()]
    write_output_files(dict(zip(output_files, converted.contents + labels, strict=True)), is_own_file)
    return conversion


def _convert_to_openvino(onnx_file: Path) -> _ConvertedModel:
    openvino = import_extra("openvino", "openvino")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        xml_file = Path(directory, "model.xml")
        try:
            openvino.save_model(openvino.Core().read_model(onnx_file), xml_file, compress_to_fp16=False)
        except RuntimeError as error:
            raise InputError(
                f"{onnx_file}: OpenVINO cannot convert this file: {get_first_line(error)}"
            ) from None
        contents = [xml_file.read_bytes(), xml_file.with_suffix(WEIGHTS_SUFFIX).read_bytes()]
        session = OpenVINOSession(xml_file)
    return _ConvertedModel(
        contents=contents,
        session=session,
        size_bytes=sum(len(content) for content in contents),
        loss_fix="Export the model's float parent, or deploy model.onnx in ONNX Runtime.",
    )


def _convert_to_target(
    onnx_file: Path, onnx_session: InferenceSession, data_spec: DataSpec | None, target: Target
) -> _ConvertedModel:
    files = convert_for_target(onnx_file, onnx_session, target, data_spec)
    deployed = create_backend(target).open_files(files.contents, files.int8_onnx_content)
    if files.int8_onnx_content is None:
        loss_fix = f"Distill it into leafnet2-s, and quantize that with `target: {target.name}`."
    else:
        loss_fix = f"Set `target: {target.name}` in the recipe, and `method: qat` in its `quantize` stage."
    return _ConvertedModel(
        contents=[files.contents[name] for name in target.file_names],
        session=deployed.session,
        size_bytes=deployed.footprint.size_bytes,
        ram_bytes=deployed.footprint.ram_bytes,
        operators=deployed.operators,
        calibration_spec=files.calibration_spec,
        loss_fix=loss_fix,
    )


def _add_test_results(
    conversion: Conversion, converted: _ConvertedModel, onnx_session: InferenceSession, dataset: Dataset
) -> Conversion:
    """Return `conversion` with both files' results on the test split, compared by the tests of `check`."""
    images = dataset.get_eval_images("test", onnx_session.image_size)
    labels = get_session_labels(onnx_session, images, dataset.name)
    predicted = predict_dataset(converted.session, images, "Evaluating the converted model").predicted
    onnx_predicted = predict_dataset(onnx_session, images, "Evaluating the ONNX model").predicted
    results = compare_predictions(
        "the converted file",
        baseline_correct=onnx_predicted == labels,
        correct=predicted == labels,
        class_names=np.array(images.classes)[images.labels],
        tolerances=ToleranceSpec(max_accuracy_drop=MAX_ACCURACY_DROP),
    )
    return replace(
        conversion,
        accuracy=float((predicted == labels).mean()),
        onnx_accuracy=float((onnx_predicted == labels).mean()),
        agreement=float((predicted == onnx_predicted).mean()),
        failures=[f"{result}. {converted.loss_fix}" for result in results if not result.passed],
    )
