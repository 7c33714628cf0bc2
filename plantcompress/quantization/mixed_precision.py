"""Mixed-precision planning: rank layers by estimated quantization error, and quantize a model with a plan."""

from collections.abc import Collection
from dataclasses import replace

import torch
from torch import Tensor, fx

from plantcompress.errors import InputError
from plantcompress.formats.model_metadata import LayerPrecision
from plantcompress.models.complexity import FLOAT_WEIGHT_FRACTION
from plantcompress.models.model import Model
from plantcompress.quantization.calibration import UINT8_MAX, calibrate_graph
from plantcompress.quantization.gptq import (
    compute_absmax_scale,
    compute_min_weight_scale,
    compute_mse_scale,
    quantize_weights_gptq,
)
from plantcompress.quantization.graph import (
    PrecisionPlan,
    create_fastest_plan,
    find_layers,
    get_attribute_parameter,
    list_layer_activations,
    trace_model,
)
from plantcompress.quantization.quantizer import get_weight_quant_max
from plantcompress.quantization.state import (
    ACTIVATION_QPARAMS_PREFIX,
    PARAMETER_VALUE_PREFIX,
    WEIGHT_SCALE_PREFIX,
    list_calibrated_activations,
)

# Successive plans retain these fractions of the estimated error: first of int8 arithmetic, then of weights.
ARITHMETIC_ERROR_FRACTIONS = (1, 0.4, 0.15, 0.04, 0)
WEIGHT_ERROR_FRACTIONS = (0.4, 0.1, 0)
MIN_INT8_FRACTION = 0.5
# The most that a file adds for an int4 layer: a Cast node in ONNX; alignment and a kernel entry in TFLite.
INT4_OVERHEAD_BYTES = 32


class MixedPrecisionPlanner:
    """Traces and calibrates a float model once, then lists precision plans and quantizes with any of them.

    `method` is the `quantize` stage's. `batches` are normalized images, [batch, 3, height, width].
    """

    def __init__(self, model: Model, method: str, batches: list[Tensor]) -> None:
        self.model = model
        self.method = method
        self.graph = trace_model(model)
        self.layers = find_layers(self.graph)
        if not self.layers:
            raise InputError(f'"{model.metadata.arch}" has no convolution or linear layer to quantize.')
        self.fastest_plan = create_fastest_plan(self.graph, method)
        self.calibration = calibrate_graph(
            self.graph,
            activations=list_calibrated_activations(self.graph, method),
            batches=batches,
            input_qparams=_find_exact_input_qparams(model),
        )
        self._weight_counts = {name: self.graph.get_parameter(name).numel() for name in self.layers}
        self._quantized_weight_cache: dict[tuple[str, LayerPrecision, bool], tuple[Tensor, Tensor]] = {}

    def list_precision_plans(self) -> list[PrecisionPlan]:
        """Return distinct plans, fastest first. Later plans keep more of the sensitive layers in float."""
        base_plan = self.fastest_plan
        if self.method == "auto":
            base_plan = self._keep_small_layers_in_float(base_plan)
        plans = [
            self._raise_precision(base_plan, current="int8", raised="weights", error_fraction=fraction)
            for fraction in ARITHMETIC_ERROR_FRACTIONS
        ]
        weight_only_plan = plans[-1]
        plans += [
            self._raise_precision(
                weight_only_plan, current="weights", raised="float", error_fraction=fraction
            )
            for fraction in WEIGHT_ERROR_FRACTIONS
        ]
        return [plan for index, plan in enumerate(plans) if plan not in plans[:index]]

    def quantize_model(
        self, graph: fx.GraphModule, plan: PrecisionPlan, int4_layers: Collection[str] = ()
    ) -> Model:
        """Quantize the weights of `graph` with GPTQ, and return the model with that quantization state.

        `graph` is `self.graph` or a copy of it, and is not modified. `int4_layers` get 4-bit weights.
        """
        state = {
            ACTIVATION_QPARAMS_PREFIX + name: qparams
            for name, qparams in self.calibration.activation_qparams.items()
        }
        for name, precision in plan.items():
            if precision == "float":
                continue
            scale, weight = self._quantize_weight(graph, name, precision, is_int4=name in int4_layers)
            state[WEIGHT_SCALE_PREFIX + name] = scale
            state[PARAMETER_VALUE_PREFIX + name] = weight
        model = self.model.update(layer_modes=plan, int4_layers=list(int4_layers))
        return replace(model, quantization_state=state, traced_graph=self.graph)

    def estimate_int4_savings(self, plan: PrecisionPlan) -> dict[str, int]:
        """Return the bytes that int4 weights save in each layer, ordered by ascending error per byte."""
        savings = {}
        for name, precision in plan.items():
            saved_bytes = self._weight_counts[name] // 2 - INT4_OVERHEAD_BYTES
            if precision != "float" and saved_bytes > 0:
                savings[name] = saved_bytes
        names = sorted(
            savings, key=lambda name: self._estimate_weight_error(name, is_int4=True) / savings[name]
        )
        return {name: savings[name] for name in names}

    def compute_int8_fraction(self, plan: PrecisionPlan) -> float:
        """Return the fraction of the layers' weights that `plan` quantizes."""
        quantized_count = sum(self._weight_counts[name] for name in plan if plan[name] != "float")
        return quantized_count / sum(self._weight_counts.values())

    def _estimate_arithmetic_error(self, name: str) -> float:
        """Estimate the KL divergence caused by quantizing the activations of layer `name`."""
        activations = list_layer_activations(self.layers[name])
        return sum(self.calibration.activation_errors[node.name] for node in activations)

    def _estimate_weight_error(self, name: str, is_int4: bool = False) -> float:
        """Estimate the KL divergence caused by quantizing the weight of layer `name`."""
        scale = self._compute_weight_scale(self.graph, name, "weights", is_int4)
        # Uniform rounding noise has a variance of scale^2 / 12.
        return float(self.calibration.weight_fisher[name] @ scale.square() / 12)

    def _keep_small_layers_in_float(self, plan: PrecisionPlan) -> PrecisionPlan:
        """Keep the weight-only layers with most error per weight in float, within `FLOAT_WEIGHT_FRACTION`.

        A few small layers cause most of the weight quantization error, and add few bytes as floats.
        """
        error_per_weight = {
            name: self._estimate_weight_error(name) / self._weight_counts[name]
            for name, precision in plan.items()
            if precision == "weights"
        }
        remaining_weights = FLOAT_WEIGHT_FRACTION * sum(self._weight_counts.values())
        for name in sorted(error_per_weight, key=lambda name: -error_per_weight[name]):
            if self._weight_counts[name] <= remaining_weights:
                plan = plan | {name: "float"}
                remaining_weights -= self._weight_counts[name]
        return plan

    def _raise_precision(
        self, plan: PrecisionPlan, current: LayerPrecision, raised: LayerPrecision, error_fraction: float
    ) -> PrecisionPlan:
        """Change layers from `current` to `raised`, largest error first, until `error_fraction` remains.

        A layer is skipped if changing it would quantize less than `MIN_INT8_FRACTION` of the weights.
        """
        estimate_error = self._estimate_arithmetic_error if current == "int8" else self._estimate_weight_error
        errors = {name: estimate_error(name) for name, precision in plan.items() if precision == current}
        total_error = sum(errors.values())
        remaining_error = total_error
        for name in sorted(errors, key=lambda name: -errors[name]):
            if error_fraction > 0 and remaining_error <= error_fraction * total_error:
                break
            candidate_plan = plan | {name: raised}
            if self.compute_int8_fraction(candidate_plan) >= MIN_INT8_FRACTION:
                plan = candidate_plan
                remaining_error -= errors[name]
        return plan

    def _quantize_weight(
        self, graph: fx.GraphModule, name: str, precision: LayerPrecision, is_int4: bool
    ) -> tuple[Tensor, Tensor]:
        """Return the scale and the rounded weight of a layer. Cached, since plans share most layers."""
        cache_key = (name, precision, is_int4)
        if cache_key not in self._quantized_weight_cache:
            scale = self._compute_weight_scale(graph, name, precision, is_int4)
            weight = quantize_weights_gptq(
                graph.get_parameter(name),
                scale=scale,
                quant_max=get_weight_quant_max(self.layers[name], precision, is_int4),
                hessian=self.calibration.hessians.get(name),
            )
            self._quantized_weight_cache[cache_key] = (scale, weight)
        return self._quantized_weight_cache[cache_key]

    def _compute_weight_scale(
        self, graph: fx.GraphModule, name: str, precision: LayerPrecision, is_int4: bool
    ) -> Tensor:
        """Return the scale of each output channel of layer `name`."""
        layer = self.layers[name]
        weight = graph.get_parameter(name).detach()
        quant_max = get_weight_quant_max(layer, precision, is_int4)
        scale = compute_mse_scale(weight, quant_max) if is_int4 else compute_absmax_scale(weight, quant_max)
        if precision == "int8" and layer.bias is not None:
            bias = get_attribute_parameter(graph, layer.bias)
            input_scale, _ = self.calibration.activation_qparams[layer.input.name]
            scale = scale.maximum(compute_min_weight_scale(bias, input_scale))
        return scale.clamp(min=1e-12)


def _find_exact_input_qparams(model: Model) -> Tensor | None:
    """Return the qparams that map the normalized input back to its uint8 pixels, if there are any."""
    zero_point = model.metadata.find_input_zero_point()
    if zero_point is None:
        return None
    return torch.tensor([1 / (UINT8_MAX * model.metadata.std[0]), zero_point])
