import numpy as np
import pytest

from plantcompress.data.outliers import generate_distorted_images, generate_procedural_images
from plantcompress.inference.session import OUTLIER_THRESHOLD
from plantcompress.training.outlier_detector import OutlierGroup, train_outlier_detector


def test_detector_rejects_the_given_outliers_and_distant_features_in_other_directions():
    rng = np.random.default_rng(0)
    basis = rng.normal(size=(4, 64))

    def sample_inliers(count):
        return (rng.normal(size=(count, 4)) @ basis + rng.normal(0, 0.1, (count, 64))).astype(np.float32)

    trained = train_outlier_detector(sample_inliers(300), [OutlierGroup(sample_inliers(100) + 3)])
    detector = trained.quantize(trained.boundary)

    def measure_rejected_fraction(features):
        return (detector.compute_scores(features) > OUTLIER_THRESHOLD).mean()

    assert measure_rejected_fraction(sample_inliers(200)) < 0.05
    assert measure_rejected_fraction(sample_inliers(200) + 3) > 0.95
    assert measure_rejected_fraction(rng.normal(0, 4, (200, 64)).astype(np.float32)) > 0.95


def test_single_unit_detector_of_a_wide_head_rejects_the_given_outliers():
    inliers, new_inliers, outliers = np.random.default_rng(0).random((3, 200, 2560), np.float32)
    outliers[:, ::4] += 0.5
    trained = train_outlier_detector(inliers, [OutlierGroup(outliers[:100])])
    detector = trained.quantize(trained.boundary)
    assert detector.weight.shape == (1, 2048)
    assert detector.compute_scores(new_inliers).max() < detector.compute_scores(outliers[100:]).min()


def test_constant_features_give_finite_scores():
    features = np.zeros((4, 8), np.float32)
    detector = train_outlier_detector(features, [OutlierGroup(features)]).quantize()
    assert np.isfinite(detector.compute_scores(features)).all()


@pytest.mark.parametrize("image_size", [8, 33, 200])
def test_generated_outliers_are_deterministic_at_any_image_size(image_size):
    train_images = np.random.default_rng(0).integers(0, 256, (1, image_size, image_size, 3), np.uint8)

    def generate_outliers():
        return np.stack(
            [generate_procedural_images(14, image_size), generate_distorted_images(train_images, 14)]
        )

    assert generate_outliers().shape == (2, 14, image_size, image_size, 3)
    np.testing.assert_array_equal(generate_outliers(), generate_outliers())
