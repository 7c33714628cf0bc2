"""Select the errors of a model that are worth a look, and lay them out as sections of the `explain` page."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from plantcompress.concurrency import map_in_threads
from plantcompress.console import escape_control_characters, track_progress
from plantcompress.errors import InputError
from plantcompress.evaluation.explainer import Explainer
from plantcompress.images import ImageDecodeError
from plantcompress.reporting.explanation_page import ImageCard, Section, create_card
from plantcompress.reporting.predictions_csv import PredictionRow

MAX_CONFUSION_COUNT = 6
IMAGES_PER_CONFUSION = 3
IMAGES_PER_SECTION = 12
MAX_MISLABEL_CANDIDATES = 200
MIN_MISLABEL_CONFIDENCE = 0.8


@dataclass(frozen=True)
class ScoredImages:
    """A model's predictions for labeled images."""

    rows: list[PredictionRow]
    files: Mapping[str, str]
    """The file of each `PredictionRow.path` that still exists."""
    other_predictions: Sequence[Mapping[str, str]] = ()
    """For each other model of the run that is at least as accurate, its class for each path."""

    def list_errors(self) -> list[PredictionRow]:
        """Return the misclassified rows, the most confident first."""
        errors = [row for row in self.rows if row.predicted != row.label]
        return sorted(errors, key=lambda row: -row.confidence)


def describe_errors(scored: ScoredImages) -> list[str]:
    """Return sentences on the number of errors, and on those whose files are gone."""
    errors = scored.list_errors()
    splits = " and ".join(dict.fromkeys(row.split for row in scored.rows))
    sentences = [
        f"{len(errors):,} of {len(scored.rows):,} {splits} images are misclassified "
        f"({len(errors) / len(scored.rows):.2%})."
    ]
    missing_count = sum(row.path not in scored.files for row in errors)
    if missing_count:
        sentences.append(f"{missing_count:,} of them are no longer in the data, and are not shown.")
    return sentences


def build_error_sections(explainer: Explainer, scored: ScoredImages) -> list[Section]:
    """Return the commonest confusions, the most confident errors and the likely label mistakes."""
    errors = [row for row in scored.list_errors() if row.path in scored.files]
    if not errors:
        return []
    confusions = _group_confusions(scored.list_errors())
    examples = [
        [row for row in rows if row.path in scored.files][:IMAGES_PER_CONFUSION] for rows in confusions
    ]
    confident_errors = errors[:IMAGES_PER_SECTION]
    mislabeled = find_label_mistakes(explainer, scored)
    listed_mislabeled = mislabeled[:IMAGES_PER_SECTION]
    shown_rows = [row for rows in (*examples, confident_errors, listed_mislabeled) for row in rows]
    cards = _create_cards(explainer, list(dict.fromkeys(shown_rows)), scored)

    confusion_sections = []
    for rows, example_rows in zip(confusions, examples, strict=True):
        label_count = sum(row.label == rows[0].label for row in scored.rows)
        section = Section(
            title=f"{rows[0].label} predicted as {rows[0].predicted}",
            description=f"{len(rows):,} of the {label_count:,} images with this label.",
            cards=[cards[row] for row in example_rows],
        )
        confusion_sections.append(section)
    agreement = ", as does every model of the run that is as accurate" if scored.other_predictions else ""
    return [
        Section(title="Commonest confusions", subsections=confusion_sections),
        Section(title="Most confident errors", cards=[cards[row] for row in confident_errors]),
        Section(
            title="Likely label mistakes",
            description=(
                f"Found {len(mislabeled):,} where the model predicts the same other class in all four "
                f"rotations, with a mean confidence of at least {MIN_MISLABEL_CONFIDENCE:.0%}{agreement}. "
                "Check each image before you change its label."
            ),
            cards=[cards[row] for row in listed_mislabeled],
        ),
    ]


def find_label_mistakes(explainer: Explainer, scored: ScoredImages) -> list[PredictionRow]:
    """Return the errors that are stable under rotation and shared by the other models, the surest first."""
    class_indices = _index_classes(explainer)
    candidates = [
        row
        for row in scored.list_errors()
        # A model cannot predict a class that it lacks, so such an error says nothing about the label.
        if row.path in scored.files
        and row.label in class_indices
        and all(other.get(row.path) == row.predicted for other in scored.other_predictions)
    ][:MAX_MISLABEL_CANDIDATES]

    def compute_stable_confidence(row: PredictionRow) -> float:
        try:
            probabilities = explainer.compute_rotated_probabilities(scored.files[row.path])
        except ImageDecodeError:
            return 0
        class_index = class_indices[row.predicted]
        is_stable = (probabilities.argmax(axis=1) == class_index).all()
        return float(probabilities[:, class_index].mean()) if is_stable else 0

    confidence = dict(zip(candidates, map_in_threads(compute_stable_confidence, candidates), strict=True))
    mistakes = [row for row in candidates if confidence[row] >= MIN_MISLABEL_CONFIDENCE]
    return sorted(mistakes, key=lambda row: -confidence[row])


def _group_confusions(errors: list[PredictionRow]) -> list[list[PredictionRow]]:
    """Return the `errors` of each of the commonest pairs of label and predicted class."""
    groups: dict[tuple[str, str], list[PredictionRow]] = {}
    for row in errors:
        groups.setdefault((row.label, row.predicted), []).append(row)
    return sorted(groups.values(), key=len, reverse=True)[:MAX_CONFUSION_COUNT]


def _index_classes(explainer: Explainer) -> dict[str, int]:
    """Return the index of each class, by its name and by the escaped name that `predictions.csv` has."""
    return {
        spelling: index
        for index, name in enumerate(explainer.session.classes)
        for spelling in (name, escape_control_characters(name, keep_newlines=False))
    }


def _create_cards(
    explainer: Explainer, rows: list[PredictionRow], scored: ScoredImages
) -> dict[PredictionRow, ImageCard]:
    class_indices = _index_classes(explainer)

    def create_error_card(row: PredictionRow) -> ImageCard:
        file = scored.files[row.path]
        try:
            explanation = explainer.explain_class(file, class_indices[row.predicted])
        except ImageDecodeError as error:
            raise InputError(f"{file}: cannot decode this image: {error}.") from None
        captions = [f"Predicted: {row.predicted}, {row.confidence:.1%}", f"Label: {row.label} ({row.split})"]
        return create_card(row.path, captions, explanation, explainer.session.classes)

    cards = {}
    with track_progress("Computing heat maps", len(rows)) as advance:
        for row, card in zip(rows, map_in_threads(create_error_card, rows), strict=True):
            cards[row] = card
            advance(1)
    return cards
