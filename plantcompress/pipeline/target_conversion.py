"""Convert a model directory to the files of a full-integer target, by the cheapest route."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from plantcompress.cache import compute_sha256
from plantcompress.data.dataset_loading import open_dataset
from plantcompress.data.sources import list_samples
from plantcompress.data.training_record import read_training_record
from plantcompress.errors import InputError
from plantcompress.evaluation.backends.base import create_backend
from plantcompress.export.int8_graph import UnsupportedLayerError
from plantcompress.formats.run_directory import ModelDirectory
from plantcompress.inference.session import InferenceSession
from plantcompress.models.registry import FACTORY_ARCH
from plantcompress.pipeline.measurement import read_run_data_spec
from plantcompress.recipe.external_paths import is_path_reference
from plantcompress.recipe.schema import DataSpec
from plantcompress.targets import TFLITE_FILE_NAME, Target


@dataclass(frozen=True, kw_only=True)
class TargetFiles:
    """The converted files, by the names of `Target.file_names`."""

    contents: dict[str, bytes]
    int8_onnx_content: bytes | None
    """The full-int8 ONNX model from which the files were written. None if litert-torch wrote them."""
    calibration_spec: DataSpec | None = None
    """The data on which the conversion quantized the model, if it did."""


def convert_for_target(
    onnx_file: Path, onnx_session: InferenceSession, target: Target, data_spec: DataSpec | None
) -> TargetFiles:
    """Write the files from `onnx_file` if it is full-int8, and else from the weights in its directory."""
    content = onnx_file.read_bytes()
    backend = create_backend(target)
    try:
        return TargetFiles(contents=backend.render_files(content), int8_onnx_content=content)
    except UnsupportedLayerError as error:
        directory = ModelDirectory(onnx_file.parent)
        if not directory.weights_file.is_file():
            raise InputError(
                f"{onnx_file}: {error}, so --to {target.name} needs {ModelDirectory.WEIGHTS_NAME} and "
                f"{ModelDirectory.METADATA_NAME} in the same directory."
            ) from None
        if directory.read_metadata().arch == FACTORY_ARCH:
            raise InputError(
                f"{onnx_file}: {error}, and a network of a `factory` cannot be rebuilt to quantize it. "
                f"Set `target: {target.name}` in its recipe, or use --to openvino."
            ) from None
    return _convert_weights(onnx_file, onnx_session, target, data_spec)


def _convert_weights(
    onnx_file: Path, onnx_session: InferenceSession, target: Target, data_spec: DataSpec | None
) -> TargetFiles:
    """Quantize the model fully, or convert it with litert-torch if it has other layers. Imports torch."""
    from plantcompress.models.serialization import load_model
    from plantcompress.stages.context import sample_calibration_batches
    from plantcompress.stages.requantization import export_full_int8_onnx

    directory = ModelDirectory(onnx_file.parent)
    model = load_model(directory.path)
    source_sha256 = compute_sha256(onnx_file)
    calibration_spec = None

    def load_calibration_batches() -> list[Any]:
        nonlocal calibration_spec
        calibration_spec = _find_calibration_data(data_spec, directory)
        records = [read_training_record(directory.training_record_file)]
        dataset = open_dataset(calibration_spec, onnx_session.image_size, records)
        return [images for images, _ in sample_calibration_batches(dataset, model)]

    try:
        content = export_full_int8_onnx(model, onnx_session.metadata, load_calibration_batches)
        contents = create_backend(target).render_files(content, source_sha256)
        return TargetFiles(contents=contents, int8_onnx_content=content, calibration_spec=calibration_spec)
    except UnsupportedLayerError as error:
        if target.runtime != "litert":
            raise InputError(
                f"{onnx_file} cannot be converted --to {target.name}: {error}. "
                "Use --to litert, or an `arch` such as leafnet2-s."
            ) from None

    from plantcompress.export.litert import convert_with_litert_torch
    from plantcompress.export.tflite.writer import package_model

    editor = convert_with_litert_torch(model, load_calibration_batches)
    tflite_content = package_model(editor, onnx_session.metadata, target, source_sha256)
    return TargetFiles(
        contents={TFLITE_FILE_NAME: tflite_content}, int8_onnx_content=None, calibration_spec=calibration_spec
    )


def _find_calibration_data(data_spec: DataSpec | None, directory: ModelDirectory) -> DataSpec:
    """Return `data_spec` if it has training images, or else the run's data. Test images are never used."""
    if data_spec is not None and any(sample.split in (None, "train") for sample in list_samples(data_spec)):
        return data_spec
    run_data_spec = read_run_data_spec(directory.get_run_directory())
    if run_data_spec is None or is_path_reference(str(run_data_spec.path)):
        raise InputError(
            f"{directory.path}: full-integer quantization of this model needs training images for "
            "calibration. Add --data PATH."
        )
    return run_data_spec
