"""A model's `predictions.csv`: its prediction for every validation and test image."""

import csv
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from plantcompress.data.dataset import Dataset
from plantcompress.data.samples import Split
from plantcompress.errors import InputError, get_first_line
from plantcompress.evaluation.evaluator import SplitPredictions
from plantcompress.reporting.csv_export import FORMULA_PREFIXES, render_csv


@dataclass(frozen=True, kw_only=True)
class PredictionRow:
    """One row. The field names are the column headings."""

    path: str
    """A POSIX path, relative to the data root."""
    split: str
    label: str
    predicted: str
    confidence: float


def render_split_predictions(predictions: Mapping[Split, SplitPredictions], dataset: Dataset) -> str:
    """Return the content of `predictions.csv`. The rows of each split are sorted by path."""
    rows = []
    for split, split_predictions in predictions.items():
        columns = (
            dataset.list_relative_paths(split),
            dataset.labels[dataset.split_indices[split]],
            split_predictions.predicted,
            split_predictions.confidence,
        )
        for path, label, predicted, confidence in sorted(zip(*columns, strict=True)):
            row = PredictionRow(
                # The file is UTF-8, which a file name need not be.
                path=path.encode(errors="backslashreplace").decode(),
                split=split,
                label=dataset.classes[label],
                predicted=predicted,
                confidence=confidence,
            )
            rows.append(vars(row))
    return render_csv(rows)


def read_prediction_rows(file: Path) -> list[PredictionRow]:
    """Read a `predictions.csv`. Raise `InputError` if it is missing or invalid."""
    try:
        with file.open(encoding="utf-8-sig", newline="") as stream:
            return [_parse_row(cells) for cells in csv.DictReader(stream, restval="")]
    except (OSError, ValueError, KeyError, csv.Error) as error:
        raise InputError(
            f"{file}: cannot read the predictions: {get_first_line(error)}. Run the recipe again."
        ) from None


def _parse_row(cells: dict[str, str]) -> PredictionRow:
    return PredictionRow(
        path=_unescape_formula(cells["path"]),
        split=cells["split"],
        label=_unescape_formula(cells["label"]),
        predicted=_unescape_formula(cells["predicted"]),
        confidence=float(cells["confidence"]),
    )


def _unescape_formula(cell: str) -> str:
    """Remove the apostrophe that `render_csv` puts before a spreadsheet formula."""
    text = cell.removeprefix("'")
    return text if text.lstrip().startswith(FORMULA_PREFIXES) else cell
