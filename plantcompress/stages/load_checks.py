"""Measure what a checkpoint does not state: its class order, its preprocessing and its head's activation."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from PIL import Image
from scipy.optimize import linear_sum_assignment
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from plantcompress.concurrency import map_in_threads
from plantcompress.data.dataset import Dataset
from plantcompress.data.storage import IndexArray
from plantcompress.errors import InputError
from plantcompress.evaluation.statistics import compute_chance_recall, compute_mcnemar_p_value, is_near_chance
from plantcompress.images import ImageArray, decode_image, read_image
from plantcompress.inference.onnxruntime_session import OnnxRuntimeSession
from plantcompress.inference.session import INFERENCE_BATCH_SIZE, InferenceSession
from plantcompress.models.custom_head import ACTIVATION_TYPES, set_head_activation
from plantcompress.models.head import capture_input
from plantcompress.models.model import Model
from plantcompress.stages.validation import ExportedModel

# A class with a lower validation recall may have another class's output.
MAX_PERMUTED_RECALL = 0.5
PERMUTATION_IMAGES_PER_CLASS = 12
# A cycle of classes is permuted if its permutation has this accuracy, and is significantly better.
MIN_PERMUTED_ACCURACY = 0.6
PERMUTATION_SIGNIFICANCE = 0.01
# The crop of torchvision's and timm's usual evaluation: 224 pixels of 256.
CONVENTIONAL_CROP_FRACTION = 0.875
CROP_SIGNIFICANCE = 0.05
MAX_SAMPLE_COUNT = 1000


def check_above_chance(model: Model, exported: ExportedModel, dataset: Dataset, source_name: str) -> None:
    """Raise `InputError` if the balanced validation accuracy on the model's own classes is near chance.

    Unlike plain accuracy, balanced accuracy (the mean class recall) is at chance for a model that always
    predicts the majority class.
    """
    recalls = _compute_val_recalls(model, exported, dataset)
    balanced_accuracy = float(np.mean(list(recalls.values())))
    if is_near_chance(balanced_accuracy, len(recalls)):
        chance = compute_chance_recall(len(recalls))
        raise InputError(
            f"{source_name}: validation accuracy is {exported.val_accuracy:.0%} (balanced accuracy "
            f"{balanced_accuracy:.0%}), near chance ({chance:.0%}). Check the order of `classes`, and "
            "`mean`, `std` and `image_size`."
        )


def check_class_order(model: Model, exported: ExportedModel, dataset: Dataset, source_name: str) -> None:
    """Raise `InputError` if the confusion matrix of some classes is a permutation.

    Training images are classified too, since a class can have a single validation image.
    """
    recalls = _compute_val_recalls(model, exported, dataset)
    suspect_classes = [name for name, recall in recalls.items() if recall < MAX_PERMUTED_RECALL]
    if len(suspect_classes) < 2:
        return
    indices = np.concatenate([dataset.split_indices["val"], dataset.split_indices["train"]])
    paths = []
    labels = []
    for label, name in enumerate(suspect_classes):
        class_indices = indices[dataset.labels[indices] == dataset.classes.index(name)]
        for index in class_indices[:PERMUTATION_IMAGES_PER_CLASS]:
            paths.append(dataset.image_index.paths[index])
            labels.append(label)
    session = OnnxRuntimeSession(exported.content)
    suspect_labels = {name: label for label, name in enumerate(suspect_classes)}
    output_labels = np.array([suspect_labels.get(name, -1) for name in session.classes])
    predicted = output_labels[_classify_files(session, paths, read_image)]

    permutation = find_permuted_classes(np.array(labels), predicted)
    if permutation:
        label, predicted_label = next(iter(permutation.items()))
        raise InputError(
            f"{source_name}: the confusion matrix of {len(permutation)} classes is a permutation: images of "
            f'"{suspect_classes[label]}" are classified as "{suspect_classes[predicted_label]}". '
            "Set `classes` to the model's class names in output order, or correct the data's labels."
        )


def find_permuted_classes(labels: IndexArray, predicted: IndexArray) -> dict[int, int]:
    """Map each class of a permutation cycle to the class that it is predicted as.

    Both arrays have one class index per image. A prediction of -1 is a class outside `labels`.
    """
    class_count = int(labels.max()) + 1
    confusion = np.zeros((class_count, class_count + 1), np.int64)
    np.add.at(confusion, (labels, predicted), 1)
    classes, permutation = linear_sum_assignment(confusion[:, :class_count], maximize=True)
    cycle_count, cycle_ids = connected_components(coo_array((np.ones(class_count), (classes, permutation))))
    permuted_classes: dict[int, int] = {}
    for cycle_id in range(cycle_count):
        in_cycle = cycle_ids[labels] == cycle_id
        permuted_correct = predicted[in_cycle] == permutation[labels[in_cycle]]
        p_value = compute_mcnemar_p_value(permuted_correct, predicted[in_cycle] == labels[in_cycle])
        if permuted_correct.mean() >= MIN_PERMUTED_ACCURACY and p_value < PERMUTATION_SIGNIFICANCE:
            permuted_classes |= {
                int(label): int(permutation[label]) for label in classes[cycle_ids == cycle_id]
            }
    return permuted_classes


def list_crop_notes(exported: ExportedModel, dataset: Dataset, crop_fraction: float | None) -> list[str]:
    """Compare whole-image resizing with a centre crop of `crop_fraction` of the shorter side, on `val`.

    If `crop_fraction` is None, the conventional crop is tried, and noted only if it is significantly better.
    """
    session = OnnxRuntimeSession(exported.content)
    images = dataset.get_eval_images("val", session.image_size)
    selection = images.sample_indices(MAX_SAMPLE_COUNT)
    paths = [dataset.image_index.paths[index] for index in dataset.split_indices["val"][selection]]
    fraction = crop_fraction or CONVENTIONAL_CROP_FRACTION
    predicted = _classify_files(session, paths, partial(read_center_crop, crop_fraction=fraction))
    crop_correct = predicted == images.map_labels(session.classes)[selection]
    whole_correct = exported.val_correct[selection]
    if crop_fraction is None and compute_mcnemar_p_value(crop_correct, whole_correct) >= CROP_SIGNIFICANCE:
        return []
    note = (
        f"Validation accuracy is {whole_correct.mean():.1%} on whole resized images, as exported models take "
        f"them, and {crop_correct.mean():.1%} on a centre crop of {fraction:.1%} of the shorter side."
    )
    if crop_correct.mean() > whole_correct.mean():
        note += " A `train` stage with `from` adapts it to whole images."
    return [note]


def read_center_crop(path: str, image_size: int, crop_fraction: float) -> ImageArray:
    """Return the central square of `crop_fraction` of the shorter side, as [image_size, image_size, 3]."""
    image = decode_image(path, round(image_size / crop_fraction))
    crop_size = crop_fraction * min(image.size)
    left = (image.width - crop_size) / 2
    top = (image.height - crop_size) / 2
    box = (left, top, left + crop_size, top + crop_size)
    return np.asarray(image.resize((image_size, image_size), Image.Resampling.BILINEAR, box=box))


@torch.no_grad()
def select_head_activation(model: Model, dataset: Dataset) -> tuple[Model, str]:
    """Give the custom head the activation with the best validation accuracy. Return the model and a note."""
    head = model.metadata.custom_head
    if head is None:
        raise ValueError("`model` has no custom head.")
    head_module = model.network.get_submodule(head.module)
    images = dataset.get_eval_images("val", model.metadata.image_size).sample(MAX_SAMPLE_COUNT)
    labels = torch.from_numpy(images.map_labels(model.metadata.classes))
    feature_batches = []
    with capture_input(head_module) as head_inputs:
        for batch_slice in images.list_batch_slices(INFERENCE_BATCH_SIZE):
            model.network(model.normalize_images(images.read_images(batch_slice)))
            feature_batches += head_inputs
    features = torch.cat(feature_batches)

    correct_counts = {}
    for activation in ACTIVATION_TYPES:
        candidate = head.model_copy(update={"activation": activation})
        set_head_activation(model.network, candidate)
        correct_counts[activation] = int((head_module(features).argmax(dim=1) == labels).sum())
    head = head.model_copy(update={"activation": max(correct_counts, key=correct_counts.__getitem__)})
    set_head_activation(model.network, head)
    note = (
        f"A checkpoint does not store its head's activation; `{head.activation}` was chosen by validation "
        "accuracy. To define the head yourself, set `factory`."
    )
    return model.update(custom_head=head), note


def _compute_val_recalls(model: Model, exported: ExportedModel, dataset: Dataset) -> dict[str, float]:
    """Return the validation recall of each class that both `model` and the split have, by name."""
    labels = dataset.labels[dataset.split_indices["val"]]
    model_classes = set(model.metadata.classes)
    return {
        dataset.classes[label]: float(exported.val_correct[labels == label].mean())
        for label in np.unique(labels)
        if dataset.classes[label] in model_classes
    }


def _classify_files(
    session: InferenceSession, paths: list[str], read_file: Callable[[str, int], ImageArray]
) -> IndexArray:
    """Return the predicted index into `session.classes` of each file, read by `read_file(path, size)`."""

    def classify_file(path: str) -> int:
        return int(session.compute_logits(read_file(path, session.image_size)[None]).argmax())

    return np.fromiter(map_in_threads(classify_file, paths), np.int64)
