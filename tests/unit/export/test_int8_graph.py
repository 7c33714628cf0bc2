"""Parsing int8 ONNX graphs, and the integer arithmetic and memory plan of the C code."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from int8_networks import TINY_MODEL_FILE, NetworkBuilder, create_random_images, create_random_model

from plantcompress.errors import InputError
from plantcompress.export.c import fixed_point, writer
from plantcompress.export.c.footprint import compute_footprint
from plantcompress.export.c.schedule import plan_schedule
from plantcompress.export.c.simulation import Simulation
from plantcompress.export.int8_graph import UnsupportedLayerError, parse_int8_graph
from plantcompress.inference.onnxruntime_session import OnnxRuntimeSession


def create_builder() -> NetworkBuilder:
    builder = NetworkBuilder(seed=0, image_size=8)
    builder.add_convolution(4)
    return builder


@pytest.mark.parametrize("seed", range(30))
def test_simulation_matches_onnxruntime(seed):
    model = create_random_model(seed)
    graph = parse_int8_graph(model)
    images = create_random_images(graph.image.width)

    outputs = Simulation(graph).compute_outputs(images)

    expected = OnnxRuntimeSession(model.SerializeToString()).compute_outputs(images)
    # The head's rows have unit norm, so this allows about two quantization steps in the features.
    tolerance = 2 * graph.head.input.scale
    np.testing.assert_allclose(outputs.logits, expected.logits, atol=tolerance)
    np.testing.assert_allclose(outputs.outlier_scores, expected.outlier_scores, atol=tolerance)


def test_simulation_of_a_trained_model_has_the_logits_of_onnxruntime():
    images = create_random_images(128, count=7)

    logits = Simulation(parse_int8_graph(onnx.load(TINY_MODEL_FILE))).compute_outputs(images).logits

    errors = np.abs(logits - OnnxRuntimeSession(TINY_MODEL_FILE).compute_logits(images)).max(axis=1)
    assert np.median(errors) < 1e-4


@pytest.mark.parametrize("op_type", ["Sigmoid", "HardSwish"])
def test_unsupported_operator_is_named(op_type):
    builder = create_builder()
    builder.quantize_output(builder.add_node(op_type, builder.output.name), 8, 4, 0.01, 0)

    with pytest.raises(UnsupportedLayerError, match=op_type):
        parse_int8_graph(builder.build_model(["a", "b"]))


@pytest.mark.parametrize(("name", "value"), [("dilations", [2, 2]), ("auto_pad", "SAME_UPPER")])
def test_unsupported_convolution_attribute_is_refused(name, value):
    model = create_builder().build_model(["a", "b"])
    convolution = next(node for node in model.graph.node if node.op_type == "Conv")
    convolution.attribute.append(onnx.helper.make_attribute(name, value))

    with pytest.raises(UnsupportedLayerError, match="Conv"):
        parse_int8_graph(model)


def test_pooling_inside_the_network_cannot_stream():
    builder = create_builder()
    builder.add_global_pool()
    builder.add_convolution(4, kernel_size=1)

    with pytest.raises(UnsupportedLayerError, match="GlobalAveragePool"):
        compute_footprint(parse_int8_graph(builder.build_model(["a", "b"])))


def test_model_beyond_the_flash_limit_is_refused(monkeypatch):
    monkeypatch.setattr(writer, "MAX_FLASH_BYTES", 1000)

    with pytest.raises(InputError, match="1,000"):
        writer.render_c_files(parse_int8_graph(create_random_model(0)))


@pytest.mark.parametrize("largest_factor", [0.01, 0.5, 3, 1000])
def test_requantization_of_extreme_scales_is_accurate_and_fits_int32(largest_factor):
    (layer, _) = parse_int8_graph(create_builder().build_model(["a", "b"])).layers
    # The first channel is dead: its bias alone gives an output of 100.
    factors = np.array([1e-7, 0.003, 0.01, largest_factor])
    weight_scales = (factors * layer.output.scale / layer.input.scale).astype(np.float32)
    layer = replace(layer, weight_scales=weight_scales, bias=np.full(4, 100 * layer.output.scale, np.float32))
    patches = np.random.default_rng(0).integers(0, 256, (500, 27))

    weights, requantization = fixed_point.convert_convolution(layer)

    accumulators = patches @ weights.reshape(4, -1).T * requantization.gain + requantization.biases
    assert np.abs(accumulators).max() <= fixed_point.INT32_MAX
    assert requantization.multipliers.max() <= fixed_point.INT32_MAX
    outputs = accumulators * requantization.multipliers / 2**32
    exact_sums = (patches - layer.input.zero_point) @ layer.weights.reshape(4, -1).T + layer.quantize_bias()
    np.testing.assert_allclose(outputs.clip(0, 255), (exact_sums * factors).clip(0, 255), atol=0.3)


def test_buffers_hold_only_the_rows_that_are_still_needed():
    builder = create_builder()
    shortcut = builder.output
    builder.add_convolution(8, kernel_size=1)
    builder.add_convolution(None)
    builder.add_convolution(4, kernel_size=1)
    builder.add_shortcut(shortcut)

    schedule = plan_schedule(parse_int8_graph(builder.build_model(["a", "b"])))

    buffers = list(schedule.buffers.values())
    assert [buffer.row_capacity for buffer in buffers] == [3, 2, 3, 1, 1, 1, 1]
    assert schedule.arena_bytes < sum(buffer.size_bytes for buffer in buffers)
