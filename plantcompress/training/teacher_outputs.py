"""A teacher's cached outputs, and the distillation targets that loaders read from them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from torch import Tensor

from plantcompress.data.storage import ImageSubset, IndexArray, MemmapArray
from plantcompress.models.feature_map import pool_features
from plantcompress.training.augmentation import AugmentationParams
from plantcompress.training.device import DeviceContext
from plantcompress.training.device_array import DeviceArray
from plantcompress.training.feature_cache import FeatureCache


@dataclass(frozen=True)
class TeacherTargets:
    """A teacher's `logits` [batch, student class count] and pooled `features` [batch, channels]."""

    logits: Tensor
    features: Tensor


@dataclass(frozen=True, kw_only=True)
class TeacherOutputs:
    """A teacher's cached outputs on `images`. `logits` and `features` have one array for each of `views`."""

    images: ImageSubset
    views: list[AugmentationParams]
    logits: list[MemmapArray]
    features: list[MemmapArray]
    class_indices: IndexArray
    """For each of the student's classes, its index among the teacher's logits."""


@dataclass(frozen=True)
class TeacherTargetTable:
    """The rows of all `outputs`, ordered by image set, then by view, then by image."""

    outputs: list[TeacherOutputs]
    device_context: DeviceContext

    @cached_property
    def logits(self) -> DeviceArray:
        arrays = [array for outputs in self.outputs for array in outputs.logits]
        return DeviceArray(arrays, self.device_context)

    @cached_property
    def features(self) -> DeviceArray:
        arrays = [array for outputs in self.outputs for array in outputs.features]
        return DeviceArray(arrays, self.device_context)

    def take(
        self, logit_indices: IndexArray | Tensor, feature_indices: IndexArray | Tensor
    ) -> TeacherTargets:
        """Return rows in float32 on the device. The indices are equal, but may be in different memory."""
        return TeacherTargets(
            logits=self.logits.take(logit_indices)[:, self._class_indices],
            features=pool_features(self.features.take(feature_indices).float()),
        )

    @cached_property
    def _class_indices(self) -> Tensor:
        return self.device_context.move_tensor(self.outputs[0].class_indices)


def compute_teacher_outputs(
    teacher_cache: FeatureCache, views: list[AugmentationParams], student_classes: list[str]
) -> TeacherOutputs:
    """Compute or reuse the teacher's outputs on each of `views`. The teacher ends on the CPU."""
    teacher = teacher_cache.model
    features = [teacher_cache.get_features(view) for view in views]
    logits = [teacher_cache.get_logits(view_features) for view_features in features]
    teacher.network.cpu()
    return TeacherOutputs(
        images=teacher_cache.images,
        views=views,
        logits=logits,
        features=features,
        class_indices=np.array([teacher.metadata.classes.index(name) for name in student_classes]),
    )
