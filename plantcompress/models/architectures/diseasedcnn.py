"""The networks of DiseasedCNN-Lite (Smith, Wu and Hasey, 2025).

The paper does not specify the layers of DiseasedCNN-Lite or DeepCNN, so those two are reconstructions.
"""

from itertools import pairwise
from typing import Any

import timm
from torch import Tensor, nn

from plantcompress.models.architectures.timm_networks import get_pretrained_arguments
from plantcompress.models.registry import BuildConfig

ENCODER_TIMM_NAME = "resnet50.a1_in1k"
LITE_BASE_CHANNELS = (16, 32, 48, 64, 82)
DEEPCNN_BASE_CHANNELS = (32, 32, 64, 64, 128)


class DiseasedCNN(nn.Module):
    """A ResNet-50 encoder with the published head. The final softmax is left to the loss function."""

    def __init__(self, class_count: int, **encoder_arguments: Any) -> None:
        super().__init__()
        self.encoder = timm.create_model(
            ENCODER_TIMM_NAME, num_classes=0, global_pool="", **encoder_arguments
        )
        self.head = nn.Sequential(
            nn.Conv2d(2048, 512, kernel_size=3, padding=1),
            nn.ReLU(),
            nn.Conv2d(512, 256, kernel_size=3, padding=1),
            nn.BatchNorm2d(256),
            nn.ReLU(),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(256, 64),
            nn.ReLU(),
            nn.Linear(64, class_count),
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.encoder(images))

    def get_trainable_head(self) -> nn.Module:
        """Return the layers that `find_head` treats as the head."""
        return self.head


def build_diseasedcnn(config: BuildConfig) -> nn.Module:
    return DiseasedCNN(config.class_count, **get_pretrained_arguments(config))


def build_diseasedcnn_lite(config: BuildConfig) -> nn.Module:
    """Build five LeakyReLU convolutions, sized to match the published 390 KB at 38 classes."""
    return _build_sequential_cnn(config, LITE_BASE_CHANNELS, nn.LeakyReLU)


def build_deepcnn(config: BuildConfig) -> nn.Module:
    """Build five ReLU convolutions."""
    return _build_sequential_cnn(config, DEEPCNN_BASE_CHANNELS, nn.ReLU)


def _build_sequential_cnn(
    config: BuildConfig, base_channels: tuple[int, ...], activation_type: type[nn.Module]
) -> nn.Module:
    """Build a CNN that downsamples by stride in its first two blocks and by max pooling in the next two."""
    channels = [round(base * config.width) for base in base_channels]
    layers: list[nn.Module] = []
    for index, (in_channels, out_channels) in enumerate(pairwise([3, *channels])):
        if index in (2, 3):
            layers.append(nn.MaxPool2d(2))
        stride = 2 if index < 2 else 1
        layers += [
            nn.Conv2d(in_channels, out_channels, kernel_size=3, stride=stride, padding=1, bias=False),
            nn.BatchNorm2d(out_channels),
            activation_type(),
        ]
    return nn.Sequential(
        *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels[-1], config.class_count)
    )
