"""Run a frozen encoder as int8 in ONNX Runtime, if its features stay close to those of float32."""

import logging
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from plantcompress.console import log_debug
from plantcompress.errors import get_first_line
from plantcompress.inference.onnxruntime_session import create_ort_session
from plantcompress.models.complexity import count_gflops
from plantcompress.models.model import Model, count_parameters
from plantcompress.models.torchscript_export import export_with_torchscript
from plantcompress.training.device import DeviceContext

# The tolerance, as computed by `compute_feature_similarity` on images that did not calibrate.
MIN_FEATURE_SIMILARITY = 0.95
CALIBRATION_IMAGE_COUNT = 16
VERIFICATION_IMAGE_COUNT = 16
SAMPLE_IMAGE_COUNT = CALIBRATION_IMAGE_COUNT + VERIFICATION_IMAGE_COUNT
# The cost of one view of the images above which int8 saves more time than its set-up takes.
MIN_VIEW_GFLOPS = 1500
MIN_IMAGE_COUNT = 4 * SAMPLE_IMAGE_COUNT
# A smaller network is limited by memory traffic, and gains little from int8.
MIN_IMAGE_GFLOPS = 0.5
# The float32 weights must fit in one protobuf message of 2 GB.
MAX_PARAMETER_COUNT = 450_000_000
INPUT_NAME = "inputs"

type FeatureFunction = Callable[[Tensor], tuple[Tensor, ...]]
"""Maps normalized images [batch, 3, height, width] to features, each [batch, ...]."""


class Int8Encoder:
    """A `FeatureFunction` backed by the serialized ONNX model `content`. Each call uses one thread."""

    def __init__(self, content: bytes) -> None:
        self._session = create_ort_session(content)

    def __call__(self, inputs: Tensor) -> tuple[Tensor, ...]:
        outputs = self._session.run(None, {INPUT_NAME: inputs.contiguous().numpy()})
        return tuple(torch.from_numpy(output) for output in outputs)


class _TracedModule(nn.Module):
    """Presents `extract_features`, which calls `network`, to the exporter."""

    def __init__(self, network: nn.Module, extract_features: FeatureFunction) -> None:
        super().__init__()
        self.network = network
        self.extract_features = extract_features

    def forward(self, inputs: Tensor) -> tuple[Tensor, ...]:
        return self.extract_features(inputs)


def should_use_int8(model: Model, image_count: int, device_context: DeviceContext) -> bool:
    """Return whether views of `image_count` images each amortize the set-up of an `Int8Encoder`.

    This counts operations and measures no time, so that every run makes the same choice.
    """
    is_too_large = count_parameters(model) > MAX_PARAMETER_COUNT
    if not device_context.is_cpu or image_count < MIN_IMAGE_COUNT or is_too_large:
        return False
    gflops = count_gflops(model)
    return gflops >= MIN_IMAGE_GFLOPS and image_count * gflops >= MIN_VIEW_GFLOPS


@torch.no_grad()
def convert_to_int8(network: nn.Module, extract_features: FeatureFunction, inputs: Tensor) -> bytes | None:
    """Return the content of an `Int8Encoder`, or None if conversion fails or exceeds the tolerance.

    `extract_features` calls `network`, which is on the CPU. `inputs` are `SAMPLE_IMAGE_COUNT` normalized
    images: the first calibrate, and the others verify.
    """
    # Imported here so that a run without an int8 encoder does not import ONNX Runtime's quantizer.
    from plantcompress.training.encoder_quantization import quantize_encoder

    calibration_inputs, verification_inputs = inputs.contiguous().tensor_split([CALIBRATION_IMAGE_COUNT])
    module = _TracedModule(network, extract_features).eval()
    with tempfile.TemporaryDirectory() as directory, _suppress_quantizer_logging():
        int8_file = Path(directory, "int8.onnx")
        try:
            float_content = export_with_torchscript(
                module, calibration_inputs[:2], input_name=INPUT_NAME, strict=False
            )
            quantize_encoder(float_content, int8_file, calibration_inputs)
            content = int8_file.read_bytes()
            outputs = Int8Encoder(content)(verification_inputs)
        except Exception as error:  # Tracing runs the network's code, which can raise any exception.
            log_debug(f"The encoder cannot be converted to int8: {get_first_line(error)}")
            return None
    similarities = list(map(compute_feature_similarity, outputs, module(verification_inputs), strict=True))
    log_debug(f"Similarity of the encoder's int8 features to float32: {similarities}")
    is_within_tolerance = all(similarity >= MIN_FEATURE_SIMILARITY for similarity in similarities)
    return content if is_within_tolerance else None


def compute_feature_similarity(features: Tensor, expected_features: Tensor) -> float:
    """Return the mean cosine similarity of two [image count, ...] tensors, centered on the expected mean.

    Without centering, the component that all images share would hide the error.
    """
    mean = expected_features.mean(0)
    centered_features = (features - mean).flatten(1)
    return float(
        functional.cosine_similarity(centered_features, (expected_features - mean).flatten(1)).mean()
    )


@contextmanager
def _suppress_quantizer_logging() -> Iterator[None]:
    """Keep ONNX Runtime's quantizer from installing a handler on the root logger."""
    handler = logging.NullHandler()
    logging.root.addHandler(handler)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)
