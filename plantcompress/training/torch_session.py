"""An `InferenceSession` backed by torch, for models whose ONNX file would take hours to score on a CPU."""

import json
import threading

import torch

from plantcompress.images import ImageArray
from plantcompress.inference.session import FeatureSession, FloatArray, SessionOutputs
from plantcompress.models.head import capture_input, find_output_layers
from plantcompress.models.model import Model
from plantcompress.training.device import create_device_context


class TorchSession(FeatureSession):
    """Runs `model` in float32, as its ONNX file does. `model.network` is moved to `device` in place."""

    def __init__(self, model: Model, device: str) -> None:
        self._model = model
        self._device_context = create_device_context(device, precision="float32")
        self._lock = threading.Lock()
        self.image_size = model.metadata.image_size
        self.metadata = {
            "classes": json.dumps(model.metadata.classes),
            "unsure_below": str(model.metadata.unsure_below or 0),
        }
        self.runtime = f"torch on {self._device_context.device.type}"
        self._device_context.move_module(model.network)
        example_input = model.normalize_images(
            model.create_blank_images(count=1), self._device_context.device
        )
        self._head = model.network.get_submodule(find_output_layers(model.network, example_input)[-1])

    def compute_logits(self, images: ImageArray) -> FloatArray:
        """Map uint8 [batch, image_size, image_size, 3] to float32 [batch, class count]. Thread-safe."""
        return self.compute_features(images)[0]

    def compute_outputs(self, images: ImageArray) -> SessionOutputs:
        detector = self._model.metadata.outlier_detector
        if detector is None:
            return super().compute_outputs(images)
        logits, features = self.compute_features(images)
        return SessionOutputs(logits, detector.compute_scores(features))

    def compute_features(self, images: ImageArray) -> tuple[FloatArray, FloatArray]:
        with (
            self._lock,
            torch.no_grad(),
            self._device_context.enable_reproducible_kernels(),
            capture_input(self._head) as head_inputs,
        ):
            logits = self._model.network(self._model.normalize_images(images, self._device_context.device))
        (features,) = head_inputs
        if isinstance(self._head, torch.nn.Conv2d):
            features = features.mean(dim=(2, 3))
        temperature = self._model.metadata.calibration_temperature or 1
        return (logits / temperature).cpu().numpy(), features.flatten(1).cpu().numpy()
