import pytest
from torch import nn

from plantcompress.models.builder import create_model
from plantcompress.training.progressive_resizing import list_training_sizes
from plantcompress.training.resolution import list_progressive_sizes


@pytest.mark.parametrize("augment", ["standard", "transfer"])
@pytest.mark.parametrize("from_scratch", [True, False])
def test_sizes_grow_to_exactly_the_deployed_size(augment, from_scratch):
    for image_size in range(16, 1025):
        sizes = list_progressive_sizes(image_size, augment, from_scratch)
        assert sizes[-1] == image_size
        assert sizes == sorted(sizes)


def test_sizes_that_the_network_rejects_are_omitted():
    model = create_model("leafnet", ["a", "b"], image_size=192).update(nn.PixelUnshuffle(16))
    assert list_training_sizes(model, "standard", from_scratch=True) == [96, 144, 192]
