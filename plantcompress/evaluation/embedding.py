"""A t-SNE embedding of a model's penultimate features."""

import numpy as np
import onnx

from plantcompress.data.storage import ImageSubset
from plantcompress.evaluation.metrics import extract_features
from plantcompress.export.onnx_confidence import serialize_with_features
from plantcompress.inference.onnxruntime_session import OnnxRuntimeSession

MIN_SAMPLE_COUNT = 10
MAX_SAMPLE_COUNT = 400
MAX_PERPLEXITY = 30


def compute_tsne_embedding(content: bytes, images: ImageSubset) -> list[tuple[float, float, int]]:
    """Return (x, y, label) for a sample of `images`, from the serialized ONNX model `content`.

    The result is empty if there are fewer than `MIN_SAMPLE_COUNT` images.
    """
    from sklearn.manifold import TSNE

    subset = images.sample(MAX_SAMPLE_COUNT)
    if len(subset) < MIN_SAMPLE_COUNT:
        return []
    session = OnnxRuntimeSession(serialize_with_features(onnx.load_from_string(content)))
    _, features = extract_features(session, subset.read_images, len(subset), "Extracting features")
    tsne = TSNE(
        perplexity=min(MAX_PERPLEXITY, len(subset) / 4),
        init="random",
        metric="cosine",
        max_iter=500,
        random_state=0,
    )
    points = np.round(tsne.fit_transform(features).astype(float), decimals=1)
    return [(x, y, label) for (x, y), label in zip(points.tolist(), subset.labels.tolist(), strict=True)]
