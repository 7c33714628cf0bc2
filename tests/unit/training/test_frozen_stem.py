from copy import deepcopy

import pytest
import torch

from plantcompress.models.builder import create_model
from plantcompress.training.frozen_stem import STEM_BLOCK_COUNT, freeze_stem


@pytest.fixture
def network():
    torch.manual_seed(0)
    return create_model("leafnet2-xs", ["a", "b"], image_size=32, pretrained=True).network


def test_frozen_network_computes_the_same_logits(network):
    inputs = torch.randn(4, 3, 32, 32)
    expected_logits = network.eval()(inputs)
    with freeze_stem(network):
        torch.testing.assert_close(network(inputs), expected_logits, atol=1e-4, rtol=1e-4)


def test_training_changes_every_tensor_except_those_of_the_stem(network):
    initial_state = deepcopy(network.state_dict())
    with freeze_stem(network):
        optimizer = torch.optim.AdamW(network.parameters(), lr=0.01)
        network.train()(torch.randn(4, 3, 32, 32)).square().mean().backward()
        optimizer.step()

    state = network.state_dict()
    assert list(state) == list(initial_state)
    stem_prefixes = tuple(f"encoder.{index}." for index in range(STEM_BLOCK_COUNT))
    for key, tensor in state.items():
        assert torch.equal(tensor, initial_state[key]) == key.startswith(stem_prefixes), key
    assert all(parameter.requires_grad for parameter in network.parameters())
