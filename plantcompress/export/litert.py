"""Convert a network with layers that `export.tflite.writer` lacks to a .tflite file, with litert-torch."""

import io
import os
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils
from torch import Tensor, fx, nn

from plantcompress.console import log_warning
from plantcompress.errors import InputError, get_first_line, import_extra
from plantcompress.export.int8_layers import Activation, Head
from plantcompress.export.litert_graph import CalibrationLoader, create_full_integer_graph
from plantcompress.export.tflite import operators
from plantcompress.export.tflite.editor import ModelEditor
from plantcompress.export.tflite.profile import LAYER_OPERATORS
from plantcompress.formats.calibration import OutlierDetector
from plantcompress.models.model import Model


class ChannelsLastInputModule(nn.Module):
    """Wraps an exported graph so that its input is [batch, height, width, 3]."""

    def __init__(self, graph: fx.GraphModule) -> None:
        super().__init__()
        self.network = graph

    def forward(self, image: Tensor) -> Tensor:
        return self.network(image.permute(0, 3, 1, 2))

    def train(self, mode: bool = True) -> ChannelsLastInputModule:
        # The converter checks this flag, and an exported graph rejects `train()` and `eval()`.
        self.training = mode
        return self


def convert_with_litert_torch(model: Model, load_calibration_batches: CalibrationLoader) -> ModelEditor:
    """Return `model` as the argument of `package_model`, with its temperature and outlier detector.

    `load_calibration_batches` is called only if the stored qparams of `model` do not cover every tensor.
    """
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    # Report a missing extra before the slow calibration.
    import_extra("litert_torch", "litert-torch")
    graph = create_full_integer_graph(model, load_calibration_batches)
    with tempfile.TemporaryDirectory() as directory, redirect_stdout(io.StringIO()):
        file = Path(directory, "model.tflite")
        _convert_graph(graph, model, file)
        editor = ModelEditor(flatbuffer_utils.read_model(str(file)))
    # The converter's tensor names are a third of a small file.
    flatbuffer_utils.strip_strings(editor.model)
    _check_tensor_types(editor, model.metadata.arch)

    subgraph = editor.subgraph
    subgraph.tensors[subgraph.inputs[0]].name = "image"
    layers = [entry for entry in subgraph.operators if editor.get_operator_name(entry) in LAYER_OPERATORS]
    subgraph.outputs = [
        _add_temperature(editor, subgraph.outputs[0], model.metadata.calibration_temperature or 1)
    ]
    if model.metadata.outlier_detector is not None:
        subgraph.outputs.append(_add_detector(editor, layers[-1].inputs[0], model.metadata.outlier_detector))
    return editor


def _convert_graph(graph: fx.GraphModule, model: Model, file: Path) -> None:
    """Run the LiteRT converter on `graph`, the full-integer graph of `model`, and write `file`."""
    import litert_torch
    from litert_torch.quantize import pt2e_quantizer, quant_config

    # Without a static quantization config, the converter silently uses float arithmetic.
    static_config = pt2e_quantizer.get_symmetric_quantization_config(is_per_channel=True)
    quantizer = pt2e_quantizer.PT2EQuantizer().set_global(static_config)
    try:
        converted = litert_torch.convert(
            ChannelsLastInputModule(graph).eval(),
            (model.create_blank_images(1).float(),),
            quant_config=quant_config.QuantConfig(pt2e_quantizer=quantizer),
        )
        converted.export(str(file))
    except Exception as error:  # The converter propagates the exception types of its dependencies.
        raise InputError(f'LiteRT cannot convert "{model.metadata.arch}": {get_first_line(error)}') from None


def _check_tensor_types(editor: ModelEditor, arch: str) -> None:
    """Raise `InputError` unless the input and the output are int8, and warn if any tensor is float32."""
    subgraph = editor.subgraph
    float_tensors = {
        index for index, tensor in enumerate(subgraph.tensors) if tensor.type == schema.TensorType.FLOAT32
    }
    if float_tensors.intersection([*subgraph.inputs, *subgraph.outputs]):
        raise InputError(f'LiteRT cannot convert "{arch}": its input or its output stays float32.')
    if float_tensors:
        log_warning(
            f"LiteRT has no int8 kernel for some operators of this network: {len(float_tensors)} tensors "
            "are float32."
        )


def _add_temperature(editor: ModelEditor, logits: int, temperature: float) -> int:
    """Divide `logits` by `temperature`. Only their scale changes, so this adds no rounding error."""
    scale, zero_point = editor.get_qparams(logits)
    factor = editor.add_constant("1/temperature", np.ones(1, np.int8), scales=1 / temperature)
    output = editor.add_activation("logits", editor.get_shape(logits), (scale / temperature, zero_point))
    return editor.add_operator("MUL", operators.INT8_VERSION, [logits, factor], output, schema.MulOptionsT())


def _add_detector(editor: ModelEditor, head_input: int, detector: OutlierDetector) -> int:
    """Add the outlier score of the tensor `head_input`, which is pooled first if it is a feature map."""
    scale, zero_point = editor.get_qparams(head_input)
    shape = editor.get_shape(head_input)
    features = Activation(1, 1, shape[-1], scale, zero_point - operators.INT8_MIN)
    if len(shape) == 4:
        pooled = operators.add_activation(editor, "features", features)
        operators.add_spatial_mean(editor, "features", head_input, pooled)
    else:
        pooled = operators.add_reshape(editor, "features", head_input, [1, 1, 1, features.channels])
    head = Head(features, detector.weight, detector.scale, detector.bias)
    return operators.add_outlier_score(editor, head, pooled)
