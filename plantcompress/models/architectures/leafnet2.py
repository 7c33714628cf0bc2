"""LeafNet2, inverted-residual networks (Sandler et al. 2018) whose pretrained weights ship in the package.

Every layer is a 1x1 or 3x3 convolution with an optional ReLU, so each has an int8 kernel in every runtime and
reads at most three rows of its input. `models/weights/README.md` is the model card.
"""

from dataclasses import dataclass
from pathlib import Path

from torch import Tensor, nn

from plantcompress.models.architectures.leafnet import ResidualBlock
from plantcompress.models.checkpoints import load_weights
from plantcompress.models.registry import BuildConfig

WEIGHTS_DIRECTORY = Path(__file__).parents[1] / "weights"


@dataclass(frozen=True)
class BlockGroup:
    """Inverted residual blocks with `channels` outputs. The first has stride 2."""

    channels: int
    hidden_channels: tuple[int, ...]
    """The expanded width of each block."""


@dataclass(frozen=True)
class NetworkShape:
    """Dense stride-2 convolutions, then the block groups, then a 1x1 convolution to `feature_channels`."""

    stem_channels: tuple[int, ...]
    groups: tuple[BlockGroup, ...]
    feature_channels: int


SHAPES = {
    "leafnet2-xs": NetworkShape((8, 16), (BlockGroup(24, (32,)), BlockGroup(48, (48, 64, 64))), 96),
    "leafnet2-s": NetworkShape((16, 24), (BlockGroup(32, (48,)), BlockGroup(64, (96, 128, 128, 96))), 160),
    "leafnet2-m": NetworkShape(
        (16, 32), (BlockGroup(48, (96, 128)), BlockGroup(112, (192, 256, 256, 256, 256, 256))), 384
    ),
}


class LeafNet2(nn.Module):
    """A convolutional `encoder`, global average pooling and a linear `head`."""

    def __init__(self, shape: NetworkShape, class_count: int) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        channels = 3
        for stem_channels in shape.stem_channels:
            layers.append(
                nn.Sequential(*_build_convolution(channels, stem_channels, 3, stride=2), nn.ReLU(True))
            )
            channels = stem_channels
        for group in shape.groups:
            for index, hidden_channels in enumerate(group.hidden_channels):
                stride = 2 if index == 0 else 1
                layers.append(_build_inverted_residual(channels, hidden_channels, group.channels, stride))
                channels = group.channels
        layers.append(nn.Sequential(*_build_convolution(channels, shape.feature_channels, 1), nn.ReLU(True)))
        self.encoder = nn.Sequential(*layers)
        self.pool = nn.AdaptiveAvgPool2d(1)
        self.head = nn.Linear(shape.feature_channels, class_count)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.pool(self.encoder(images)).flatten(1))


def build_leafnet2(config: BuildConfig) -> nn.Module:
    """Build the network that `config.entry` names, with the packaged encoder weights if `pretrained`."""
    network = LeafNet2(SHAPES[config.entry.name], config.class_count)
    if config.pretrained:
        load_weights(network, WEIGHTS_DIRECTORY / f"{config.entry.name}.safetensors", new_head="head")
    return network


def _build_convolution(
    in_channels: int, out_channels: int, kernel_size: int, stride: int = 1, groups: int = 1
) -> list[nn.Module]:
    convolution = nn.Conv2d(
        in_channels, out_channels, kernel_size, stride, padding=kernel_size // 2, groups=groups, bias=False
    )
    return [convolution, nn.BatchNorm2d(out_channels)]


def _build_inverted_residual(
    in_channels: int, hidden_channels: int, out_channels: int, stride: int
) -> nn.Sequential:
    layers = [
        *_build_convolution(in_channels, hidden_channels, 1),
        nn.ReLU(inplace=True),
        *_build_convolution(hidden_channels, hidden_channels, 3, stride=stride, groups=hidden_channels),
        nn.ReLU(inplace=True),
        *_build_convolution(hidden_channels, out_channels, 1),
    ]
    has_shortcut = stride == 1 and in_channels == out_channels
    return ResidualBlock(*layers) if has_shortcut else nn.Sequential(*layers)
