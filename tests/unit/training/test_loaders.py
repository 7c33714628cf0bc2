from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import create_test_image
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from plantcompress.data.storage import ImageSubset, MemmapArray
from plantcompress.models.builder import create_model
from plantcompress.recipe.config import DistillationConfig
from plantcompress.training.augmentation import POLICIES, list_fixed_views
from plantcompress.training.device import DeviceContext
from plantcompress.training.feature_cache import FeatureCache
from plantcompress.training.image_loader import CHUNKS_PER_BATCH, BatchPlan, ImageLoader
from plantcompress.training.losses import ClassificationTask, DistillationTask
from plantcompress.training.teacher_outputs import compute_teacher_outputs


class SimulatedAcceleratorContext(DeviceContext):
    """Selects the kernels of an accelerator, and keeps arrays in memory, on any `device`."""

    is_cpu = False

    def get_free_memory_bytes(self):
        return 2**30


CPU_CONTEXT = DeviceContext(torch.device("cpu"), use_bfloat16=False)
ACCELERATOR_CONTEXT = SimulatedAcceleratorContext(torch.device("cpu"), use_bfloat16=False)
CLASSES = ["a", "b"]
IMAGE_SIZE = 32


def create_image_subset(file, seeds, stored_size):
    np.save(file, np.stack([create_test_image(seed, stored_size) for seed in seeds]))
    return ImageSubset(MemmapArray(file), np.arange(len(seeds)), np.zeros(len(seeds), np.int64), ["a"])


def create_loader(model, images, augment):
    return ImageLoader(
        model=model,
        images=images,
        labels=images.labels,
        device_context=CPU_CONTEXT,
        augment=augment,
        image_sizes=[IMAGE_SIZE],
    )


def create_distillation_loader(directory, augment):
    """Return a loader of 16 labeled and 12 unlabeled images, whose model is also the teacher."""
    torch.manual_seed(0)
    model = create_model("leafnet", CLASSES, IMAGE_SIZE, width=0.25)
    labeled_images = create_image_subset(directory / "labeled.npy", range(16), stored_size=40)
    unlabeled_images = create_image_subset(directory / "unlabeled.npy", range(16, 28), stored_size=40)
    # With the initial batch normalization statistics, the logits hardly depend on the input.
    inputs = model.normalize_images(labeled_images.read_images(slice(None)))
    torch.optim.swa_utils.update_bn([inputs], model.network)

    def compute_outputs(images):
        teacher_cache = FeatureCache(model, images, str(images.storage.file), CPU_CONTEXT, "teacher")
        return compute_teacher_outputs(teacher_cache, list_fixed_views(5, augment), CLASSES)

    return replace(
        create_loader(model, labeled_images, augment),
        teacher_outputs=compute_outputs(labeled_images),
        teacher_chunk_count=3,
        unlabeled_outputs=compute_outputs(unlabeled_images),
    )


def create_distillation_task(network):
    config = DistillationConfig(
        temperature=2, soft_weight=0.5, divergence="forward", feature_weight=1, views=5
    )
    feature_count = network[10].in_features
    return DistillationTask(
        network,
        label_smoothing=0.1,
        config=config,
        head_name="10",
        projector=nn.Linear(feature_count, feature_count),
        feature_mean=torch.zeros(feature_count),
    )


def sample_epoch(loader, step_count):
    """Return an epoch in which each batch has all images, in order."""
    return loader.sample_epoch(np.tile(np.arange(len(loader)), (step_count, 1)), np.random.default_rng(0))


def load_batches(loader, step_count):
    epoch = sample_epoch(loader, step_count)
    return [epoch.load_batch(step, progress=0) for step in range(step_count)]


@pytest.mark.parametrize("augment", ["standard", *POLICIES])
def test_teacher_targets_match_the_views_in_the_batch(tmp_path, augment):
    loader = create_distillation_loader(tmp_path, augment)
    for batch in load_batches(loader, step_count=5):
        cached_logits = batch.teacher_targets.logits
        assert (len(batch.inputs), len(cached_logits), len(batch.labels)) == (28, 24, 16)
        assert torch.allclose(loader.model.network(batch.inputs[:24]), cached_logits, atol=1e-3)
    logits_by_view = loader.teacher_outputs.logits
    assert not np.allclose(logits_by_view[0].array, logits_by_view[2].array, atol=1e-2)


def test_transfer_reuses_the_targets_of_one_view_under_new_transforms(tmp_path):
    loader = create_distillation_loader(tmp_path, "none")
    loader = replace(loader, augment="transfer", teacher_chunk_count=CHUNKS_PER_BATCH, unlabeled_outputs=None)

    batches = load_batches(loader, step_count=2)

    for batch in batches:
        assert np.array_equal(batch.teacher_targets.logits, loader.teacher_outputs.logits[0].array)
        assert batch.mixed_fraction is None
    assert (batches[0].inputs != batches[1].inputs).flatten(1).any(1).all()


def test_jpeg_augmentation_compresses_most_images_and_crops_none(tmp_path):
    images = create_image_subset(tmp_path / "images.npy", seeds=[0], stored_size=IMAGE_SIZE)
    model = create_model("leafnet", CLASSES, IMAGE_SIZE, width=0.25)
    loader = create_loader(model, images, "jpeg")

    batches = load_batches(loader, step_count=60)

    # Sorted values are invariant to flips and rotations.
    original_values = model.normalize_images(images.read_images(slice(None))).flatten().sort().values
    errors = [(batch.inputs.flatten().sort().values - original_values).abs().mean() for batch in batches]
    uncompressed_count = errors.count(0)
    assert 8 < uncompressed_count < 30
    assert max(errors) < 0.1


def test_resident_arrays_give_the_batches_of_arrays_on_disk(tmp_path):
    loader = create_distillation_loader(tmp_path, "standard")
    (expected,) = load_batches(loader, step_count=1)

    (batch,) = load_batches(replace(loader, device_context=ACCELERATOR_CONTEXT), step_count=1)

    assert torch.equal(batch.teacher_targets.logits, expected.teacher_targets.logits)
    assert torch.equal(batch.teacher_targets.features, expected.teacher_targets.features)
    # The JPEG kernels differ by a few gray levels, each 1/64 here.
    assert (batch.inputs - expected.inputs).abs().mean((1, 2, 3)).max() < 0.1


@pytest.mark.parametrize("context_type", [DeviceContext, SimulatedAcceleratorContext])
def test_training_step_on_another_device_uses_no_cpu_tensor(tmp_path, context_type):
    """The meta device rejects operands from other devices, as a GPU does, and has no values to read."""
    meta_context = context_type(torch.device("meta"), use_bfloat16=False)
    loader = replace(create_distillation_loader(tmp_path, "standard"), device_context=meta_context)
    task = create_distillation_task(loader.model.network)
    meta_context.move_module(task)

    (batch,) = load_batches(loader, step_count=1)

    assert task(batch).is_meta


@pytest.mark.parametrize("has_teacher", [False, True])
def test_graph_traced_on_one_step_computes_every_other_step(tmp_path, has_teacher):
    """Tracing fails if a value is read on the host, and replay differs if anything else varies by step."""
    loader = replace(create_distillation_loader(tmp_path, "standard"), device_context=ACCELERATOR_CONTEXT)
    task = create_distillation_task(loader.model.network).train()
    if not has_teacher:
        loader = replace(loader, augment="transfer", teacher_outputs=None, unlabeled_outputs=None)
        loader = replace(loader, labels=np.arange(len(loader)) % 2)
        task = ClassificationTask(loader.model.network, label_smoothing=0.1).train()
    rng = np.random.default_rng(0)
    epoch = loader.sample_epoch(rng.integers(len(loader), size=(6, 8)), rng)

    def compute_gradients(batch):
        return torch.autograd.grad(task(batch), list(task.parameters()))

    def run_step(*plan_tensors):
        plan = BatchPlan(*plan_tensors)
        images = loader.stored_images.take(plan.image_indices)
        return compute_gradients(loader.create_batch(images, plan, IMAGE_SIZE))

    expected_gradients = [compute_gradients(epoch.load_batch(step, progress=0)) for step in range(6)]
    graph = make_fx(run_step)(*epoch.get_batch_plan(0))

    for step, expected in enumerate(expected_gradients):
        torch.testing.assert_close(tuple(graph(*epoch.get_batch_plan(step))), expected)
