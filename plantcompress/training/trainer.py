"""Assemble a `TrainingJob` from a model, a dataset and an optional teacher, and run it."""

import math
from collections.abc import Callable, Iterable, Iterator, Set
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from plantcompress.data.class_balance import compute_class_prior
from plantcompress.data.dataset import Dataset
from plantcompress.data.storage import ImageSubset, IndexArray
from plantcompress.errors import InputError, check_classes_known
from plantcompress.formats.report import EpochMetrics
from plantcompress.models.feature_map import pool_features
from plantcompress.models.head import capture_input, find_head
from plantcompress.models.model import Model
from plantcompress.recipe.config import TrainingConfig
from plantcompress.training.augmentation import (
    POLICIES,
    AugmentationParams,
    apply_augmentation,
    list_fixed_views,
)
from plantcompress.training.augmentation_spec import AugmentationSpec, get_augmentation_spec
from plantcompress.training.device import DeviceContext, create_device_context
from plantcompress.training.feature_cache import FeatureCache
from plantcompress.training.frozen_stem import freeze_stem
from plantcompress.training.image_loader import CHUNKS_PER_BATCH, ImageLoader
from plantcompress.training.linear_probe import create_probe_network
from plantcompress.training.loaders import EpochLoader, FeatureBatchLoader
from plantcompress.training.loop import TrainingJob, run_training
from plantcompress.training.losses import TrainingTask, create_task
from plantcompress.training.progressive_resizing import list_training_sizes
from plantcompress.training.resolution import LINEAR_PROBE_VIEW_COUNT
from plantcompress.training.teacher_outputs import TeacherOutputs, TeacherTargetTable, compute_teacher_outputs
from plantcompress.training.validator import AccuracyValidator, Validator

# The training images on which batch normalization statistics and a teacher's mean features are estimated.
STATISTICS_SAMPLE_COUNT = 512
STATISTICS_BATCH_SIZE = 64


@dataclass(frozen=True)
class Trainer:
    """Trains classifiers on `dataset`. `teacher` is used only if `config.distillation` gives it a weight."""

    name: str
    config: TrainingConfig
    dataset: Dataset
    checkpoint_file: Path
    teacher: Model | None = None

    @cached_property
    def device_context(self) -> DeviceContext:
        return create_device_context(self.config.device, self.config.precision)

    @property
    def _augmentation_spec(self) -> AugmentationSpec:
        return get_augmentation_spec(self.config.augment)

    def train(
        self, model: Model, freeze: str = "none", from_scratch: bool = False, has_new_head: bool = False
    ) -> list[EpochMetrics]:
        """Train `model.network` in place, and return each epoch's metrics.

        `freeze` is a value of that recipe key. `from_scratch` means that all weights are random, and
        `has_new_head` that the head has new outputs.
        """
        if freeze == "encoder":
            return self.train_head(model, has_new_head)
        if self.config.epochs == 0:
            return []
        with freeze_stem(model.network) if freeze == "stem" else nullcontext():
            return self._train_on_images(model, from_scratch, has_new_head)

    def _train_on_images(self, model: Model, from_scratch: bool, has_new_head: bool) -> list[EpochMetrics]:
        loader = self._create_image_loader(model, from_scratch)
        head_name = find_head(model.network, model.create_example_input())
        projector = self._create_projector(model, head_name, loader.teacher_outputs)
        has_teacher = loader.teacher_outputs is not None
        class_prior = compute_class_prior(loader.labels, len(model.metadata.classes), self.config.balance)
        task = create_task(
            model.network,
            self.config,
            class_prior=class_prior,
            has_teacher=has_teacher,
            head_name=head_name,
            projector=projector,
            feature_mean=self._compute_feature_mean(loader.teacher_outputs),
        )

        new_parameters: set[nn.Parameter] = set()
        if not from_scratch:
            if projector is not None:
                new_parameters.update(projector.parameters())
            if has_new_head and head_name:
                new_parameters.update(model.network.get_submodule(head_name).parameters())

        val_images = self._get_val_images(model)
        device = self.device_context.device

        def load_val_inputs(indices: IndexArray) -> Tensor:
            return model.normalize_images(val_images.read_images(indices), device)

        validator = self._create_validator(model, val_images, load_val_inputs)
        load_batch_norm_inputs = None
        if self._augmentation_spec.recomputes_batch_norm:
            load_batch_norm_inputs = partial(
                _load_unaugmented_inputs, model, loader.images, self.device_context
            )
        return self._run_job(task, loader, validator, new_parameters, load_batch_norm_inputs)

    def train_head(self, model: Model, has_new_head: bool = True) -> list[EpochMetrics]:
        """Train only the head of `model.network` in place, on cached features (linear probing).

        Unless `has_new_head`, training starts from the head's current weights.
        """
        device_context = self.device_context
        description = f"{self.name}: extracting features"
        train_images = self.dataset.get_train_images()
        train_cache = FeatureCache(model, train_images, self.dataset.cache_key, device_context, description)
        if train_cache.head is None:
            raise InputError(
                f'{self.name}: `freeze: encoder` needs a head, and "{model.metadata.arch}" has none. '
                "Remove `freeze`."
            )
        if self.config.epochs == 0:
            return []

        views = self._list_views(default_count=LINEAR_PROBE_VIEW_COUNT)
        train_features = [train_cache.get_features(view) for view in views]
        val_images = self._get_val_images(model)
        val_cache = FeatureCache(
            model, val_images, f"{self.dataset.cache_key} val", device_context, description
        )
        val_features = val_cache.get_features(AugmentationParams())
        teacher_outputs = self._compute_labeled_teacher_outputs(model, views)
        model.network.cpu()

        def load_val_inputs(indices: IndexArray) -> Tensor:
            return device_context.move_tensor(val_features.take(indices)).float()

        validator = self._create_validator(model, val_images, load_val_inputs)
        target_table = TeacherTargetTable([teacher_outputs], device_context) if teacher_outputs else None
        loader = FeatureBatchLoader(
            features=train_features,
            labels=train_images.map_labels(model.metadata.classes),
            device_context=device_context,
            target_table=target_table,
        )
        class_prior = compute_class_prior(loader.labels, len(model.metadata.classes), self.config.balance)
        with create_probe_network(train_cache.head, train_features[0], has_new_head) as network:
            task = create_task(
                network,
                self.config,
                class_prior=class_prior,
                has_teacher=teacher_outputs is not None,
            )
            return self._run_job(task, loader, validator)

    def _run_job(
        self,
        task: TrainingTask,
        loader: EpochLoader,
        validator: Validator,
        new_parameters: Set[nn.Parameter] = frozenset(),
        load_batch_norm_inputs: Callable[[], Iterable[Tensor]] | None = None,
    ) -> list[EpochMetrics]:
        job = TrainingJob(
            name=self.name,
            config=self.config,
            task=task,
            loader=loader,
            validator=validator,
            device_context=self.device_context,
            checkpoint_file=self.checkpoint_file,
            new_parameters=new_parameters,
            load_batch_norm_inputs=load_batch_norm_inputs,
        )
        return run_training(job)

    def _get_val_images(self, model: Model) -> ImageSubset:
        return self.dataset.get_eval_images("val", model.metadata.image_size)

    def _create_validator(
        self, model: Model, val_images: ImageSubset, load_inputs: Callable[[IndexArray], Tensor]
    ) -> AccuracyValidator:
        labels = val_images.map_labels(model.metadata.classes)
        return AccuracyValidator(
            load_inputs=load_inputs,
            labels=labels,
            device_context=self.device_context,
            balance=self.config.balance,
        )

    def _create_image_loader(self, model: Model, from_scratch: bool) -> ImageLoader:
        images = self.dataset.get_train_images()
        views = self._list_views(default_count=1)
        teacher_outputs = self._compute_labeled_teacher_outputs(model, views)

        unlabeled = self.dataset.unlabeled
        unlabeled_outputs = None
        if teacher_outputs is not None and unlabeled is not None:
            # A larger unlabeled set gets fewer views, which bounds the number of teacher passes.
            view_count = math.ceil(len(views) * len(images) / len(unlabeled.indices))
            unlabeled_outputs = self._compute_teacher_outputs(
                model, unlabeled.get_images(), unlabeled.cache_key, views[:view_count]
            )

        return ImageLoader(
            model=model,
            images=images,
            labels=images.map_labels(model.metadata.classes),
            device_context=self.device_context,
            augment=self.config.augment,
            image_sizes=list_training_sizes(model, self.config.augment, from_scratch),
            teacher_outputs=teacher_outputs,
            teacher_chunk_count=self._count_teacher_chunks(len(views)),
            unlabeled_outputs=unlabeled_outputs,
        )

    def _list_views(self, default_count: int) -> list[AugmentationParams]:
        """Return the views to cache outputs for: `default_count` of them unless the stage distills."""
        distillation = self.config.distillation
        view_count = default_count if distillation is None else distillation.views
        return list_fixed_views(view_count, self.config.augment)

    def _count_teacher_chunks(self, view_count: int) -> int:
        """Return how many chunks of a batch have the teacher's targets. The others have only labels."""
        distillation = self.config.distillation
        if distillation is None:
            return 0
        needs_random_chunk = self.config.augment != "none" and self._augmentation_spec.has_exact_teacher_views
        if not needs_random_chunk or distillation.soft_weight == 1:
            return CHUNKS_PER_BATCH
        return min(view_count // 2 + 1, CHUNKS_PER_BATCH - 1)

    def _compute_labeled_teacher_outputs(
        self, student: Model, views: list[AugmentationParams]
    ) -> TeacherOutputs | None:
        """Encode the training images at the teacher's stored size, which reuses its cached features.

        A policy's random transform depends on the stored size, so it needs the student's images.
        """
        dataset = self.dataset
        if self.teacher is not None and self.config.augment not in POLICIES:
            dataset = dataset.with_image_size(self.teacher.metadata.image_size)
        return self._compute_teacher_outputs(student, dataset.get_train_images(), dataset.cache_key, views)

    def _compute_teacher_outputs(
        self, student: Model, images: ImageSubset, images_key: str, views: list[AugmentationParams]
    ) -> TeacherOutputs | None:
        """Return the teacher's outputs on `images`, or None if the loss has no teacher term."""
        distillation = self.config.distillation
        if self.teacher is None or distillation is None or distillation.soft_weight == 0:
            return None
        student_classes = student.metadata.classes
        check_classes_known(
            student_classes, self.teacher.metadata.classes, f"{self.name}: the teacher", "Change `teacher`."
        )
        description = f"{self.name}: computing teacher outputs"
        teacher_cache = FeatureCache(self.teacher, images, images_key, self.device_context, description)
        return compute_teacher_outputs(teacher_cache, views, student_classes)

    def _compute_feature_mean(self, outputs: TeacherOutputs | None) -> Tensor | None:
        """Return the mean of the teacher's features, or None if the student matches them uncentered."""
        if outputs is None or self._augmentation_spec.has_exact_teacher_views:
            return None
        indices = outputs.images.sample_indices(STATISTICS_SAMPLE_COUNT)
        features = torch.from_numpy(outputs.features[0].take(indices)).float()
        return pool_features(features).mean(0)

    def _create_projector(
        self, student: Model, head_name: str | None, teacher_outputs: TeacherOutputs | None
    ) -> nn.Linear | None:
        """Return a map from the student's features to the teacher's, or None if features are not matched."""
        distillation = self.config.distillation
        if (
            not head_name
            or teacher_outputs is None
            or distillation is None
            or distillation.feature_weight == 0
        ):
            return None
        with torch.no_grad(), capture_input(student.network.get_submodule(head_name)) as head_inputs:
            student.network(student.create_example_input())
        student_channel_count = pool_features(head_inputs[0]).shape[1]
        teacher_channel_count = teacher_outputs.features[0].array.shape[1]
        return nn.Linear(student_channel_count, teacher_channel_count)


def _load_unaugmented_inputs(
    model: Model, images: ImageSubset, device_context: DeviceContext
) -> Iterator[Tensor]:
    """Yield a fixed sample of `images` as network inputs, in batches of about equal size."""
    indices = images.sample_indices(STATISTICS_SAMPLE_COUNT)
    for batch_indices in np.array_split(indices, math.ceil(len(indices) / STATISTICS_BATCH_SIZE)):
        pixels = device_context.move_tensor(images.read_images(batch_indices))
        yield model.normalize_images(
            apply_augmentation(pixels, AugmentationParams(), model.metadata.image_size)
        )
