"""GPTQ weight rounding."""

import torch

from plantcompress.quantization.gptq import compute_absmax_scale, quantize_weights_gptq

QUANT_MAX = 64


def test_gptq_has_less_output_error_than_rounding_to_nearest():
    torch.manual_seed(0)
    correlated_inputs = torch.randn(2000, 10) @ torch.randn(10, 150) + 0.1 * torch.randn(2000, 150)
    weight = torch.randn(8, 150)
    scale = compute_absmax_scale(weight, QUANT_MAX)
    hessian = (correlated_inputs.T @ correlated_inputs)[None]

    nearest_weight = quantize_weights_gptq(weight, scale, QUANT_MAX, hessian=None)
    gptq_weight = quantize_weights_gptq(weight, scale, QUANT_MAX, hessian)

    nearest_error = ((nearest_weight - weight) @ correlated_inputs.T).norm()
    gptq_error = ((gptq_weight - weight) @ correlated_inputs.T).norm()
    assert gptq_error < 0.6 * nearest_error
    levels = gptq_weight / scale[:, None]
    assert torch.allclose(levels, levels.round().clamp(-QUANT_MAX, QUANT_MAX), atol=1e-3)
