"""Measure how many images per second this machine trains or encodes with a given network."""

import time
from collections.abc import Callable

import torch

from plantcompress.inference.session import INFERENCE_BATCH_SIZE
from plantcompress.models.model import Model
from plantcompress.training.device import configure_allocator, create_device_context

TRAINING_BATCH_SIZE = 32
MIN_BENCHMARK_SECONDS = 0.3


def measure_training_throughput(model: Model) -> float:
    """Return the images per second of forward and backward passes. This alters the model's buffers."""
    device_context = create_device_context()
    device_context.move_module(model.network)
    inputs = model.normalize_images(model.create_blank_images(TRAINING_BATCH_SIZE), device_context.device)
    model.network.train()

    def run_step() -> None:
        with device_context.enable_training_kernels():
            loss = model.network(inputs).float().square().mean()
        loss.backward()
        loss.item()  # Reading a value waits for an asynchronous device.

    return TRAINING_BATCH_SIZE / _measure_step_seconds(run_step)


@torch.no_grad()
def measure_inference_throughput(model: Model) -> float:
    """Return the images per second of forward passes on the training device."""
    device_context = create_device_context()
    device_context.move_module(model.network)
    inputs = model.normalize_images(model.create_blank_images(INFERENCE_BATCH_SIZE), device_context.device)

    def run_step() -> None:
        with device_context.autocast():
            model.network(inputs).sum().item()

    return INFERENCE_BATCH_SIZE / _measure_step_seconds(run_step)


def _measure_step_seconds(run_step: Callable[[], None]) -> float:
    configure_allocator()
    run_step()  # Warmup.
    step_count = 0
    start_time = time.perf_counter()
    while time.perf_counter() - start_time < MIN_BENCHMARK_SECONDS:
        run_step()
        step_count += 1
    return (time.perf_counter() - start_time) / step_count
