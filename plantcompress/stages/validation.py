"""Export a model to ONNX, score it on the validation split, and calibrate its confidence."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from plantcompress.data.dataset import Dataset
from plantcompress.errors import InputError
from plantcompress.evaluation.metrics import extract_features, get_session_labels, predict_dataset
from plantcompress.export.onnx_confidence import apply_calibration, serialize_with_features
from plantcompress.export.onnx_export import export_onnx
from plantcompress.formats.bitset import BoolArray
from plantcompress.formats.calibration import Calibration
from plantcompress.inference.onnxruntime_session import OnnxRuntimeSession
from plantcompress.inference.session import FeatureSession
from plantcompress.models.complexity import count_gflops
from plantcompress.models.model import Model
from plantcompress.stages.calibration import fit_calibration

# The calibration is fitted on at most this many validation images, which bounds the memory for their logits.
MAX_CALIBRATION_IMAGE_COUNT = 5000


@dataclass(frozen=True)
class ExportedModel:
    """The bytes of a `model.onnx`, which validation images it classifies correctly, and the runtime used."""

    content: bytes
    val_correct: BoolArray
    scored_in: str
    model: Model
    """The exported model, with the calibration of `content` in its metadata."""

    @property
    def val_accuracy(self) -> float:
        return float(self.val_correct.mean())


def export_and_validate(
    model: Model, dataset: Dataset, name: str, create_session: Callable[[], FeatureSession] | None = None
) -> ExportedModel:
    """Export the model of the stage `name`, score the file in ONNX Runtime, and calibrate it.

    If `create_session` is given, its session is scored instead. It is called after the export, because a
    session may move the network to another device. An image of a class that the model lacks is an error.
    """
    model = model.update(**vars(Calibration()))
    onnx_model = export_onnx(model)
    gflops = count_gflops(model)
    session: FeatureSession
    if create_session is None:
        session = OnnxRuntimeSession(serialize_with_features(onnx_model))
        scored_in = "onnxruntime"
    else:
        session = create_session()
        scored_in = session.runtime

    val_images = dataset.get_eval_images("val", model.metadata.image_size)
    labels = get_session_labels(session, val_images, f"{dataset.name}, val split")
    shuffled_indices = val_images.sample_indices(len(val_images))
    known_indices = shuffled_indices[labels[shuffled_indices] >= 0]
    fit_indices, other_indices = np.split(known_indices, [MAX_CALIBRATION_IMAGE_COUNT])

    fit_images = val_images.select(fit_indices)
    logits, features = extract_features(
        session, fit_images.read_images, len(fit_images), f"{name}: validating"
    )
    if not np.isfinite(logits).all():
        raise InputError(
            f"{name}: the model's outputs are not finite. Its weights are corrupt, or `lr` is too high."
        )
    val_correct = np.zeros(len(val_images), bool)
    val_correct[fit_indices] = logits.argmax(axis=1) == labels[fit_indices]
    if len(other_indices):
        predictions = predict_dataset(session, val_images.select(other_indices), f"{name}: validating")
        val_correct[other_indices] = predictions.predicted == labels[other_indices]

    calibration = fit_calibration(
        session, dataset, gflops, val_logits=logits, val_features=features, val_labels=labels[fit_indices]
    )
    apply_calibration(onnx_model, calibration)
    return ExportedModel(
        content=onnx_model.SerializeToString(),
        val_correct=val_correct,
        scored_in=scored_in,
        model=model.update(**vars(calibration)),
    )
