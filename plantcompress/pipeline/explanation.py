"""The `explain` command: a page of a model's errors on its data, or of its predictions for new images."""

from collections.abc import Sequence
from itertools import chain, islice
from pathlib import Path

from plantcompress.concurrency import map_in_threads
from plantcompress.console import escape_control_characters, track_progress
from plantcompress.data.listing import find_data_root, relativize_paths
from plantcompress.data.sources import list_dataset
from plantcompress.errors import InputError
from plantcompress.evaluation.explainer import Explainer
from plantcompress.formats.output_files import check_output_files, write_output_files
from plantcompress.formats.run_directory import ModelDirectory, RunDirectory, find_model_file
from plantcompress.images import find_images
from plantcompress.inference.prediction import Prediction, classify_files, predict_images
from plantcompress.inference.runtimes import is_tflite_file
from plantcompress.pipeline.leakage import list_file_notes, open_evaluation_dataset
from plantcompress.pipeline.measurement import read_run_data_spec, resolve_data_spec
from plantcompress.recipe.external_paths import is_path_reference
from plantcompress.recipe.schema import DataSpec
from plantcompress.reporting.error_analysis import ScoredImages, build_error_sections, describe_errors
from plantcompress.reporting.explanation_page import (
    ImageCard,
    Section,
    create_card,
    is_explanation_page,
    render_explanation_page,
)
from plantcompress.reporting.lineage import select_headline_model
from plantcompress.reporting.predictions_csv import PredictionRow, read_prediction_rows

# Each image adds about 100 KB to the page.
MAX_IMAGE_COUNT = 500
LISTED_CLASS_COUNT = 3


def write_explanation(
    source: Path,
    image_paths: Sequence[Path],
    output_file: Path,
    model_name: str | None = None,
    data: str | None = None,
) -> list[str]:
    """Write the page for `source`, a run or a model, to `output_file`, and return its summary sentences.

    The page explains `image_paths` or, if there are none, the model's errors on `data` or on its run's data.
    `model_name` selects a model of a run other than the deliverable.
    """
    if image_paths and data:
        raise InputError("Pass either images or --data, not both.")
    check_output_files([output_file], is_explanation_page)
    model_file = _select_model_file(source, model_name)
    explainer = Explainer(model_file)
    name = model_file.absolute().parent.name if model_file.stem == "model" else model_file.name
    if image_paths:
        title = f"Predictions of {name}"
        summary, sections = _explain_images(explainer, model_file, list(image_paths))
    else:
        title = f"Errors of {name}"
        summary, sections = _explain_errors(explainer, model_file, data)
    page = render_explanation_page(title, summary, sections, explainer.method.name)
    write_output_files({output_file: page}, is_explanation_page)
    return summary


def _select_model_file(source: Path, model_name: str | None) -> Path:
    run = RunDirectory(source)
    if source.is_dir() and run.has_report():
        model = select_headline_model(run.read_report(), model_name)
        return find_model_file(run.get_model_directory(model.name).path)
    if model_name:
        raise InputError(f"--model selects a model of a run, but {source} is not a run directory.")
    return source if is_tflite_file(source) else find_model_file(source)


def _explain_images(
    explainer: Explainer, model_file: Path, sources: list[Path]
) -> tuple[list[str], list[Section]]:
    paths = chain.from_iterable(
        find_images(source) if source.is_dir() else [str(source)] for source in sources
    )
    if any(islice(paths, MAX_IMAGE_COUNT, None)):
        raise InputError(
            f"One page holds at most {MAX_IMAGE_COUNT} images. Pass fewer, or use `predict` for all of them."
        )
    predictions, skipped_files = classify_files(model_file, sources, top=LISTED_CLASS_COUNT)
    classes = explainer.session.classes

    def format_name(path: str) -> str:
        """Return `path` from its source's own name on, so that the page names no other directory."""
        source = next(source for source in sources if Path(path).is_relative_to(source))
        return (source.name / Path(path).relative_to(source)).as_posix()

    def create_prediction_card(prediction: Prediction) -> ImageCard:
        explanation = explainer.explain_regions(prediction.path, classes.index(prediction.label))
        return create_card(format_name(prediction.path), _list_captions(prediction), explanation, classes)

    cards = []
    with track_progress("Computing heat maps", len(predictions)) as advance:
        for card in map_in_threads(create_prediction_card, predictions):
            cards.append(card)
            advance(1)
    unsure_count = sum(prediction.unsure for prediction in predictions)
    summary = [
        f"Images: {len(predictions):,}. Unsure: {unsure_count:,}. Skipped files: {len(skipped_files):,}."
    ]
    description = (
        "A box with a confidence is a part that the model classifies more clearly than the whole image, and "
        "has the heat map of its own class. Any other box is a peak of the heat map."
    )
    return summary, [Section(title="Images", description=description, cards=cards)]


def _list_captions(prediction: Prediction) -> list[str]:
    first, *others = (f"{entry.label}, {entry.confidence:.1%}" for entry in prediction.top)
    captions = [f"Whole image: {first}"]
    if prediction.unsure:
        captions.append(f"Unsure: {'unlike the training images' if prediction.outlier else 'low confidence'}")
    return [*captions, f"Next: {'; '.join(others)}"]


def _explain_errors(
    explainer: Explainer, model_file: Path, data: str | None
) -> tuple[list[str], list[Section]]:
    directory = ModelDirectory(model_file.absolute().parent)
    run = directory.get_run_directory()
    data_spec = resolve_data_spec(data, run) or read_run_data_spec(run)
    if data_spec is None or data_spec.path is None or is_path_reference(data_spec.path):
        raise InputError(
            f"{model_file}: the location of its data is unknown. Pass images to explain, or --data PATH."
        )
    if data is None and directory.predictions_file.is_file():
        scored = _read_stored_predictions(directory, data_spec, explainer.session.classes)
        notes = []
    else:
        scored = _score_test_images(model_file, data_spec, explainer.session.image_size)
        notes = list_file_notes(model_file)
    return [*describe_errors(scored), *notes], build_error_sections(explainer, scored)


def _read_stored_predictions(
    directory: ModelDirectory, data_spec: DataSpec, classes: list[str]
) -> ScoredImages:
    """Read `predictions.csv`. A row refers only to a file that the data lists, whatever its path says."""
    rows = read_prediction_rows(directory.predictions_file)
    try:
        listing = list_dataset(data_spec)
    except InputError as error:
        raise InputError(f"{error} If the run's data has moved, pass --data PATH.") from None
    paths = [sample.path for sample in listing.samples]
    relative_paths = relativize_paths(paths, find_data_root(listing))
    files = dict(zip(map(_escape_name, relative_paths), paths, strict=True))
    has_known_classes = {row.predicted for row in rows} <= set(map(_escape_name, classes))
    if not has_known_classes or not any(row.path in files for row in rows):
        raise InputError(
            f"{directory.predictions_file} does not describe this model on {data_spec.path}. "
            "Pass --data PATH to score the images again."
        )
    return ScoredImages(rows, files, _read_other_predictions(directory))


def _escape_name(name: str) -> str:
    """Return `name` as `predictions.csv` spells it."""
    return escape_control_characters(name, keep_newlines=False)


def _read_other_predictions(directory: ModelDirectory) -> list[dict[str, str]]:
    """Return the class for each path from the run's other models whose val accuracy is no lower."""
    run = directory.get_run_directory()
    accuracies = {model.name: model.val_accuracy or 0 for model in run.read_report().models}
    min_accuracy = accuracies.pop(directory.path.name, 0)
    names = [name for name, accuracy in accuracies.items() if accuracy >= min_accuracy]
    files = [run.get_model_directory(name).predictions_file for name in names]
    return [
        {row.path: row.predicted for row in read_prediction_rows(file)} for file in files if file.is_file()
    ]


def _score_test_images(model_file: Path, data_spec: DataSpec, image_size: int) -> ScoredImages:
    dataset = open_evaluation_dataset(data_spec, image_size, [model_file])
    # A table may list one file in several rows.
    relative_paths = dataset.list_relative_paths("test")
    paths = dataset.list_paths("test")
    labels = dataset.labels[dataset.split_indices["test"]]
    predictions = predict_images(model_file, [Path(path) for path in paths])
    rows = [
        PredictionRow(
            path=path,
            split="test",
            label=dataset.classes[label],
            predicted=prediction.label,
            confidence=prediction.confidence,
        )
        for path, label, prediction in zip(relative_paths, labels, predictions, strict=True)
    ]
    return ScoredImages(rows, dict(zip(relative_paths, paths, strict=True)))
