"""Label-free pretraining: a student regresses a teacher's pooled features and its feature map.

The teacher runs once on a few fixed crops of each image. The student gets a random part of such a crop,
flipped, rotated and with other lighting; the target map is flipped and rotated with it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from plantcompress.data.storage import ImageSubset, IndexArray
from plantcompress.models.feature_map import FeatureLayers, find_feature_layers
from plantcompress.models.model import Model
from plantcompress.recipe.config import TrainingConfig
from plantcompress.training.augmentation import (
    AugmentationParams,
    apply_augmentation,
    jitter_brightness_contrast,
)
from plantcompress.training.device import DeviceContext
from plantcompress.training.device_array import DeviceArray
from plantcompress.training.feature_cache import FeatureCache
from plantcompress.training.image_loader import CHUNKS_PER_BATCH
from plantcompress.training.loaders import LazyEpoch
from plantcompress.training.loop import TrainingJob, run_training
from plantcompress.training.losses import TrainingTask
from plantcompress.training.progressive_resizing import list_training_sizes
from plantcompress.training.validator import NullValidator

TARGET_MAP_SIZE = 4
MIN_TEACHER_CROP_FRACTION = 0.45
# The part of the teacher's crop that the student gets. Within it, the target map stays roughly aligned.
MIN_STUDENT_CROP_FRACTION = 0.85
REGRESSION_SAMPLE_COUNT = 512
RIDGE_PENALTY = 1e-2


@dataclass(frozen=True)
class DenseFeatures:
    """`pooled` is [batch, channels] and `cells` is [batch, TARGET_MAP_SIZE ** 2, channels], row by row."""

    pooled: Tensor
    cells: Tensor


@dataclass(frozen=True)
class PretrainBatch:
    inputs: Tensor
    targets: DenseFeatures


def extract_dense_features(network: nn.Module, layers: FeatureLayers, inputs: Tensor) -> DenseFeatures:
    pooled, feature_map = layers.extract_features(network, inputs)
    return DenseFeatures(pooled, _pool_cells(feature_map))


def _pool_cells(feature_map: Tensor) -> Tensor:
    return functional.adaptive_avg_pool2d(feature_map, TARGET_MAP_SIZE).flatten(2).mT


class DenseFeatureCache(FeatureCache):
    """Caches, for each image, a teacher's pooled features followed by its flattened map cells."""

    def __init__(
        self, model: Model, images: ImageSubset, images_key: str, device_context: DeviceContext, name: str
    ) -> None:
        super().__init__(model, images, f"{images_key} dense", device_context, f"{name}: computing targets")
        self.layers = find_feature_layers(model)
        with torch.no_grad():
            example = extract_dense_features(model.network, self.layers, model.create_example_input())
        self.pooled_channels = example.pooled.shape[1]

    def extract_features(self, inputs: Tensor) -> tuple[Tensor, ...]:
        return self.layers.extract_features(self.model.network, inputs)

    def combine_features(self, features: tuple[Tensor, ...]) -> Tensor:
        pooled, feature_map = features
        return torch.cat([pooled, _pool_cells(feature_map).flatten(1)], dim=1)


@dataclass(frozen=True, kw_only=True)
class PretrainSource:
    """The rows `image_indices` of `images`, and the teacher's features of them under each view."""

    images: DeviceArray
    image_indices: IndexArray
    targets: list[DeviceArray]


@dataclass(frozen=True, kw_only=True)
class PretrainLoader:
    """Loads augmented images with the teacher's features. Indices run through `sources` in order."""

    model: Model
    sources: list[PretrainSource]
    views: list[AugmentationParams]
    pooled_channels: int
    image_sizes: list[int]

    def __len__(self) -> int:
        return sum(len(source.image_indices) for source in self.sources)

    def sample_epoch(self, indices: IndexArray, rng: np.random.Generator) -> LazyEpoch:
        return LazyEpoch(self.load_samples, indices, rng)

    def load_samples(self, indices: IndexArray, progress: float, rng: np.random.Generator) -> PretrainBatch:
        image_size = self.image_sizes[int(progress * len(self.image_sizes))]
        images = []
        pooled = []
        cells = []
        for source, chunk in self._split_batch(indices):
            view_index = int(rng.integers(len(self.views)))
            params = _sample_student_params(self.views[view_index], rng)
            stored_images = source.images.take(source.image_indices[chunk])
            images.append(apply_augmentation(stored_images, params, image_size))
            targets = source.targets[view_index].take(chunk)
            pooled.append(targets[:, : self.pooled_channels])
            cells.append(flip_and_rotate_cells(targets[:, self.pooled_channels :], params))
        inputs = self.model.normalize_images(jitter_brightness_contrast(torch.cat(images), rng))
        return PretrainBatch(inputs, DenseFeatures(torch.cat(pooled).float(), torch.cat(cells).float()))

    def _split_batch(self, indices: IndexArray) -> Iterator[tuple[PretrainSource, IndexArray]]:
        """Yield chunks that share one augmentation, each as indices into one source."""
        for source in self.sources:
            image_count = len(source.image_indices)
            source_indices = indices[(indices >= 0) & (indices < image_count)]
            if len(source_indices) > 0:
                for chunk in np.array_split(source_indices, min(CHUNKS_PER_BATCH, len(source_indices))):
                    yield source, chunk
            indices = indices - image_count


class FeatureRegression(nn.Module):
    """The cosine distance between a linear projection of features and mean-centered targets."""

    target_mean: Tensor

    def __init__(self, features: Tensor, targets: Tensor) -> None:
        """Initialize by ridge regression on a sample, so that a pretrained student keeps its features."""
        super().__init__()
        features = features.flatten(0, -2).double()
        targets = targets.flatten(0, -2).double()
        self.register_buffer("target_mean", targets.mean(0).float())
        centered_features = features - features.mean(0)
        covariance = centered_features.T @ centered_features
        covariance.diagonal().add_(RIDGE_PENALTY * covariance.diagonal().mean() + 1e-9)
        weight = torch.linalg.solve(covariance, centered_features.T @ (targets - targets.mean(0))).T
        self.projector = nn.Linear(features.shape[1], targets.shape[1])
        # The loss ignores the projection's scale, and the optimizer's step size suits the default one.
        weight *= self.projector.weight.detach().norm() / weight.norm().clamp(min=1e-12)
        self.projector.load_state_dict({"weight": weight, "bias": -weight @ features.mean(0)})

    def forward(self, features: Tensor, targets: Tensor) -> Tensor:
        projected = self.projector(features).float()
        return 1 - functional.cosine_similarity(projected, targets - self.target_mean, dim=-1).mean()


class FeatureDistillationTask(TrainingTask):
    """The sum of the regression losses of the pooled features and of the map's cells."""

    def __init__(self, model: Model, sample: PretrainBatch) -> None:
        super().__init__(model.network)
        self.layers = find_feature_layers(model)
        with torch.no_grad():
            features = extract_dense_features(model.network.train(), self.layers, sample.inputs.cpu())
        self.pooled_loss = FeatureRegression(features.pooled, sample.targets.pooled.cpu())
        self.cell_loss = FeatureRegression(features.cells, sample.targets.cells.cpu())

    def forward(self, batch: PretrainBatch) -> Tensor:
        features = extract_dense_features(self.network, self.layers, batch.inputs)
        pooled_loss = self.pooled_loss(features.pooled, batch.targets.pooled)
        return pooled_loss + self.cell_loss(features.cells, batch.targets.cells)


def pretrain_model(
    model: Model,
    teacher_caches: list[DenseFeatureCache],
    config: TrainingConfig,
    *,
    view_count: int,
    name: str,
    checkpoint_file: Path,
) -> list[float]:
    """Train the encoder of `model` in place on the images of `teacher_caches`. Return each epoch's loss."""
    device_context = teacher_caches[0].device_context
    views = list_teacher_views(view_count)
    loader = PretrainLoader(
        model=model,
        sources=[_create_source(teacher_cache, views) for teacher_cache in teacher_caches],
        views=views,
        pooled_channels=teacher_caches[0].pooled_channels,
        image_sizes=list_training_sizes(model, config.augment, from_scratch=True),
    )
    rng = np.random.default_rng(config.seed)
    sample = loader.load_samples(rng.permutation(len(loader))[:REGRESSION_SAMPLE_COUNT], progress=0, rng=rng)
    job = TrainingJob(
        name=name,
        config=config,
        task=FeatureDistillationTask(model, sample),
        loader=loader,
        validator=NullValidator(),
        device_context=device_context,
        checkpoint_file=checkpoint_file,
    )
    return [metrics.loss for metrics in run_training(job)]


def list_teacher_views(view_count: int) -> list[AugmentationParams]:
    """Return the same crops on every call. The first is the whole image."""
    views = [AugmentationParams()]
    for seed in range(1, view_count):
        rng = np.random.default_rng(seed)
        crop_fraction = rng.uniform(MIN_TEACHER_CROP_FRACTION, 1)
        top, left = rng.uniform(0, 1 - crop_fraction, size=2).tolist()
        views.append(AugmentationParams(crop_fraction=crop_fraction, top=top, left=left))
    return views


def _create_source(teacher_cache: DenseFeatureCache, views: list[AugmentationParams]) -> PretrainSource:
    device_context = teacher_cache.device_context
    targets = [DeviceArray(teacher_cache.get_features(view), device_context) for view in views]
    teacher_cache.model.network.cpu()
    return PretrainSource(
        images=DeviceArray(teacher_cache.images.storage, device_context),
        image_indices=teacher_cache.images.indices,
        targets=targets,
    )


def _sample_student_params(view: AugmentationParams, rng: np.random.Generator) -> AugmentationParams:
    """Draw a crop inside `view`, a flip and a rotation."""
    crop_fraction = view.crop_fraction * rng.uniform(MIN_STUDENT_CROP_FRACTION, 1)
    top_offset, left_offset = rng.uniform(0, view.crop_fraction - crop_fraction, size=2).tolist()
    return AugmentationParams(
        crop_fraction=crop_fraction,
        top=view.top + top_offset,
        left=view.left + left_offset,
        flip=bool(rng.integers(2)),
        quarter_turns=int(rng.integers(4)),
    )


def flip_and_rotate_cells(flat_cells: Tensor, params: AugmentationParams) -> Tensor:
    """Orient [batch, cells * channels] as `params` orients an image. Return [batch, cells, channels]."""
    cells = flat_cells.unflatten(1, (TARGET_MAP_SIZE, TARGET_MAP_SIZE, -1))
    if params.flip:
        cells = cells.flip(2)
    return cells.rot90(params.quarter_turns, dims=(1, 2)).flatten(1, 2)
