"""The PT2E quantizer, which applies a model's stored quantization parameters to its graph."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx
from torchao.quantization.pt2e import FakeQuantizeBase
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import QuantizationAnnotation, QuantizationSpec, Quantizer

from plantcompress.formats.model_metadata import LayerPrecision
from plantcompress.models.model import Model
from plantcompress.quantization.calibration import UINT8_MAX
from plantcompress.quantization.graph import (
    ExportedGraphModule,
    Layer,
    find_layers,
    list_quantized_activations,
    trace_model,
)
from plantcompress.quantization.state import (
    WEIGHT_SCALE_PREFIX,
    load_activation_qparams,
    load_quantized_parameters,
)

INT4_WEIGHT_MAX = 7
INT8_WEIGHT_MAX = 127
# CPUs without VNNI add two uint8 x int8 products in 16 bits, which saturates for larger weights.
REDUCED_RANGE_WEIGHT_MAX = 64
# The difference between the uint8 and int8 representations of one value.
UINT8_OFFSET = 128


def get_weight_quant_max(layer: Layer, precision: LayerPrecision, is_int4: bool) -> int:
    """Return the largest absolute quantized weight of `layer`.

    Depthwise kernels widen their operands first and float arithmetic cannot saturate, so only the other
    int8 layers use the reduced range.
    """
    if is_int4:
        return INT4_WEIGHT_MAX
    if precision == "int8" and not layer.is_depthwise:
        return REDUCED_RANGE_WEIGHT_MAX
    return INT8_WEIGHT_MAX


class FixedFakeQuantize(FakeQuantizeBase):
    """Fake quantization with fixed qparams, per tensor or per output channel, and straight-through gradients.

    PT2E passes the fields of the `QuantizationSpec` as `spec_fields`, and reads them back as attributes.
    """

    scale: Tensor
    zero_point: Tensor

    def __init__(self, scale: Tensor, zero_point: Tensor, **spec_fields: Any) -> None:
        super().__init__()
        for name, value in spec_fields.items():
            setattr(self, name, value)
        self.ch_axis = 0
        self.register_buffer("scale", scale.reshape(-1))
        self.register_buffer("zero_point", zero_point.reshape(-1).int())

    def calculate_qparams(self, **_: Any) -> tuple[Tensor, Tensor]:
        return self.scale, self.zero_point

    def forward(self, values: Tensor) -> Tensor:
        if self.qscheme == torch.per_tensor_affine:
            return torch.fake_quantize_per_tensor_affine(
                values, self.scale, self.zero_point, self.quant_min, self.quant_max
            )
        return torch.fake_quantize_per_channel_affine(
            values, self.scale, self.zero_point, self.ch_axis, self.quant_min, self.quant_max
        )


def annotate_output(
    node: fx.Node,
    *,
    scale: Tensor,
    zero_point: Tensor,
    dtype: torch.dtype,
    quant_min: int,
    quant_max: int,
    qscheme: torch.qscheme,
) -> None:
    """Mark the output of `node` for quantization with fixed qparams."""
    spec = QuantizationSpec(
        dtype=dtype,
        observer_or_fake_quant_ctr=FixedFakeQuantize.with_args(scale=scale, zero_point=zero_point),
        quant_min=quant_min,
        quant_max=quant_max,
        qscheme=qscheme,
        ch_axis=0,
    )
    node.meta["quantization_annotation"] = QuantizationAnnotation(output_qspec=spec, _annotated=True)


class OnnxRuntimeQuantizer(Quantizer):
    """Annotates layer outputs as well as inputs, as uint8: the pattern that ONNX Runtime fuses."""

    def __init__(self, quantized_model: Model) -> None:
        super().__init__()
        self.quantized_model = quantized_model

    def annotate(self, model: fx.GraphModule) -> fx.GraphModule:
        plan = self.quantized_model.metadata.layer_modes or {}
        activation_qparams = load_activation_qparams(model, self.quantized_model)
        for node in list_quantized_activations(model, plan):
            scale, zero_point = activation_qparams[node.name]
            annotate_output(
                node,
                scale=scale,
                zero_point=zero_point,
                dtype=torch.uint8,
                quant_min=0,
                quant_max=UINT8_MAX,
                qscheme=torch.per_tensor_affine,
            )
        for name, layer in find_layers(model).items():
            if plan[name] != "float":
                self._annotate_weight(name, layer, plan[name])
        return model

    def validate(self, model: fx.GraphModule) -> None:
        """Do nothing: no annotation refers to another, so none can conflict."""

    def _annotate_weight(self, name: str, layer: Layer, precision: LayerPrecision) -> None:
        scale = self.quantized_model.quantization_state[WEIGHT_SCALE_PREFIX + name]
        is_int4 = name in self.quantized_model.metadata.int4_layers
        quant_max = get_weight_quant_max(layer, precision, is_int4)
        # Unsigned weights tell the ONNX passes that a layer uses float arithmetic.
        is_signed = precision == "int8"
        zero_point = 0 if is_signed else UINT8_OFFSET
        annotate_output(
            layer.weight,
            scale=scale,
            zero_point=torch.full_like(scale, zero_point),
            dtype=torch.int8 if is_signed else torch.uint8,
            quant_min=zero_point - quant_max,
            quant_max=zero_point + quant_max,
            qscheme=torch.per_channel_affine,
        )


class FakeQuantizedModule(ExportedGraphModule):
    """A quantized model simulated in float operations, for quantization-aware training."""

    def __init__(self, quantized_model: Model) -> None:
        graph = trace_model(quantized_model)
        load_quantized_parameters(graph, quantized_model)
        super().__init__(prepare_pt2e(graph, OnnxRuntimeQuantizer(quantized_model)))
        self.quantized_model = quantized_model

    @torch.no_grad()
    def get_quantized_parameters(self) -> dict[str, Tensor]:
        """Return all parameters by name, with the weights rounded and clamped to their quantization range."""
        parameters = {name: parameter.detach() for name, parameter in self.graph.named_parameters()}
        for node in self.graph.graph.find_nodes(op="call_module"):
            input_node = node.args[0]
            if input_node.op == "get_attr" and input_node.target in parameters:
                fake_quantize = self.graph.get_submodule(node.target)
                parameters[input_node.target] = fake_quantize(parameters[input_node.target])
        return {name: parameter.contiguous() for name, parameter in parameters.items()}

    def __reduce__(self) -> tuple[type[FakeQuantizedModule], tuple[Model]]:
        """An exported graph cannot be pickled, so the receiving rank traces the model again."""
        return FakeQuantizedModule, (replace(self.quantized_model, traced_graph=None),)


def create_qdq_network(quantized_model: Model) -> ExportedGraphModule:
    """Return the network of `quantized_model` with explicit quantize and dequantize (QDQ) operations."""
    return ExportedGraphModule(convert_pt2e(FakeQuantizedModule(quantized_model).graph))
