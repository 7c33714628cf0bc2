"""The feature maps, targets and loss of label-free pretraining."""

import itertools

import pytest
import torch

from plantcompress.models.builder import create_model
from plantcompress.models.feature_map import find_feature_layers
from plantcompress.training.augmentation import AugmentationParams, apply_augmentation
from plantcompress.training.pretraining import TARGET_MAP_SIZE, FeatureRegression, flip_and_rotate_cells


@pytest.mark.parametrize(("flip", "quarter_turns"), list(itertools.product([False, True], range(4))))
def test_target_map_is_oriented_like_its_image(flip, quarter_turns):
    images = torch.arange(2 * TARGET_MAP_SIZE**2 * 3, dtype=torch.uint8).view(2, TARGET_MAP_SIZE, -1, 3)
    params = AugmentationParams(flip=flip, quarter_turns=quarter_turns)
    expected = apply_augmentation(images, params, TARGET_MAP_SIZE).flatten(1, 2)
    assert torch.equal(flip_and_rotate_cells(images.flatten(1), params), expected)


@pytest.mark.parametrize(
    ("arch", "image_size", "map_shape"),
    [("leafnet2-xs", 64, (96, 4, 4)), ("test_vit", 64, (64, 4, 4)), ("test_resnet", 64, (96, 2, 2))],
)
def test_feature_map_is_the_last_spatial_output(arch, image_size, map_shape):
    model = create_model(arch, ["a", "b"], image_size)
    pooled, feature_map = find_feature_layers(model).extract_features(
        model.network, model.create_example_input()
    )
    assert feature_map.shape == (2, *map_shape)
    assert pooled.shape == (2, map_shape[0])


def test_projection_starts_at_the_least_squares_solution():
    generator = torch.Generator().manual_seed(0)
    features = torch.randn(200, 8, generator=generator) + 3
    targets = features @ torch.randn(8, 12, generator=generator) + 5
    assert FeatureRegression(features, targets)(features, targets) < 1e-3


@pytest.mark.parametrize("arch", ["leafnet2-xs", "leafnet2-s", "leafnet2-m"])
def test_packaged_weights_load_offline_and_record_their_licence(arch):
    first, second = (create_model(arch, ["a", "b"], 64, pretrained=True) for _ in range(2))
    assert torch.equal(first.network.encoder[0][0].weight, second.network.encoder[0][0].weight)
    assert not torch.equal(first.network.head.weight, second.network.head.weight)
    assert "CC BY-SA" in first.metadata.licences[0]
