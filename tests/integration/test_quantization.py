"""Quantization and ONNX export of a small member of every architecture family, with random weights."""

import platform
import re
import shutil
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import cloudpickle
import numpy as np
import onnx
import onnxruntime
import pytest
import timm
import torch
from helpers import create_test_image

from plantcompress.errors import InputError
from plantcompress.evaluation.onnx_profile import profile_onnx_model
from plantcompress.export import onnx_size
from plantcompress.export.onnx_export import export_onnx
from plantcompress.inference.onnxruntime_session import OnnxRuntimeSession
from plantcompress.models.builder import create_model
from plantcompress.models.complexity import count_gflops
from plantcompress.models.model import count_parameters
from plantcompress.models.serialization import load_model, save_model
from plantcompress.pruning.pruner import StructuredPruner
from plantcompress.quantization.mixed_precision import MixedPrecisionPlanner
from plantcompress.quantization.quantizer import FakeQuantizedModule
from plantcompress.quantization.state import load_activation_qparams
from plantcompress.recipe.config import PruneConfig
from plantcompress.stages.footprint import estimate_footprint

SMALL_VIT_OVERRIDES = {"depth": 1, "embed_dim": 128, "num_heads": 4}
# The arguments of `timm.create_model` that reduce each architecture's size.
ARCHITECTURE_OVERRIDES = {
    "leafnet": {},
    "diseasedcnn-lite": {},
    "resnet18": {"layers": (1, 1, 1, 1), "channels": (32, 64, 64, 128)},
    "mobilenetv2_035": {},
    "mobilenetv3_small_050": {},
    "mobilenetv4_conv_small_035": {},
    "test_efficientnet": {},
    "convnext_atto": {"depths": (1, 1, 1, 1), "conv_mlp": False},
    "vit_small_patch16_224": SMALL_VIT_OVERRIDES,
    "vit_small_patch14_dinov2": SMALL_VIT_OVERRIDES,
    "vit_small_plus_patch16_dinov3": SMALL_VIT_OVERRIDES,
}
IMAGE_SIZE = 64
IMAGES = np.stack([create_test_image(seed, IMAGE_SIZE) for seed in range(32)])
CLASSES = list("abcde")
FLOAT32_BYTES = 4


@pytest.fixture(autouse=True)
def small_timm_models(monkeypatch):
    create_timm_model = timm.create_model

    def create_small_model(arch, **arguments):
        return create_timm_model(arch, **arguments, **ARCHITECTURE_OVERRIDES[arch])

    monkeypatch.setattr(timm, "create_model", create_small_model)


@torch.no_grad()
def create_perturbed_model(arch):
    """Return a random model whose logits depend on the image and on every layer, as a trained one's do."""
    torch.manual_seed(0)
    model = create_model(arch, CLASSES, IMAGE_SIZE)
    for parameter in model.network.parameters():
        if parameter.dim() == 1:
            parameter += 0.2 * torch.rand_like(parameter)
        else:
            parameter += 0.02 * torch.randn_like(parameter)
    # With a momentum of 1, one forward pass sets the batch norm statistics to those of `IMAGES`.
    for module in model.network.modules():
        module.momentum = 1.0
    model.network.train()(model.normalize_images(IMAGES))
    model.network.eval()
    return model


@torch.no_grad()
def compute_float_logits(model, images=IMAGES):
    return model.network(model.normalize_images(images)).numpy()


def prune_model(model, ratio, importance="taylor", scope="layer"):
    config = PruneConfig(
        target="onnxruntime",
        max_ram=None,
        max_drop=None,
        image_size=IMAGE_SIZE,
        scoring="auto",
        seed=0,
        device="cpu",
        ratio=ratio,
        max_gflops=None,
        max_params=None,
        max_size=None,
        importance=importance,
        scope=scope,
        steps=1,
        round_to=None,
        training=None,  # The pruner does not train.
    )
    labels = torch.arange(len(IMAGES)) % len(CLASSES)
    return StructuredPruner(model, config, [(model.normalize_images(IMAGES), labels)]).prune_to_ratio(ratio)


def create_planner(model, method="auto", images=IMAGES):
    return MixedPrecisionPlanner(model, method, [model.normalize_images(images).contiguous()])


def quantize_with_first_plan(model):
    planner = create_planner(model)
    return planner.quantize_model(planner.graph, planner.list_precision_plans()[0])


def serialize_onnx(model):
    return export_onnx(model).SerializeToString()


def count_runtime_operators(content, directory):
    """Count the operators, by type, in the graph that ONNX Runtime runs after its optimizations."""
    optimized_file = directory / "optimized.onnx"
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(optimized_file)
    options.log_severity_level = 3
    onnxruntime.InferenceSession(content, options)
    return Counter(node.op_type for node in onnx.load(optimized_file).graph.node)


def compute_logit_correlation(content, float_model):
    """Return the Pearson correlation between the logits of the ONNX `content` and of `float_model`."""
    onnx_logits = OnnxRuntimeSession(content).compute_logits(IMAGES)
    return np.corrcoef(onnx_logits.ravel(), compute_float_logits(float_model).ravel())[0, 1]


@pytest.mark.parametrize("arch", ARCHITECTURE_OVERRIDES)
def test_architecture_can_be_pruned_reloaded_pruned_again_and_quantized(arch, tmp_path):
    original = create_perturbed_model(arch)
    pruned = prune_model(original, ratio=0.25)
    assert count_parameters(pruned) < 0.9 * count_parameters(original)
    if "vit" in arch:
        assert pruned.network.blocks[0].attn.num_heads == 3

    save_model(pruned, tmp_path)
    reloaded = load_model(tmp_path)
    assert np.array_equal(compute_float_logits(reloaded), compute_float_logits(pruned))
    pruned_twice = prune_model(reloaded, ratio=0.3, importance="magnitude", scope="global")
    assert count_gflops(pruned_twice) < count_gflops(pruned)

    content = serialize_onnx(quantize_with_first_plan(reloaded))
    assert compute_logit_correlation(content, pruned) > 0.97
    assert len(content) < 0.4 * FLOAT32_BYTES * count_parameters(pruned)
    cost = profile_onnx_model(content)
    assert cost.gflops == pytest.approx(count_gflops(pruned), rel=0.001)

    operator_counts = count_runtime_operators(content, tmp_path)
    if "vit" in arch or "convnext" in arch:
        assert operator_counts["MatMulIntegerToFloat"] >= 4
        assert operator_counts["DequantizeLinear"] == 0
    elif "v3" in arch or "efficientnet" in arch:
        assert operator_counts["QuantizeLinear"] == 0
        assert operator_counts["DequantizeLinear"] == 0
        assert operator_counts["Cast"] == 1
    else:
        assert operator_counts["QLinearConv"] > 0
        assert operator_counts["Conv"] == 0
        assert operator_counts["FusedConv"] == 0
        assert operator_counts["DequantizeLinear"] == 1
        assert estimate_footprint(pruned, "onnxruntime").ram_bytes == cost.peak_activation_bytes


def test_quantization_is_deterministic_and_preserved_by_serialization(tmp_path):
    save_model(quantize_with_first_plan(create_perturbed_model("leafnet")), tmp_path)
    requantized = quantize_with_first_plan(create_perturbed_model("leafnet"))
    assert serialize_onnx(load_model(tmp_path)) == serialize_onnx(requantized)


@pytest.mark.parametrize(("arch", "method"), [("test_efficientnet", "ptq"), ("convnext_atto", "auto")])
def test_stored_qparams_match_their_tensors_under_any_node_numbering(arch, method):
    model = create_perturbed_model(arch)
    planner = create_planner(model, method, IMAGES[:4])
    expected_qparams = planner.calibration.activation_qparams
    operators = [re.sub(r"_\d+$", "", name) for name in expected_qparams]
    for seed in range(5):
        numbers = np.random.default_rng(seed).integers(1, 40, len(operators)).cumsum()
        keys = [f"grid/{operator}_{number}" for operator, number in zip(operators, numbers, strict=True)]
        state = dict(sorted(zip(keys, expected_qparams.values(), strict=True)))
        loaded_qparams = load_activation_qparams(planner.graph, replace(model, quantization_state=state))
        assert loaded_qparams.keys() == expected_qparams.keys()
        assert all(loaded_qparams[name] is expected_qparams[name] for name in expected_qparams)

    del state[keys[0]]
    with pytest.raises(InputError, match=arch):
        load_activation_qparams(planner.graph, replace(model, quantization_state=state))


def test_int4_weights_save_the_estimated_bytes_and_use_the_int8_kernels(tmp_path):
    model = create_perturbed_model("leafnet")
    planner = create_planner(model)
    plan = planner.list_precision_plans()[0]
    savings = planner.estimate_int4_savings(plan)
    save_model(planner.quantize_model(planner.graph, plan, int4_layers=list(savings)), tmp_path)

    int8_content = serialize_onnx(planner.quantize_model(planner.graph, plan))
    int4_content = serialize_onnx(load_model(tmp_path))

    assert len(int4_content) <= len(int8_content) - sum(savings.values()) < 0.7 * len(int8_content)
    assert count_runtime_operators(int4_content, tmp_path) == count_runtime_operators(int8_content, tmp_path)
    assert compute_logit_correlation(int4_content, model) > 0.8
    assert [onnx.load_from_string(content).ir_version for content in (int8_content, int4_content)] == [9, 10]
    file_fields = {"size_bytes", "sha256"}
    int8_cost = profile_onnx_model(int8_content).model_dump(exclude=file_fields)
    int4_cost = profile_onnx_model(int4_content).model_dump(exclude=file_fields)
    assert int4_cost == int8_cost


def test_bias_of_a_channel_with_near_zero_weights_does_not_overflow_int32():
    model = create_perturbed_model("leafnet")
    batch_norm = model.network[7][1]
    batch_norm.weight.data[:96] = 1e-9
    batch_norm.bias.data[:96] = 1.0
    assert compute_logit_correlation(serialize_onnx(quantize_with_first_plan(model)), model) > 0.99


def test_dense_int8_weights_cannot_saturate_a_16_bit_accumulator(run_directory):
    graph = onnx.load(run_directory / "models/int8/model.onnx").graph
    initializers = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    weights = [
        initializers[node.input[0]]
        for node in graph.node
        if node.op_type == "DequantizeLinear" and node.input[0] in initializers
    ]
    max_dense_weight = max(int(np.abs(weight).max()) for weight in weights if weight.shape[1] > 1)
    assert max_dense_weight == 64
    assert 2 * 255 * max_dense_weight <= np.iinfo(np.int16).max


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs qemu-user"
)
def test_emulated_cpu_without_vnni_computes_the_same_logits(run_directory, tmp_path):
    images = IMAGES[:8, :32, :32]
    np.save(tmp_path / "images.npy", images)
    script = (
        "import sys, numpy, onnxruntime; session = onnxruntime.InferenceSession(sys.argv[1]);"
        "numpy.save('logits.npy', session.run(None, {'image': numpy.load('images.npy')})[0])"
    )
    model_file = run_directory / "models/int8/model.onnx"
    command = ["qemu-x86_64", "-cpu", "Haswell", sys.executable, "-c", script, model_file]
    subprocess.run(command, cwd=tmp_path, check=True)
    native_logits = OnnxRuntimeSession(model_file).compute_logits(images)
    assert np.allclose(np.load(tmp_path / "logits.npy"), native_logits, atol=1e-4)


def test_fake_quantized_module_can_be_pickled_for_another_rank(run_directory):
    network = FakeQuantizedModule(load_model(run_directory / "models/int8"))
    unpickled_network = cloudpickle.loads(cloudpickle.dumps(network))
    images = torch.randn(2, 3, 32, 32)
    assert torch.equal(unpickled_network(images), network(images))


@pytest.mark.parametrize(
    ("size_fraction", "tolerance"), [(0.7, 0.002), (0.35, 0.05)], ids=["float16", "int8"]
)
def test_model_over_the_protobuf_limit_is_stored_at_lower_precision(monkeypatch, size_fraction, tolerance):
    torch.manual_seed(0)
    model = create_model("leafnet", list("abc"), image_size=32)
    images = np.random.default_rng(0).integers(0, 256, (4, 32, 32, 3), np.uint8)
    max_bytes = size_fraction * FLOAT32_BYTES * count_parameters(model)
    monkeypatch.setattr(onnx_size, "MAX_INITIALIZER_BYTES", max_bytes)

    content = serialize_onnx(model)

    assert len(content) < max_bytes + 5000
    expected_logits = compute_float_logits(model, images)
    max_error = np.abs(OnnxRuntimeSession(content).compute_logits(images) - expected_logits).max()
    assert max_error < tolerance * np.abs(expected_logits).max()
