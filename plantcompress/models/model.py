"""A network with the metadata that defines its inputs and outputs."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, fx, nn

from plantcompress.formats.calibration import Calibration
from plantcompress.formats.model_metadata import ModelMetadata
from plantcompress.images import ImageArray


@dataclass(frozen=True)
class Model:
    """What every stage produces."""

    network: nn.Module
    """Maps normalized float images to logits. A quantized model keeps its float network here."""
    metadata: ModelMetadata
    quantization_state: dict[str, Tensor] = field(default_factory=dict)
    """Quantization parameters, and any weights from QAT, that the quantizer applies to `network`."""
    traced_graph: fx.GraphModule | None = None
    """The trace of `network` from which `quantization_state` was computed. It saves tracing again."""

    def update(self, network: nn.Module | None = None, **metadata: Any) -> Model:
        """Return a copy with `network` and the given metadata fields replaced."""
        is_trace_valid = network is None and "image_size" not in metadata
        return replace(
            self,
            network=self.network if network is None else network,
            metadata=self.metadata.model_copy(update=metadata),
            traced_graph=self.traced_graph if is_trace_valid else None,
        )

    def to_float(self) -> Model:
        """Return a copy that shares the network and has no quantization and no calibration."""
        return Model(self.network, self.metadata).update(
            layer_modes=None, int4_layers=[], **vars(Calibration())
        )

    def compute_normalization_constants(self) -> tuple[Tensor, Tensor]:
        """Return `shift` and `scale`, each float32 [3]: the network's input is `(pixel - shift) * scale`."""
        shift = 255 * torch.tensor(self.metadata.mean)
        scale = 1 / (255 * torch.tensor(self.metadata.std))
        return shift, scale

    def normalize_images(self, images: ImageArray | Tensor, device: torch.device | None = None) -> Tensor:
        """Convert uint8 [batch, height, width, 3] to channels-last float32 [batch, 3, height, width]."""
        pixels = move_to_device(torch.as_tensor(images), device)
        shift, scale = self.compute_normalization_constants()
        # Broadcasting over a whole pixel row vectorizes; broadcasting over three channels does not.
        width = pixels.shape[2]
        row_shift = move_to_device(shift.repeat(width), pixels.device)
        row_scale = move_to_device(scale.repeat(width), pixels.device)
        rows = pixels.flatten(2).float().sub_(row_shift).mul_(row_scale)
        return rows.view(pixels.shape).permute(0, 3, 1, 2)

    def create_blank_images(self, count: int = 2) -> Tensor:
        """Return black uint8 images of shape [count, image_size, image_size, 3]."""
        image_size = self.metadata.image_size
        return torch.zeros(count, image_size, image_size, 3, dtype=torch.uint8)

    def create_example_input(self, count: int = 2) -> Tensor:
        """Return a network input of shape [count, 3, image_size, image_size], for tracing."""
        return self.normalize_images(self.create_blank_images(count))


class NormalizedInputModule(nn.Module):
    """A network preceded by its normalization. Its input is that of `model.onnx`.

    The attribute names `net`, `shift` and `scale` appear in the tensor names of exported graphs.
    """

    shift: Tensor
    scale: Tensor

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.net = model.network
        shift, scale = model.compute_normalization_constants()
        self.register_buffer("shift", shift.view(3, 1, 1))
        self.register_buffer("scale", scale.view(3, 1, 1))

    def forward(self, image: Tensor) -> Tensor:
        """Map uint8 [batch, height, width, 3] to logits [batch, classes]."""
        channels_first = image.permute(0, 3, 1, 2).contiguous().float()
        return self.net((channels_first - self.shift) * self.scale)


def count_parameters(model: Model) -> int:
    return sum(parameter.numel() for parameter in model.network.parameters())


def move_to_device(tensor: Tensor, device: torch.device | None) -> Tensor:
    """Return `tensor` on `device`, or unchanged if `device` is None."""
    if device is not None and device.type == "cuda" and tensor.is_cpu:
        # A copy from pinned memory does not block on the kernels already queued on the GPU.
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def get_dynamic_batch_shapes() -> tuple[dict[int, Any]]:
    """Return the `dynamic_shapes` argument of `torch.export` for one input of any batch size."""
    return ({0: torch.export.Dim.DYNAMIC},)
