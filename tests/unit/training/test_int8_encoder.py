import numpy as np
import pytest
import torch
from helpers import create_test_image
from torch import nn

from plantcompress import concurrency
from plantcompress.data.storage import ImageSubset, MemmapArray
from plantcompress.models.builder import create_model
from plantcompress.training import feature_cache, int8_encoder
from plantcompress.training.augmentation import AugmentationParams
from plantcompress.training.device import DeviceContext
from plantcompress.training.feature_cache import FeatureCache
from plantcompress.training.int8_encoder import compute_feature_similarity, convert_to_int8, should_use_int8

CPU_CONTEXT = DeviceContext(torch.device("cpu"), use_bfloat16=False)
IMAGE_COUNT = 43


@pytest.fixture
def compute_features(tmp_path, monkeypatch):
    """Return a function that encodes the same images with `leafnet2-xs`, in the cache of that name."""
    np.save(tmp_path / "images.npy", np.stack([create_test_image(seed, 32) for seed in range(IMAGE_COUNT)]))
    labels = np.zeros(IMAGE_COUNT, np.int64)
    images = ImageSubset(MemmapArray(tmp_path / "images.npy"), np.arange(IMAGE_COUNT), labels, ["a"])
    model = create_model("leafnet2-xs", ["a", "b"], 32, pretrained=True)

    def compute_cached_features(use_int8, cache_name="cache"):
        monkeypatch.setenv("PLANTCOMPRESS_CACHE", str(tmp_path / cache_name))
        monkeypatch.setattr(feature_cache, "should_use_int8", lambda *_: use_int8)
        features = FeatureCache(model, images, "images", CPU_CONTEXT, "test").get_features(
            AugmentationParams()
        )
        return torch.tensor(features.array).float()

    return compute_cached_features


def test_int8_features_have_their_own_cache_key_and_do_not_depend_on_the_cpu_count(
    compute_features, monkeypatch
):
    float_features = compute_features(use_int8=False)
    int8_features = compute_features(use_int8=True)
    monkeypatch.setattr(concurrency, "get_cpu_count", lambda: 5)

    assert not torch.equal(int8_features, float_features)
    assert compute_feature_similarity(int8_features, float_features) > 0.9
    assert torch.equal(compute_features(use_int8=True, cache_name="other"), int8_features)


def test_an_encoder_outside_the_tolerance_runs_in_float(compute_features, monkeypatch):
    monkeypatch.setattr(int8_encoder, "MIN_FEATURE_SIMILARITY", 1)
    assert torch.equal(compute_features(use_int8=True), compute_features(False, cache_name="other"))


def test_matrix_products_are_quantized_dynamically_for_every_output():
    torch.manual_seed(0)
    network = nn.Linear(16, 16)
    inputs = torch.randn(int8_encoder.SAMPLE_IMAGE_COUNT, 3, 16, 16)

    content = convert_to_int8(network, lambda batch: (network(batch), batch.mean(1)), inputs)

    assert b"MatMulInteger" in content
    products, means = int8_encoder.Int8Encoder(content)(inputs[:3])
    assert torch.allclose(products, network(inputs[:3]), atol=0.1)
    assert torch.allclose(means, inputs[:3].mean(1), atol=1e-6)


def test_a_network_that_cannot_be_exported_is_not_converted():
    inputs = torch.randn(int8_encoder.SAMPLE_IMAGE_COUNT, 3, 4, 4)
    assert convert_to_int8(nn.Identity(), lambda batch: (torch.linalg.svdvals(batch),), inputs) is None


def test_int8_requires_a_cpu_and_enough_computation():
    with torch.device("meta"):
        model = create_model("resnet18.a1_in1k", ["a", "b"], 128)
        assert should_use_int8(model, 5000, CPU_CONTEXT)
        assert not should_use_int8(model, 200, CPU_CONTEXT)
        assert not should_use_int8(model, 5000, DeviceContext(torch.device("cuda"), use_bfloat16=False))
