import numpy as np
import pytest
import torch
from helpers import create_test_image

from plantcompress.training.augmentation import sample_transforms
from plantcompress.training.augmentation_spec import AUGMENTATION_SPECS
from plantcompress.training.mixing import mix_images, sample_mixing_params
from plantcompress.training.transform_kernels import (
    ImageTransforms,
    transform_on_accelerator,
    transform_on_cpu,
)


def draw_transforms(augment, count, dataset_size=100):
    table = sample_transforms(AUGMENTATION_SPECS[augment], count, dataset_size, np.random.default_rng(0))
    return ImageTransforms(*table.unbind(1))


def compute_mean_errors(images, expected):
    return (images - expected).abs().mean((1, 2, 3))


@pytest.mark.parametrize("image_size", [20, 48, 72])
def test_both_kernels_agree_within_rounding_when_shrinking_and_enlarging(image_size):
    images = torch.randint(
        256, (48, 60, 60, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
    )
    transforms = draw_transforms("standard", len(images))._replace(jpeg_quality=torch.zeros(len(images)))

    outputs = transform_on_accelerator(images, transforms, image_size)

    torch.testing.assert_close(outputs, transform_on_cpu(images, transforms, image_size), atol=1.5, rtol=0)


@pytest.mark.parametrize("quality", [55, 75])
def test_simulated_jpeg_reproduces_most_of_the_artifacts_of_libjpeg(quality):
    images = torch.from_numpy(np.array(create_test_image(0, size=48)))[None]
    transforms = draw_transforms("none", 1)._replace(jpeg_quality=torch.tensor([float(quality)]))
    expected = transform_on_cpu(images, transforms, 48)

    outputs = transform_on_accelerator(images, transforms, 48)

    assert compute_mean_errors(outputs, expected) < 0.4 * compute_mean_errors(images, expected)


@pytest.mark.parametrize("augment", AUGMENTATION_SPECS)
def test_sampled_transforms_follow_their_spec(augment):
    spec = AUGMENTATION_SPECS[augment]

    transforms = draw_transforms(augment, 4000)

    assert transforms.crop_fraction.min() == pytest.approx(spec.min_crop_fraction)
    assert (transforms.top.maximum(transforms.left) + transforms.crop_fraction).max() <= 1
    flags = [
        transforms.flip > 0,
        transforms.quarter_turns > 0,
        transforms.jpeg_quality > 0,
        transforms.gain != 1,
    ]
    expected = [
        spec.flip_probability,
        0.75 * spec.rotation_probability,
        spec.jpeg_probability,
        spec.has_jitter,
    ]
    assert [flag.float().mean().item() for flag in flags] == pytest.approx(
        list(map(float, expected)), abs=0.03
    )


def test_large_dataset_has_fewer_crops_and_as_many_flips():
    transforms = draw_transforms("standard", 4000, dataset_size=40_000)
    is_unchanged = (transforms.crop_fraction == 1) & (transforms.gain == 1) & (transforms.jpeg_quality == 0)
    assert is_unchanged.float().mean().item() == pytest.approx(0.7, abs=0.03)
    assert transforms.flip.mean().item() == pytest.approx(0.5, abs=0.03)


def test_mixed_fraction_is_the_part_that_comes_from_the_previous_image():
    fractions = []
    for params in sample_mixing_params(0.5, step_count=100, rng=np.random.default_rng(0)):
        images = torch.tensor([0.0, 1.0, 5.0]).view(3, 1, 1, 1).repeat(1, 16, 16, 3)
        fractions.append(mix_images(images, params).item())
        assert images[0].mean().item() == pytest.approx(5 * fractions[-1], abs=1e-5)
    assert 40 < fractions.count(0) < 65
