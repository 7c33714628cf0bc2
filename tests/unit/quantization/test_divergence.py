import numpy as np
import pytest

from plantcompress.data.storage import ImageSubset, MemmapArray
from plantcompress.quantization.divergence import (
    compute_divergence,
    compute_tuning_loss,
    sample_divergence_images,
)


def test_divergence_estimates_the_fraction_of_changed_predictions():
    rng = np.random.default_rng(0)
    float_logits = rng.normal(size=(20_000, 10)).astype(np.float32)
    quantized_logits = float_logits + rng.normal(scale=0.2, size=float_logits.shape).astype(np.float32)
    changed_fraction = (float_logits.argmax(1) != quantized_logits.argmax(1)).mean()

    assert compute_divergence(float_logits[:256], quantized_logits[:256]) == pytest.approx(
        changed_fraction, rel=0.2
    )
    assert compute_divergence(float_logits[:256], float_logits[:256] + 1) == 0


def test_a_plan_that_meets_max_drop_ranks_first_whatever_its_divergence():
    divergent_loss = compute_tuning_loss(accuracy_drop=0, divergence=1, has_met_max_drop=True)
    inaccurate_loss = compute_tuning_loss(accuracy_drop=0.011, divergence=0, has_met_max_drop=False)
    assert 0.01 < divergent_loss < inaccurate_loss


@pytest.mark.parametrize(("image_count", "expected_count"), [(10, 40), (100, 256), (300, 256)])
def test_a_small_sample_is_extended_with_distinct_flipped_images(tmp_path, image_count, expected_count):
    pixels = np.random.default_rng(0).integers(0, 256, (image_count, 4, 4, 3), dtype=np.uint8)
    np.save(tmp_path / "images.npy", pixels)
    indices = np.arange(image_count)
    images = ImageSubset(MemmapArray(tmp_path / "images.npy"), indices, 0 * indices, ["a"])

    assert len(np.unique(sample_divergence_images(images), axis=0)) == expected_count
