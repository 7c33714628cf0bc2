"""Activation calibration."""

import numpy as np
import torch
from helpers import create_test_image
from torch import nn

from plantcompress.models.builder import create_model
from plantcompress.quantization.mixed_precision import MixedPrecisionPlanner


def test_activation_range_extends_to_the_saturation_bound_of_a_hard_sigmoid():
    torch.manual_seed(0)
    convolution = nn.Conv2d(3, 2, kernel_size=1)
    convolution.weight.data[:] = 0.01
    # The first channel is always below -3, where the hard sigmoid's gradient is zero.
    convolution.bias.data[:] = torch.tensor([-4.0, 1.0])
    network = nn.Sequential(convolution, nn.Hardsigmoid(), nn.Conv2d(2, 5, kernel_size=16), nn.Flatten())
    model = create_model("leafnet", list("abcde"), image_size=16).update(network)
    images = np.stack([create_test_image(seed, size=16) for seed in range(32)])

    planner = MixedPrecisionPlanner(model, "ptq", [model.normalize_images(images).contiguous()])

    state = planner.quantize_model(planner.graph, planner.fastest_plan).quantization_state
    scale, zero_point = state["grid/conv2d"]
    assert -3.1 < -zero_point * scale <= -3
