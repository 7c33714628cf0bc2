"""The values that validation fits for a model: temperature, confidence threshold and outlier detector."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, model_validator

MAX_UNIT_COUNT = 16
# Keeps the detector within 3 KB in every export format.
MAX_WEIGHT_COUNT = 2048


class OutlierDetector(BaseModel):
    """One layer of ReLU units on the input of the classifier head. The outlier score is their sum."""

    model_config = ConfigDict(frozen=True, ser_json_bytes="base64", val_json_bytes="base64")

    weight_bytes: bytes = Field(min_length=1)
    """`weight` in row-major order."""
    unit_scales: list[float] = Field(min_length=1)
    unit_biases: list[float]

    @model_validator(mode="after")
    def _check_shapes(self) -> Self:
        unit_count = len(self.unit_scales)
        if len(self.unit_biases) != unit_count or len(self.weight_bytes) % unit_count:
            raise ValueError("weight_bytes, unit_scales and unit_biases disagree on the number of units")
        return self

    @classmethod
    def from_arrays(
        cls, weight: NDArray[np.int8], scale: NDArray[np.float32], bias: NDArray[np.float32]
    ) -> Self:
        """Create a detector from the arrays that the properties of the same names return."""
        return cls(
            weight_bytes=weight.tobytes(),
            unit_scales=scale.ravel().tolist(),
            unit_biases=bias.tolist(),
        )

    @property
    def weight(self) -> NDArray[np.int8]:
        """Shape (units, inputs). The inputs are the first features: all, up to `MAX_WEIGHT_COUNT`."""
        return np.frombuffer(self.weight_bytes, np.int8).reshape(len(self.unit_scales), -1)

    @property
    def scale(self) -> NDArray[np.float32]:
        """The positive quantization scale of each row of `weight`, of shape (units,)."""
        return np.array(self.unit_scales, np.float32)

    @property
    def bias(self) -> NDArray[np.float32]:
        """Shape (units,)."""
        return np.array(self.unit_biases, np.float32)

    def compute_scores(self, features: NDArray[np.float32]) -> NDArray[np.float32]:
        """Map the head's input `features` (N, feature count) to outlier scores of shape (N,)."""
        inputs = features[:, : self.weight.shape[1]]
        activations = np.maximum(inputs @ self.weight.T * self.scale + self.bias, 0)
        return np.asarray(activations.sum(axis=1), np.float32)


@dataclass(frozen=True, kw_only=True)
class Calibration:
    """The fitted values, named as in `ModelMetadata`. The defaults describe an uncalibrated model."""

    calibration_temperature: float | None = None
    unsure_below: float | None = None
    outlier_detector: OutlierDetector | None = None
    logit_range: tuple[float, float] | None = None
    """The range of the calibrated logits, for formats that quantize them."""


def get_detector_shape(feature_count: int) -> tuple[int, int]:
    """Return the shape of `OutlierDetector.weight` for a head with `feature_count` inputs."""
    input_count = min(feature_count, MAX_WEIGHT_COUNT)
    return min(MAX_UNIT_COUNT, MAX_WEIGHT_COUNT // input_count), input_count
