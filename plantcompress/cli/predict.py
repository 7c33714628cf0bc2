"""`plantcompress predict`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from plantcompress.cli import options, output
from plantcompress.console import escape_control_characters
from plantcompress.errors import InputError

if TYPE_CHECKING:
    from plantcompress.inference.prediction import Prediction, SkippedFile


@click.command("predict")
@click.argument("model", type=Path)
@click.argument("image_paths", metavar="IMAGE_OR_DIRECTORY...", nargs=-1, required=True, type=Path)
@click.option(
    "--top",
    "--top-k",
    "top_k",
    type=click.IntRange(1),
    default=1,
    metavar="K",
    help="Print the K most probable classes.",
)
@click.option(
    "--min-confidence",
    type=float,
    metavar="X",
    help="Mark a confidence below X, from 0 to 1, as unsure. Default: the model's threshold. "
    "An image unlike the training images is unsure at any X.",
)
@options.json_option
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@options.verbose_option
def predict_command(
    model: Path,
    image_paths: tuple[Path, ...],
    top_k: int,
    min_confidence: float | None,
    as_json: bool,
    as_csv: bool,
) -> None:
    """Classify images with a model.onnx, its directory, or a .tflite file."""
    from plantcompress.inference.prediction import classify_files

    if as_json and as_csv:
        raise InputError("--json and --csv are mutually exclusive.")
    predictions, skipped_files = classify_files(model, list(image_paths), top_k, min_confidence)
    if as_json:
        output.print_json([*predictions, *map(_create_skipped_entry, skipped_files)])
    elif as_csv:
        _print_csv(predictions)
    else:
        _print_columns(predictions)


def _create_skipped_entry(file: SkippedFile) -> dict[str, object]:
    """Return a JSON entry with the fields of an unsure prediction, so that one loop can read every entry."""
    return {
        "path": file.path,
        "label": None,
        "confidence": 0.0,
        "unsure": True,
        "top": [],
        "outlier": False,
        "error": file.error,
    }


def _print_csv(predictions: list[Prediction]) -> None:
    from plantcompress.reporting.csv_export import render_predictions_csv

    # A file name that is not valid UTF-8 keeps its original bytes.
    click.echo(render_predictions_csv(predictions).encode(errors="surrogateescape"), nl=False)


def _print_columns(predictions: Sequence[Prediction]) -> None:
    """Print padded columns. rich takes longer to lay out a row than the model takes to classify an image."""
    rows = [("Image", "Label", "Confidence", "")]
    for prediction in predictions:
        path = escape_control_characters(prediction.path)
        note = "unsure" if prediction.unsure else ""
        if prediction.outlier:
            note += ": unlike the training images"
        for rank, top_class in enumerate(prediction.top):
            label = escape_control_characters(top_class.label)
            confidence = f"{top_class.confidence:.1%}"
            rows.append((path, label, confidence, note) if rank == 0 else ("", label, confidence, ""))
    path_width = max(len(path) for path, _, _, _ in rows)
    label_width = max(len(label) for _, label, _, _ in rows)
    lines = [
        f"{path:{path_width}}  {label:{label_width}}  {confidence:>10}  {note}".rstrip()
        for path, label, confidence, note in rows
    ]
    click.echo("\n".join(lines))
