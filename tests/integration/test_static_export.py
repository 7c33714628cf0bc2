"""The TorchScript exporter, which must give the outputs of the torch network at any batch size."""

import numpy as np
import pytest
import torch
from torch import nn

from plantcompress.export import onnx_export
from plantcompress.export.static_export import convert_static_network
from plantcompress.inference.onnxruntime_session import OnnxRuntimeSession
from plantcompress.models.builder import create_model
from plantcompress.quantization.mixed_precision import MixedPrecisionPlanner
from plantcompress.quantization.quantizer import create_qdq_network

IMAGE_SIZE = 32


class DataDependentHead(nn.Module):
    def forward(self, images):
        means = images.mean(dim=(2, 3))
        return means if means.sum() > 0 else -means


def test_float_and_int8_cnns_need_neither_the_default_exporter_nor_a_second_trace(monkeypatch):
    images = np.random.default_rng(0).integers(0, 256, (5, IMAGE_SIZE, IMAGE_SIZE, 3), dtype=np.uint8)
    model = create_model("leafnet2-xs", ["a", "b", "c"], IMAGE_SIZE, pretrained=True)
    inputs = model.normalize_images(images).contiguous()
    planner = MixedPrecisionPlanner(model, "auto", [inputs])
    int8_model = planner.quantize_model(planner.graph, planner.fastest_plan)
    monkeypatch.delattr(onnx_export, "_convert_to_onnx_ir")
    monkeypatch.delattr(torch.export, "export")

    for candidate, network in [(model, model.network.eval()), (int8_model, create_qdq_network(int8_model))]:
        session = OnnxRuntimeSession(onnx_export.export_onnx(candidate).SerializeToString())
        expected_logits = network(inputs).detach().numpy()
        assert session.compute_logits(images) == pytest.approx(expected_logits, abs=0.02)
    assert int8_model.update(image_size=64).traced_graph is None
    assert int8_model.update(nn.Identity()).traced_graph is None


def test_a_data_dependent_branch_is_not_recorded_as_static():
    model = create_model("leafnet", ["a", "b", "c"], IMAGE_SIZE).update(DataDependentHead())
    assert convert_static_network(model, onnx_export.DEFAULT_OPSET) is None
