"""Calibrate a graph on training images: the uint8 qparams of each activation, and each tensor's sensitivity.

Quantization parameters (qparams) are a tensor of two values: the scale and the zero point. An error is an
estimate of the KL divergence from the float model's outputs, from the diagonal Fisher information.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from plantcompress.quantization.gptq import estimate_hessian
from plantcompress.quantization.graph import RANGE_PRESERVING_OPS, aten, find_layers

UINT8_MAX = 255
HISTOGRAM_BIN_COUNT = 1024
MAX_HISTOGRAM_VALUES_PER_BATCH = 400_000
# Clipping errors all have one sign and accumulate, whereas rounding errors cancel.
CLIPPING_PENALTY = 8
LOGIT_HEADROOM = 1.25
# An operator is constant outside these bounds. The gradient is zero there and so does not show the cost of
# clipping, which is why the quantization range must extend to the bounds.
SATURATION_BOUNDS: dict[object, tuple[float, float]] = {
    aten.hardsigmoid.default: (-3, 3),
    aten.hardswish.default: (-3, math.inf),
}
# The key in `fx.Node.meta` of per-channel bounds that override `SATURATION_BOUNDS`.
SATURATION_BOUNDS_KEY = "saturation_bounds"

ValueRange = tuple[float, float]


@dataclass(frozen=True, kw_only=True)
class CalibrationResult:
    """The statistics that weight quantization and mixed-precision planning need."""

    activation_qparams: dict[str, Tensor]
    """Scale and zero point, by node name."""
    activation_errors: dict[str, float]
    """The estimated error of quantizing each activation, by node name."""
    weight_fisher: dict[str, Tensor]
    """The Fisher information of each output channel, by weight name."""
    hessians: dict[str, Tensor]
    """GPTQ's Hessian as [groups, features, features], by weight name."""


class ActivationObserver(fx.Interpreter):
    """Runs a graph and calls `callback(node, value)` for every node whose value is a tensor."""

    def __init__(self, graph: fx.GraphModule, callback: Callable[[fx.Node, Tensor], None]) -> None:
        super().__init__(graph)
        self.callback = callback

    def run_node(self, n: fx.Node) -> Any:
        value = super().run_node(n)
        if isinstance(value, Tensor):
            self.callback(n, value)
        return value


def get_saturation_bounds(node: fx.Node) -> list[Tensor]:
    """Return the [lower, upper] bounds outside which the only user of `node` is constant, or else []."""
    if SATURATION_BOUNDS_KEY in node.meta:
        return node.meta[SATURATION_BOUNDS_KEY]
    if len(node.users) != 1:
        return []
    (user,) = node.users
    return [torch.tensor(float(bound)) for bound in SATURATION_BOUNDS.get(user.target, ())]


def calibrate_graph(
    graph: fx.GraphModule,
    activations: list[fx.Node],
    batches: list[Tensor],
    input_qparams: Tensor | None = None,
) -> CalibrationResult:
    """Choose the qparams of `activations`, and collect the statistics of every layer.

    `batches` are normalized images, [batch, 3, height, width]. `input_qparams`, if given, represent the
    graph's input exactly and are used for it.
    """
    generator = torch.Generator().manual_seed(0)
    ranges, hessians = _collect_ranges_and_hessians(graph, activations, batches, generator)
    histograms, weight_fisher = _collect_fisher_information(graph, ranges, batches, generator)

    qparams: dict[str, Tensor] = {}
    errors = {node.name: 0.0 for node in activations}
    for node in activations:
        if node.op == "placeholder" and input_qparams is not None:
            qparams[node.name] = input_qparams
        elif any(user.op == "output" for user in node.users):
            qparams[node.name] = _compute_logit_qparams(ranges[node])
        elif node.target in RANGE_PRESERVING_OPS and node.all_input_nodes[0].name in qparams:
            qparams[node.name] = qparams[node.all_input_nodes[0].name]
        else:
            qparams[node.name], errors[node.name] = _search_qparams(node, histograms[node], ranges[node])
    return CalibrationResult(
        activation_qparams=qparams, activation_errors=errors, weight_fisher=weight_fisher, hessians=hessians
    )


@torch.no_grad()
def _collect_ranges_and_hessians(
    graph: fx.GraphModule, activations: list[fx.Node], batches: list[Tensor], generator: torch.Generator
) -> tuple[dict[fx.Node, ValueRange], dict[str, Tensor]]:
    """Run forward passes. Return the range of each activation, which includes 0, and each layer's Hessian."""
    layers = find_layers(graph)
    ranges = dict.fromkeys(activations, (0.0, 1e-6))
    hessians: dict[str, Tensor] = {}
    layer_names_by_input: dict[fx.Node, list[str]] = {}
    for name, layer in layers.items():
        layer_names_by_input.setdefault(layer.input, []).append(name)

    def update_statistics(node: fx.Node, value: Tensor) -> None:
        if node in ranges:
            bounds = get_saturation_bounds(node)
            clamped = value.clamp(*bounds) if bounds else value
            batch_min, batch_max = clamped.aminmax()
            low, high = ranges[node]
            ranges[node] = (min(low, float(batch_min)), max(high, float(batch_max)))
        for name in layer_names_by_input.get(node, []):
            hessian = estimate_hessian(layers[name], value, generator)
            if hessian is None:
                continue
            if name in hessians:
                hessians[name].add_(hessian)
            else:
                hessians[name] = hessian

    for batch in batches:
        ActivationObserver(graph, update_statistics).run(batch)
    return ranges, hessians


def _collect_fisher_information(
    graph: fx.GraphModule,
    ranges: dict[fx.Node, ValueRange],
    batches: list[Tensor],
    generator: torch.Generator,
) -> tuple[dict[fx.Node, Tensor], dict[str, Tensor]]:
    """Run backward passes. Return the Fisher information of activations and of weights.

    That of an activation is a histogram over its range; that of a weight has one value per output channel.
    """
    weights = {name: graph.get_parameter(name).requires_grad_() for name in find_layers(graph)}
    weight_fisher = {name: torch.zeros(len(weight)) for name, weight in weights.items()}
    histograms = {node: torch.zeros(HISTOGRAM_BIN_COUNT, dtype=torch.float64) for node in ranges}
    # The KL divergence per image is half the Fisher information times the squared perturbation.
    normalizer = 2 * sum(len(batch) for batch in batches)

    def update_histogram(node: fx.Node, value: Tensor, gradient: Tensor) -> None:
        histograms[node] += _compute_fisher_histogram(value, gradient, ranges[node])

    def register_gradient_hook(node: fx.Node, value: Tensor) -> None:
        if node in ranges and value.requires_grad:
            value.register_hook(partial(update_histogram, node, value.detach()))

    for batch in batches:
        images = batch.clone().requires_grad_()
        logits = ActivationObserver(graph, register_gradient_hook).run(images)
        logit_gradient = _sample_logit_gradient(logits.detach(), generator)
        # Differentiating with respect to `images` makes the backward pass reach the hooks of all activations.
        *weight_gradients, _ = torch.autograd.grad(
            logits, [*weights.values(), images], logit_gradient, materialize_grads=True
        )
        for name, gradient in zip(weights, weight_gradients, strict=True):
            weight_fisher[name] += gradient.flatten(1).square().sum(1) / normalizer
    return {node: histogram / normalizer for node, histogram in histograms.items()}, weight_fisher


def _sample_logit_gradient(logits: Tensor, generator: torch.Generator) -> Tensor:
    """Sample a [batch, classes] gradient whose covariance is the softmax's Fisher matrix, diag(p) - p p^T."""
    probabilities = logits.softmax(1)
    noise = probabilities.sqrt() * torch.randn(probabilities.shape, generator=generator)
    return noise - probabilities * noise.sum(1, keepdim=True)


def _compute_fisher_histogram(value: Tensor, gradient: Tensor, value_range: ValueRange) -> Tensor:
    """Sum the squared `gradient` by bin of `value`, extrapolated from the first images of the batch."""
    low, high = value_range
    image_count = min(len(value), max(1, MAX_HISTOGRAM_VALUES_PER_BATCH // value[0].numel()))
    values = value[:image_count].flatten()
    # Zero is always represented exactly, so it has no quantization error.
    squared_gradients = gradient[:image_count].flatten().square() * values.ne(0)
    last_bin = HISTOGRAM_BIN_COUNT - 1
    bin_indices = ((values - low) * (last_bin / (high - low))).round_().long().clamp_(0, last_bin)
    histogram = torch.bincount(bin_indices, weights=squared_gradients, minlength=HISTOGRAM_BIN_COUNT)
    return histogram * len(value) / image_count


def _compute_logit_qparams(value_range: ValueRange) -> Tensor:
    """Return qparams with headroom: clipping would tie the top classes, and new images may score higher."""
    low, observed_high = value_range
    high = LOGIT_HEADROOM * observed_high
    scale = (high - low) / UINT8_MAX
    zero_point = round(UINT8_MAX * low / (low - high))
    return torch.tensor([scale, zero_point])


def _search_qparams(node: fx.Node, histogram: Tensor, value_range: ValueRange) -> tuple[Tensor, float]:
    """Search clipping ranges for the least Fisher-weighted error. Return the qparams and that error."""
    low, high = value_range
    lower_bound, upper_bound = get_saturation_bounds(node) or (None, None)
    low_candidates = low * _list_clip_ratios(lower_bound)
    high_candidates = high * _list_clip_ratios(upper_bound)
    lows, highs = torch.cartesian_prod(low_candidates, high_candidates).T
    scales = (highs - lows) / UINT8_MAX

    bin_values = torch.linspace(low, high, HISTOGRAM_BIN_COUNT, dtype=torch.float64)
    clipped_amounts = bin_values - bin_values.clamp(lows[:, None], highs[:, None])
    clipping_errors = CLIPPING_PENALTY * clipped_amounts.square() @ histogram
    rounding_errors = scales.square() / 12 * histogram.sum()
    errors = clipping_errors + rounding_errors

    best_index = errors.argmin()
    scale = scales[best_index]
    zero_point = (-lows[best_index] / scale).round().abs()
    return torch.stack([scale, zero_point]).float(), float(errors[best_index])


def _list_clip_ratios(saturation_bound: Tensor | None) -> Tensor:
    """Return the candidate multipliers of one end of a range. A finite `saturation_bound` is not clipped."""
    if saturation_bound is None or saturation_bound.isinf().all():
        return 0.5 ** torch.linspace(0, 2, 9, dtype=torch.float64)
    # Rounding the zero point may shift the range by half the scale.
    return torch.tensor([1.01], dtype=torch.float64)
