"""Measure `explain` on the synthetic leaves, whose lesions are known.

Usage: python benchmarks/heat_maps.py MODEL...   (models that were trained on `synthetic`)
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from plantcompress.data.synthetic import IMAGE_SIZE, LESION_STYLES, draw_annotated_leaf, draw_leaf
from plantcompress.evaluation.explainer import Explainer
from plantcompress.evaluation.saliency import OcclusionMapper
from plantcompress.inference.prediction import predict_images
from plantcompress.reporting.markdown import render_table

DISEASES = [name for name in LESION_STYLES if name != "healthy"]
LEAF_COUNT = 100
MOSAIC_COUNT = 40
# No image of the dataset has a seed that starts with this.
SEED = 1000
TOLERANCE_PIXELS = 6


def measure_localization(explainer: Explainer) -> list[float]:
    """Return the fraction of peaks on a lesion, its chance level, and the mean pixel AUROC of the maps."""
    from scipy.ndimage import distance_transform_edt
    from sklearn.metrics import roc_auc_score

    results = []
    for index in range(LEAF_COUNT):
        disease = DISEASES[index % len(DISEASES)]
        image, mask = draw_annotated_leaf(disease, np.random.default_rng([SEED, index]))
        if mask.any():
            heat_map = explainer.compute_heat_map(image, explainer.session.classes.index(disease), image.size)
            is_near = distance_transform_edt(~mask) <= TOLERANCE_PIXELS
            auroc = roc_auc_score(mask.ravel(), heat_map.ravel())
            results.append([is_near.flat[heat_map.argmax()], is_near.mean(), auroc])
    return list(np.mean(results, axis=0))


def measure_mosaics(explainer: Explainer, model: Path, directory: Path) -> list[float]:
    """Return fractions of 2x2 mosaics with one diseased leaf: classified whole, marked, falsely marked."""
    classes = explainer.session.classes
    results = []
    for index in range(MOSAIC_COUNT):
        rng = np.random.default_rng([SEED + 1, index])
        disease = DISEASES[index % len(DISEASES)]
        position = (int(rng.integers(2)), int(rng.integers(2)))
        mosaic = Image.new("RGB", (2 * IMAGE_SIZE, 2 * IMAGE_SIZE))
        for column, row in np.ndindex(2, 2):
            leaf = draw_leaf(disease if (column, row) == position else "healthy", rng)
            mosaic.paste(leaf, (column * IMAGE_SIZE, row * IMAGE_SIZE))
        file = directory / "mosaic.png"
        mosaic.save(file)
        (prediction,) = predict_images(model, [file])
        explanation = explainer.explain_regions(str(file), classes.index(prediction.label))
        marks = set()
        for region in explanation.regions:
            left, top, right, bottom = region.box
            side = explanation.thumbnail.width
            marks.add((classes[region.class_index], ((left + right) // side, (top + bottom) // side)))
        is_false = any(name != "healthy" and quadrant != position for name, quadrant in marks)
        results.append([prediction.label == disease, (disease, position) in marks, is_false])
    return list(np.mean(results, axis=0))


def main() -> None:
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        for model in map(Path, sys.argv[1:]):
            explainer = Explainer(model)
            mosaic_results = measure_mosaics(explainer, model, Path(directory))
            methods = {
                method.name: method for method in (explainer.method, OcclusionMapper(explainer.session))
            }
            for name, method in methods.items():
                explainer.method = method
                values = [*measure_localization(explainer), *mosaic_results]
                rows.append([model.name, name, *(f"{value:.2f}" for value in values)])
    headings = ["Model", "Method", "Peak on lesion", "Chance", "AUROC", "Whole", "Marked", "Falsely marked"]
    print(render_table(headings, rows))


if __name__ == "__main__":
    main()
