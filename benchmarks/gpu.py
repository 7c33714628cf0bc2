"""Run tests/gpu, then compare training throughput with a plain PyTorch loop, in under eight minutes.

    python benchmarks/gpu.py           # on a CUDA device
    python benchmarks/gpu.py --smoke   # briefly on a CPU, to check the script

Both loops fine-tune `leafnet2-s` on synthetic JPEG files, with the same batch size and precision, for a fixed
time after a warmup. plantcompress runs with its defaults, so it uses progressive resizing, and its time
includes validation. Decoding, which it does once, is reported apart. The plain loop decodes and augments in
`DataLoader` workers, and uses fused AdamW.

The script needs no network and uses no syntax newer than Python 3.12.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from stage_configs import resolve_stage_config
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, RandomSampler
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from plantcompress.data.dataset import Dataset
from plantcompress.data.dataset_loading import open_dataset
from plantcompress.data.synthetic import write_synthetic_dataset
from plantcompress.models.builder import create_model
from plantcompress.models.model import Model
from plantcompress.recipe.config import TrainConfig
from plantcompress.recipe.schema import DataSpec
from plantcompress.reporting.markdown import render_table
from plantcompress.training.device import create_device_context, is_cuda_usable
from plantcompress.training.trainer import Trainer

ARCH = "leafnet2-s"
TEST_DIRECTORY = Path(__file__).parents[1] / "tests" / "gpu"
TEST_TIMEOUT_SECONDS = 240
WARMUP_FRACTION = 0.25
MAX_WORKER_COUNT = 8
# More than any measurement completes, so that the time ends it.
MAX_EPOCHS = 100_000
MAX_SAMPLE_COUNT = 10**9


@dataclass(frozen=True, kw_only=True)
class Workload:
    device: str
    images_per_class: int
    image_size: int
    batch_sizes: tuple[int, ...]
    seconds: float
    """The duration of each measurement."""


GPU_WORKLOAD = Workload(
    device="cuda", images_per_class=1000, image_size=128, batch_sizes=(32, 256), seconds=15
)
SMOKE_WORKLOAD = Workload(device="cpu", images_per_class=30, image_size=48, batch_sizes=(16,), seconds=1)

type TrainingLoop = Callable[[Model, float], None]
"""Trains a model for a number of seconds."""


def run_tests(device: str) -> bool:
    """Return whether tests/gpu passes on `device` within `TEST_TIMEOUT_SECONDS`."""
    # With -P, the tests import the same package as this script, and not that of the working directory.
    command = [
        sys.executable,
        "-P",
        "-m",
        "pytest",
        str(TEST_DIRECTORY),
        f"--confcutdir={TEST_DIRECTORY}",
        "-rs",
    ]
    environment = os.environ | {"PLANTCOMPRESS_TEST_DEVICE": device}
    try:
        return subprocess.run(command, env=environment, timeout=TEST_TIMEOUT_SECONDS).returncode == 0
    except subprocess.TimeoutExpired:
        print(f"The tests exceeded the timeout of {TEST_TIMEOUT_SECONDS} s.")
        return False


def train_with_plantcompress(
    model: Model, seconds: float, dataset: Dataset, device: str, batch_size: int
) -> None:
    values = {"arch": ARCH, "device": device, "batch_size": batch_size, "epochs": MAX_EPOCHS}
    config = resolve_stage_config([{"train": values}], TrainConfig, len(dataset.split_indices["train"]))
    with tempfile.TemporaryDirectory() as directory:
        training_config = replace(config.training, max_seconds=seconds)
        trainer = Trainer(ARCH, training_config, dataset, Path(directory, "checkpoint"))
        trainer.train(model, config.freeze, has_new_head=True)


def create_plain_loop(image_directory: Path, workload: Workload, batch_size: int) -> TrainingLoop:
    """Return a conventional loop. Its calls share one `DataLoader`, so that only the first starts workers."""
    device_context = create_device_context(workload.device)
    device = device_context.device
    transform = v2.Compose(
        [
            v2.ToImage(),
            v2.RandomResizedCrop(workload.image_size, scale=(0.4, 1)),
            v2.RandomHorizontalFlip(),
            v2.ColorJitter(brightness=0.2, contrast=0.2),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize(mean=[0.5] * 3, std=[0.25] * 3),
        ]
    )
    images = ImageFolder(image_directory, transform)
    loader = DataLoader(
        images,
        batch_size,
        sampler=RandomSampler(images, replacement=True, num_samples=MAX_SAMPLE_COUNT),
        num_workers=0 if device_context.is_cpu else min(MAX_WORKER_COUNT, os.cpu_count() or 1),
        pin_memory=not device_context.is_cpu,
    )
    batches = iter(loader)

    def train_model(model: Model, seconds: float) -> None:
        network = model.network.to(device).train()
        optimizer = torch.optim.AdamW(network.parameters(), lr=2e-3, fused=True)
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            inputs, labels = next(batches)
            with device_context.autocast():
                logits = network(inputs.to(device, non_blocking=True))
                loss = functional.cross_entropy(logits, labels.to(device, non_blocking=True))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        network.cpu()  # Waits for the device.

    return train_model


def measure_throughput(train_model: TrainingLoop, classes: list[str], workload: Workload) -> float:
    """Return the training images per second of `train_model`, after a warmup."""
    model = create_model(ARCH, classes, workload.image_size, pretrained=True)
    train_model(model, WARMUP_FRACTION * workload.seconds)
    batch_sizes = []

    def record_batch_size(_network: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if torch.is_grad_enabled():
            batch_sizes.append(len(inputs[0]))

    start_time = time.monotonic()
    with model.network.register_forward_pre_hook(record_batch_size):
        train_model(model, workload.seconds)
    return sum(batch_sizes) / (time.monotonic() - start_time)


def compare_throughput(workload: Workload, work_directory: Path) -> None:
    """Print the throughput of both loops at each batch size."""
    image_directory = work_directory / "images"
    write_synthetic_dataset(image_directory, workload.images_per_class)
    start_time = time.monotonic()
    dataset = open_dataset(DataSpec(path=str(image_directory)), workload.image_size)
    image_count = len(dataset.get_train_images())
    decoding_seconds = time.monotonic() - start_time
    print(f"Opened the dataset, with {image_count:,} training images, in {decoding_seconds:.1f} s.")

    rows = []
    for batch_size in workload.batch_sizes:
        plain_rate = measure_throughput(
            create_plain_loop(image_directory, workload, batch_size), dataset.classes, workload
        )
        train_model = partial(
            train_with_plantcompress, dataset=dataset, device=workload.device, batch_size=batch_size
        )
        rate = measure_throughput(train_model, dataset.classes, workload)
        rows.append([str(batch_size), f"{plain_rate:,.0f}", f"{rate:,.0f}", f"{rate / plain_rate:.1f}x"])
    print(render_table(["Batch size", "Plain PyTorch, images/s", "plantcompress, images/s", "Ratio"], rows))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--smoke", action="store_true", help="Run a small workload on the CPU.")
    args = parser.parse_args()
    if not args.smoke and not is_cuda_usable():
        parser.error("no usable CUDA device; --smoke runs on the CPU")
    workload = SMOKE_WORKLOAD if args.smoke else GPU_WORKLOAD
    device_name = "CPU" if args.smoke else torch.cuda.get_device_name()
    print(f"{device_name}, torch {torch.__version__}, Python {sys.version.split()[0]}", flush=True)

    have_tests_passed = run_tests(workload.device)
    with tempfile.TemporaryDirectory() as directory:
        os.environ["PLANTCOMPRESS_CACHE"] = str(Path(directory, "cache"))
        compare_throughput(workload, Path(directory))
    sys.exit(0 if have_tests_passed else 1)


if __name__ == "__main__":
    main()
