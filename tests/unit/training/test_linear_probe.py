import numpy as np
import torch
from torch import nn

from plantcompress.data.storage import MemmapArray
from plantcompress.training.linear_probe import create_probe_network


def test_probe_of_a_trained_head_starts_from_its_logits(tmp_path):
    torch.manual_seed(0)
    features = 3 * torch.randn(20, 4) + 5
    np.save(tmp_path / "features.npy", features.numpy())
    head = nn.Linear(4, 3)
    expected_logits = head(features)

    with create_probe_network(head, MemmapArray(tmp_path / "features.npy"), has_new_head=False) as network:
        torch.testing.assert_close(network(features), expected_logits)

    torch.testing.assert_close(head(features), expected_logits)
