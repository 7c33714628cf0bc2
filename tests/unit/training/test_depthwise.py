import torch
from hypothesis import given, settings, strategies
from torch import nn

from plantcompress.training.depthwise import FastDepthwiseMode


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    kernel_size=strategies.sampled_from([1, 3, 5, 7, 9]),
    stride=strategies.integers(1, 2),
    height=strategies.integers(1, 12),
    width=strategies.integers(1, 12),
    bias=strategies.booleans(),
)
def test_fast_depthwise_gradients_match_autograd(kernel_size, stride, height, width, bias):
    torch.manual_seed(0)
    layer = nn.Conv2d(4, 4, kernel_size, stride=stride, padding=kernel_size // 2, groups=4, bias=bias)
    inputs = torch.randn(2, 4, height, width, requires_grad=True)
    differentiated_tensors = [inputs, *layer.parameters()]

    with FastDepthwiseMode():
        outputs = layer(inputs)

    gradients = torch.autograd.grad(outputs.square().sum(), differentiated_tensors)
    expected_gradients = torch.autograd.grad(layer(inputs).square().sum(), differentiated_tensors)
    torch.testing.assert_close(gradients, expected_gradients, atol=1e-3, rtol=1e-5)
