"""LeafNet, a small CNN designed for int8 inference.

Every operation has an int8 kernel in ONNX Runtime, and every channel count is a multiple of 16. Dense
convolutions downsample by 8 while channels are few; depthwise separable convolutions do the wide layers.
"""

from torch import Tensor, nn

from plantcompress.models.registry import BuildConfig

BASE_CHANNELS = (16, 32, 64, 128, 192)
CHANNEL_MULTIPLE = 16


class ResidualBlock(nn.Sequential):
    """A sequence of layers with an identity shortcut."""

    def forward(self, features: Tensor) -> Tensor:
        return features + super().forward(features)


def build_leafnet(config: BuildConfig) -> nn.Module:
    """Build LeafNet. Its layer indices are the keys of saved state dicts, so their order is fixed."""
    channels = [_round_channels(base * config.width) for base in BASE_CHANNELS]
    return nn.Sequential(
        _build_conv_block(3, channels[0], stride=2),
        _build_conv_block(channels[0], channels[1], stride=2),
        _build_conv_block(channels[1], channels[2], stride=2),
        ResidualBlock(*_build_conv_block(channels[2], channels[2])),
        _build_separable_block(channels[2], channels[3], stride=2),
        ResidualBlock(*_build_separable_block(channels[3], channels[3])),
        ResidualBlock(*_build_separable_block(channels[3], channels[3])),
        _build_conv_block(channels[3], channels[4], kernel_size=1),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(channels[4], config.class_count),
    )


def _round_channels(channel_count: float) -> int:
    return CHANNEL_MULTIPLE * max(1, round(channel_count / CHANNEL_MULTIPLE))


def _build_conv_block(
    in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1
) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding=kernel_size // 2, bias=False),
        nn.BatchNorm2d(out_channels),
        nn.ReLU(inplace=True),
    )


def _build_separable_block(in_channels: int, out_channels: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(
            in_channels, in_channels, kernel_size=3, stride=stride, padding=1, groups=in_channels, bias=False
        ),
        nn.BatchNorm2d(in_channels),
        *_build_conv_block(in_channels, out_channels, kernel_size=1),
    )
