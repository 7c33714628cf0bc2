"""The layout of a run directory and of its model directories. Every stored file name is defined here.

The schemas are imported on the first read: they would slow the start of `predict`, which needs none.
"""

from pathlib import Path
from typing import TYPE_CHECKING

from plantcompress.errors import InputError

if TYPE_CHECKING:
    from plantcompress.formats.model_metadata import ModelMetadata
    from plantcompress.formats.report import Report


class ModelDirectory:
    """A directory with one model: `RUN/models/NAME`, or a stage's cache entry."""

    ONNX_NAME = "model.onnx"
    METADATA_NAME = "model.json"
    WEIGHTS_NAME = "model.safetensors"
    TRAINING_RECORD_NAME = "training-images.npz"
    PREDICTIONS_NAME = "predictions.csv"
    FILE_NAMES = (ONNX_NAME, METADATA_NAME, WEIGHTS_NAME, TRAINING_RECORD_NAME, PREDICTIONS_NAME)

    def __init__(self, path: Path) -> None:
        self.path = path
        self.onnx_file = path / self.ONNX_NAME
        self.metadata_file = path / self.METADATA_NAME
        self.weights_file = path / self.WEIGHTS_NAME
        self.predictions_file = path / self.PREDICTIONS_NAME
        self.training_record_file = path / self.TRAINING_RECORD_NAME

    def read_metadata(self) -> ModelMetadata:
        """Read `model.json`. Raise InputError if it is missing or invalid."""
        from plantcompress.formats.json_file import read_json_file
        from plantcompress.formats.model_metadata import ModelMetadata

        return read_json_file(ModelMetadata, self.metadata_file, "model")

    def write_metadata(self, metadata: ModelMetadata) -> None:
        """Write `metadata` to `model.json`."""
        self.metadata_file.write_text(metadata.model_dump_json(indent=1), "utf-8")

    def get_run_directory(self) -> RunDirectory:
        """Return the directory two levels up. It is a run only if its `has_report()` is true."""
        return RunDirectory(self.path.absolute().parent.parent)


class RunDirectory:
    """The output directory of a run, a merged report or a baseline.

    `path` is the directory, or a report file of any name in it.
    """

    REPORT_NAME = "report.json"
    RECIPE_NAME = "recipe.yaml"
    HTML_NAME = "report.html"
    MARKDOWN_NAME = "report.md"
    CSV_NAME = "report.csv"
    TRADEOFF_PLOT_NAME = "report.png"
    EMBEDDING_PLOT_NAME = "tsne.png"
    RENDERED_NAMES = (
        HTML_NAME,
        MARKDOWN_NAME,
        CSV_NAME,
        TRADEOFF_PLOT_NAME,
        EMBEDDING_PLOT_NAME,
        REPORT_NAME,
    )
    FILE_NAMES = (RECIPE_NAME, *RENDERED_NAMES)
    MODELS_NAME = "models"
    ARCHIVE_NAME = "earlier"
    STAGING_NAME = ".plantcompress-staging"

    def __init__(self, path: Path) -> None:
        if path.is_file():
            self.path = path.parent
            self.report_file = path
        else:
            self.path = path
            self.report_file = path / self.REPORT_NAME
        self.recipe_file = self.path / self.RECIPE_NAME
        self.html_file = self.path / self.HTML_NAME
        self.models_directory = self.path / self.MODELS_NAME

    @classmethod
    def get_relative_model_path(cls, model_name: str, file_name: str = ModelDirectory.ONNX_NAME) -> str:
        """Return the POSIX path of a model's file relative to its run directory."""
        return f"{cls.MODELS_NAME}/{model_name}/{file_name}"

    def has_report(self) -> bool:
        """Return whether the report file exists."""
        return self.report_file.is_file()

    def read_report(self) -> Report:
        """Read the report file. Raise InputError if it is missing or invalid."""
        from plantcompress.formats.json_file import read_json_file
        from plantcompress.formats.report import Report

        return read_json_file(Report, self.report_file, "run")

    def get_model_directory(self, name: str) -> ModelDirectory:
        """Return the directory of the model `name`.

        Use this rather than `ModelResult.file`: the schema validates `name` as a single path component,
        whereas `file` in an untrusted report may point anywhere.
        """
        return ModelDirectory(self.models_directory / name)


def find_model_file(path: Path) -> Path:
    """Resolve a MODEL argument, which is an ONNX file or a model directory, to the ONNX file."""
    file = ModelDirectory(path).onnx_file if path.is_dir() else path
    if file.is_file():
        return file
    message = f"{path}: not a {ModelDirectory.ONNX_NAME} file or a directory that contains one."
    run_model_files = sorted(path.glob(RunDirectory.get_relative_model_path("*")))
    if run_model_files:
        message += f" Pass one of the run's models, such as {run_model_files[0].parent}."
    raise InputError(message)
