"""The compute cost of an architecture and the throughput of this machine, for estimating training time."""

import time
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from plantcompress.models.builder import create_model, validate_forward_pass
from plantcompress.models.complexity import count_gflops, estimate_int8_bytes
from plantcompress.models.model import Model, count_parameters
from plantcompress.training.device import create_device_context
from plantcompress.training.int8_encoder import should_use_int8
from plantcompress.training.step_benchmark import measure_inference_throughput

# Normalizing, activating and re-reading one output value of a layer takes a CPU as long as this many FLOPs of
# a large matrix product. Fitted to leafnet, two MobileNets and ResNet-50.
FLOPS_PER_ACTIVATION = 240
MATMUL_THROUGHPUT_FRACTION = 0.75
CPU_MATRIX_SIZE = 768
GPU_MATRIX_SIZE = 4096
BENCHMARK_SECONDS = 0.3
# Measured for DINOv2-S on a CPU without VNNI. ResNet-50 and other CPUs gain more.
INT8_SPEEDUP = 1.6
INT8_SETUP_SECONDS_PER_PARAMETER = 3e-7


@dataclass(frozen=True, kw_only=True)
class EncodingSpeed:
    """The speed of a `FeatureCache`. Its views share `setup_seconds`."""

    images_per_second: float
    setup_seconds: float


def estimate_encoding_speed(model: Model, image_count: int) -> EncodingSpeed:
    """Predict the speed of a `FeatureCache` of `model` on `image_count` images, from a benchmark in torch."""
    images_per_second = measure_inference_throughput(model)
    if not should_use_int8(model, image_count, create_device_context()):
        return EncodingSpeed(images_per_second=images_per_second, setup_seconds=0)
    return EncodingSpeed(
        images_per_second=INT8_SPEEDUP * images_per_second,
        setup_seconds=INT8_SETUP_SECONDS_PER_PARAMETER * count_parameters(model),
    )


def profile_architecture(
    arch: str, width: float | None, image_size: int, classes: list[str]
) -> dict[str, float]:
    """Count the size and the per-image cost of an architecture.

    `effective_gflops` adds the memory traffic of activations to `gflops`, and `feature_count` is the input
    size of the last layer. The network is built on the meta device, so no weights are allocated.
    """
    input_counts: list[int] = []
    output_counts: list[int] = []

    def record_sizes(_layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        input_counts.append(inputs[0].numel())
        output_counts.append(output.numel())

    with torch.device("meta"):
        model = create_model(arch, classes, image_size, width)
        validate_forward_pass(model)
    for layer in model.network.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            layer.register_forward_hook(record_sizes)
    gflops = count_gflops(model)  # Its forward pass on one image also runs the hooks.
    return {
        "parameter_count": count_parameters(model),
        "gflops": gflops,
        "int8_bytes": estimate_int8_bytes(model),
        "effective_gflops": gflops + FLOPS_PER_ACTIVATION * sum(output_counts) / 1e9,
        "feature_count": input_counts[-1],
        "image_size": image_size,
    }


def measure_gflops_per_second(device: str = "auto") -> float:
    """Estimate the throughput of `device` ("auto" or "cpu") from a short matrix-product benchmark."""
    device_context = create_device_context(device)
    matrix_size = CPU_MATRIX_SIZE if device_context.is_cpu else GPU_MATRIX_SIZE
    dtype = torch.bfloat16 if device_context.use_bfloat16 else torch.float32
    matrix = torch.ones(matrix_size, matrix_size, device=device_context.device, dtype=dtype)

    def multiply_matrices() -> None:
        (matrix @ matrix)[0, 0].item()  # Reading a value waits for an asynchronous device.

    multiply_matrices()  # Warmup.
    flop_count = 0
    elapsed_seconds = 0.0
    start_time = time.perf_counter()
    while elapsed_seconds < BENCHMARK_SECONDS:
        multiply_matrices()
        flop_count += 2 * matrix_size**3
        elapsed_seconds = time.perf_counter() - start_time
    return MATMUL_THROUGHPUT_FRACTION * flop_count / 1e9 / elapsed_seconds
