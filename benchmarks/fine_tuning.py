"""Measure the conventional alternative to `search`: fine-tune a timm MobileNetV3 in a plain PyTorch loop.

    python benchmarks/fine_tuning.py DATA --seconds 360 --lr 0.0003

It gets the splits of `search` and the decoded images, and all of the time is for training. It has no size
budget. The checkpoint is chosen on the validation split.
"""

import argparse
import copy
import time

import numpy as np
import timm
import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.transforms import v2

from plantcompress.data.dataset import Dataset
from plantcompress.data.dataset_loading import open_dataset
from plantcompress.data.samples import Split
from plantcompress.data.storage import ImageSubset
from plantcompress.models.complexity import FLOAT32_BYTES
from plantcompress.recipe.schema import DataSpec
from plantcompress.reporting.number_formats import format_percent, format_size
from plantcompress.training.device import configure_allocator

ARCH = "mobilenetv3_small_100.lamb_in1k"
IMAGE_SIZE = 128
BATCH_SIZE = 32
WARMUP_FRACTION = 0.05
LABEL_SMOOTHING = 0.1
VALIDATION_COUNT = 5

AUGMENTATION = v2.Compose([v2.RandomResizedCrop(IMAGE_SIZE, scale=(0.4, 1)), v2.RandomHorizontalFlip()])
NORMALIZATION = v2.Compose(
    [
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD),
    ]
)


def read_pixels(images: ImageSubset) -> Tensor:
    """Return uint8 [image count, 3, height, width]."""
    return torch.from_numpy(images.read_images(slice(None))).permute(0, 3, 1, 2)


@torch.no_grad()
def measure_accuracy(network: nn.Module, dataset: Dataset, split: Split) -> float:
    images = dataset.get_eval_images(split, IMAGE_SIZE)
    network.eval()
    logits = torch.cat([network(NORMALIZATION(batch)) for batch in read_pixels(images).split(BATCH_SIZE)])
    return float((logits.argmax(1).numpy() == images.labels).mean())


def compute_learning_rate(max_lr: float, progress: float) -> float:
    """Return a linear warmup and a cosine decay, at the fraction `progress` of the time."""
    return float(max_lr * min(progress / WARMUP_FRACTION, (1 + np.cos(np.pi * progress)) / 2))


def train_network(network: nn.Module, dataset: Dataset, seconds: float, max_lr: float) -> nn.Module:
    """Train for `seconds` of CPU time, and return the checkpoint with the best validation accuracy."""
    images = dataset.get_train_images()
    pixels = read_pixels(images)
    labels = torch.from_numpy(images.labels)
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.05, fused=True)
    elapsed_seconds = 0.0
    checkpoints = []
    for end_seconds in np.linspace(0, seconds, VALIDATION_COUNT + 1)[1:]:
        network.train()
        while elapsed_seconds < end_seconds:
            start_time = time.process_time()
            indices = torch.randperm(len(pixels))[:BATCH_SIZE]
            inputs = NORMALIZATION(torch.stack([AUGMENTATION(image) for image in pixels[indices]]))
            logits = network(inputs.to(memory_format=torch.channels_last))
            functional.cross_entropy(logits, labels[indices], label_smoothing=LABEL_SMOOTHING).backward()
            optimizer.param_groups[0]["lr"] = compute_learning_rate(max_lr, elapsed_seconds / seconds)
            optimizer.step()
            optimizer.zero_grad()
            elapsed_seconds += time.process_time() - start_time
        checkpoints.append(copy.deepcopy(network))
    return max(checkpoints, key=lambda checkpoint: measure_accuracy(checkpoint, dataset, "val"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="The dataset.")
    parser.add_argument("--seconds", type=float, required=True, help="CPU time, summed over all cores.")
    parser.add_argument("--lr", type=float, required=True, help="The peak learning rate of AdamW.")
    args = parser.parse_args()
    configure_allocator()
    torch.manual_seed(0)

    dataset = open_dataset(DataSpec(path=args.data), IMAGE_SIZE)
    network = timm.create_model(ARCH, pretrained=True, num_classes=len(dataset.classes))
    network = train_network(network.to(memory_format=torch.channels_last), dataset, args.seconds, args.lr)
    size_bytes = FLOAT32_BYTES * sum(parameter.numel() for parameter in network.parameters())
    print(f"Val {format_percent(measure_accuracy(network, dataset, 'val'))}")
    print(f"Test {format_percent(measure_accuracy(network, dataset, 'test'))}")
    print(f"Weights {format_size(size_bytes)}")


if __name__ == "__main__":
    main()
