"""Batches of augmented images, in a fixed shape.

`ImageLoader.sample_epoch` draws all indices and parameters of an epoch on the host, and uploads them once.
`ImageLoader.create_batch` is then a function of tensors alone. If the arrays fit on the device, it has no
transfer, and the same operations in every step of one image size. The papers' policies are the exception:
torchvision draws their parameters on the host.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from plantcompress.data.storage import ImageSubset, IndexArray
from plantcompress.models.model import Model
from plantcompress.training.augmentation import (
    POLICIES,
    AugmentationParams,
    apply_policy,
    sample_augmentation_params,
    sample_transforms,
    stack_view_transforms,
)
from plantcompress.training.augmentation_spec import AugmentationSpec, get_augmentation_spec
from plantcompress.training.device import DeviceContext
from plantcompress.training.device_array import DeviceArray
from plantcompress.training.loaders import Batch
from plantcompress.training.mixing import mix_images, sample_mixing_params
from plantcompress.training.teacher_outputs import TeacherOutputs, TeacherTargetTable
from plantcompress.training.transform_kernels import (
    ImageTransforms,
    transform_on_accelerator,
    transform_on_cpu,
)

CHUNKS_PER_BATCH = 4


class BatchPlan(NamedTuple):
    """All that differs between steps. In an `ImageEpoch`, each tensor has a leading axis of steps."""

    image_indices: Tensor
    transforms: Tensor
    labels: Tensor
    mixing_params: Tensor
    logit_indices: Tensor
    feature_indices: Tensor
    """The values of `logit_indices`, in the memory that holds the teacher's features."""


@dataclass(frozen=True, kw_only=True)
class Chunk:
    """The same range of positions in every batch of an epoch. The arrays are [step, position, ...]."""

    image_indices: IndexArray
    transforms: Tensor
    target_indices: IndexArray
    """Indices into the teacher's outputs. Without a teacher, it has no positions."""
    policy_views: list[AugmentationParams]
    """The policy and its seed in each step. Empty unless `augment` is a key of `POLICIES`."""


@dataclass(frozen=True)
class ImageEpoch:
    loader: ImageLoader
    plan: BatchPlan
    chunks: list[Chunk]

    def get_batch_plan(self, step: int) -> BatchPlan:
        return BatchPlan(*(values[step] for values in self.plan))

    def load_batch(self, step: int, progress: float) -> Batch:
        loader = self.loader
        plan = self.get_batch_plan(step)
        images = loader.stored_images.take(plan.image_indices)
        if loader.augment in POLICIES:
            image_chunks = images.split([chunk.image_indices.shape[1] for chunk in self.chunks])
            pairs = zip(image_chunks, self.chunks, strict=True)
            images = torch.cat([apply_policy(pixels, chunk.policy_views[step]) for pixels, chunk in pairs])
        return loader.create_batch(images, plan, loader.image_sizes[int(progress * len(loader.image_sizes))])


@dataclass(frozen=True, kw_only=True)
class ImageLoader:
    """Loads augmented, normalized images. A batch has `CHUNKS_PER_BATCH` chunks of labeled images.

    With `teacher_outputs`, the first `teacher_chunk_count` chunks each have the targets of one cached view.
    The others are supervised by their labels only. `unlabeled_outputs` adds a chunk of unlabeled images at
    the start.
    """

    model: Model
    images: ImageSubset
    labels: IndexArray
    device_context: DeviceContext
    augment: str
    image_sizes: list[int]
    """The sizes of progressive resizing, in pixels. Each gets an equal fraction of the steps."""
    teacher_outputs: TeacherOutputs | None = None
    teacher_chunk_count: int = 0
    unlabeled_outputs: TeacherOutputs | None = None

    def __len__(self) -> int:
        return len(self.images)

    @cached_property
    def stored_images(self) -> DeviceArray:
        """The storage of `images`, followed by that of any unlabeled images."""
        storages = [self.images.storage]
        if self.unlabeled_outputs is not None:
            storages.append(self.unlabeled_outputs.images.storage)
        return DeviceArray(storages, self.device_context)

    def sample_epoch(self, indices: IndexArray, rng: np.random.Generator) -> ImageEpoch:
        chunks = self._sample_chunks(indices, rng)
        image_indices = np.concatenate([chunk.image_indices for chunk in chunks], axis=1)
        target_indices = np.concatenate([chunk.target_indices for chunk in chunks], axis=1)
        move_tensor = self.device_context.move_tensor
        plan = BatchPlan(
            image_indices=self.stored_images.move_indices(image_indices),
            transforms=move_tensor(torch.cat([chunk.transforms for chunk in chunks], dim=1)),
            labels=move_tensor(self.labels[indices]),
            mixing_params=move_tensor(sample_mixing_params(self._mixing_probability, len(indices), rng)),
            logit_indices=self._target_table.logits.move_indices(target_indices),
            feature_indices=self._target_table.features.move_indices(target_indices),
        )
        return ImageEpoch(self, plan, chunks)

    def create_batch(self, images: Tensor, plan: BatchPlan, image_size: int) -> Batch:
        """Augment and normalize `images`, the rows of `stored_images` at `plan.image_indices`."""
        transform_images = transform_on_cpu if self.device_context.is_cpu else transform_on_accelerator
        images = transform_images(images, ImageTransforms(*plan.transforms.unbind(1)), image_size)
        mixed_fraction = mix_images(images, plan.mixing_params) if self._mixing_probability > 0 else None
        shift, scale = self._normalization_rows[:, : 3 * image_size]
        images.flatten(2).sub_(shift).mul_(scale)
        teacher_targets = None
        if self.teacher_outputs is not None:
            teacher_targets = self._target_table.take(plan.logit_indices, plan.feature_indices)
        return Batch(
            inputs=images.permute(0, 3, 1, 2),
            labels=plan.labels,
            teacher_targets=teacher_targets,
            mixed_fraction=mixed_fraction,
        )

    @property
    def _spec(self) -> AugmentationSpec:
        return get_augmentation_spec(self.augment)

    @property
    def _mixing_probability(self) -> float:
        """Mixing did not help beside a teacher, whose targets regularize too."""
        if self.teacher_outputs is not None:
            return 0.0
        return self._spec.mixing_probability * self._spec.compute_full_probability(len(self))

    @cached_property
    def _normalization_rows(self) -> Tensor:
        """The shift and the scale of a row of pixels, [2, 3 * largest image size]."""
        constants = torch.stack(self.model.compute_normalization_constants())
        return self.device_context.move_tensor(constants.repeat(1, max(self.image_sizes)))

    @cached_property
    def _target_table(self) -> TeacherTargetTable:
        all_outputs = (self.teacher_outputs, self.unlabeled_outputs)
        return TeacherTargetTable([outputs for outputs in all_outputs if outputs], self.device_context)

    def _sample_chunks(self, indices: IndexArray, rng: np.random.Generator) -> list[Chunk]:
        step_count, batch_size = indices.shape
        chunks = []
        if self.unlabeled_outputs is not None:
            unlabeled_count = len(self.unlabeled_outputs.images)
            chunk_size = math.ceil(batch_size * min(1, unlabeled_count / len(self)))
            unlabeled_indices = rng.integers(unlabeled_count, size=(step_count, chunk_size))
            chunks.append(self._sample_teacher_chunk(self.unlabeled_outputs, unlabeled_indices, rng))
        labeled_chunks = np.array_split(indices, min(CHUNKS_PER_BATCH, batch_size), axis=1)
        for chunk_index, chunk_indices in enumerate(labeled_chunks):
            if self.teacher_outputs is not None and chunk_index < self.teacher_chunk_count:
                chunks.append(self._sample_teacher_chunk(self.teacher_outputs, chunk_indices, rng))
            else:
                chunks.append(self._sample_label_only_chunk(chunk_indices, rng))
        return chunks

    def _sample_label_only_chunk(self, indices: IndexArray, rng: np.random.Generator) -> Chunk:
        policy_count = len(indices) if self.augment in POLICIES else 0
        return Chunk(
            image_indices=self.images.indices[indices],
            transforms=self._sample_transforms(indices, rng),
            target_indices=indices[:, :0],
            policy_views=[sample_augmentation_params(rng, self.augment) for _ in range(policy_count)],
        )

    def _sample_teacher_chunk(
        self, outputs: TeacherOutputs, indices: IndexArray, rng: np.random.Generator
    ) -> Chunk:
        """Draw a view for each step. `indices` are into `outputs.images`."""
        view_indices = rng.integers(len(outputs.views), size=len(indices))
        if self._spec.has_exact_teacher_views:
            view_transforms = stack_view_transforms(outputs.views)[torch.from_numpy(view_indices)]
            transforms = view_transforms[:, None].expand(-1, indices.shape[1], -1)
        else:
            transforms = self._sample_transforms(indices, rng)

        image_indices = outputs.images.indices[indices]
        target_indices = view_indices[:, None] * len(outputs.images) + indices
        if outputs is self.unlabeled_outputs:  # These rows follow those of the labeled images.
            image_indices += len(self.images.storage.array)
            target_indices += len(self._target_table.outputs[0].views) * len(self.images)
        return Chunk(
            image_indices=image_indices,
            transforms=transforms,
            target_indices=target_indices,
            policy_views=[outputs.views[index] for index in view_indices if self.augment in POLICIES],
        )

    def _sample_transforms(self, indices: IndexArray, rng: np.random.Generator) -> Tensor:
        """Return [step, position, field]. An index's value does not affect its transform."""
        transforms = sample_transforms(self._spec, indices.size, dataset_size=len(self), rng=rng)
        return transforms.unflatten(0, indices.shape)
