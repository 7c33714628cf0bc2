"""Score the model of a baseline whose report does not identify its test images."""

from pathlib import Path

import numpy as np

from plantcompress.data.image_index import index_images
from plantcompress.data.sources import list_samples
from plantcompress.data.storage import ImageSubset
from plantcompress.errors import InputError
from plantcompress.evaluation.metrics import predict_dataset
from plantcompress.formats.bitset import BoolArray
from plantcompress.formats.image_ids import decode_image_ids
from plantcompress.formats.run_directory import RunDirectory
from plantcompress.inference.onnxruntime_session import OnnxRuntimeSession
from plantcompress.recipe.loader import load_recipe
from plantcompress.reporting.pairing import IncomparableRunsError, ScoredSubset


def score_on_run_images(model_file: Path, run: RunDirectory, subset: ScoredSubset) -> BoolArray:
    """Return whether the ONNX `model_file` classifies each image of `subset` correctly.

    The images are found by content in the data of the recipe of `run`. If the model was trained on any of
    them, that only raises its score, so a comparison with it errs on the strict side.
    """
    session = OnnxRuntimeSession(model_file)
    try:
        samples = list_samples(load_recipe([run.recipe_file]).spec.data)
    except InputError as error:
        raise IncomparableRunsError(
            f"the test sets differ, and the run's data is required to score the baseline again ({error})"
        ) from None
    image_index = index_images([sample.path for sample in samples], session.image_size)
    readable_indices = image_index.get_readable_indices()
    indices_by_id = dict(zip(image_index.get_image_ids(readable_indices), readable_indices, strict=True))
    image_ids = decode_image_ids(subset.data.test_ids)[subset.indices]
    if not indices_by_id.keys() >= set(image_ids):
        raise IncomparableRunsError(
            "the test sets differ, and the run's data has lost some of its test images"
        )

    indices = np.array([indices_by_id[image_id] for image_id in image_ids])
    storage = image_index.open_resized_storage(indices, session.image_size)
    images = ImageSubset(storage, np.arange(len(indices)), np.zeros_like(indices), classes=[])
    predicted = predict_dataset(session, images, "Scoring the baseline").predicted
    return np.asarray(np.array(session.classes, object)[predicted] == subset.class_names)
