"""Training on a CUDA device. `PLANTCOMPRESS_TEST_DEVICE=cpu` runs the tests on a CPU, to check the tests.

This file uses no shared fixture and no syntax newer than Python 3.12, which GPU hosts often have.
"""

import os
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

import plantcompress
from plantcompress.data.dataset_loading import open_dataset
from plantcompress.data.synthetic import write_synthetic_dataset
from plantcompress.models.builder import create_model
from plantcompress.recipe.config import DistillationConfig, TrainingConfig
from plantcompress.recipe.schema import DataSpec
from plantcompress.training.augmentation import POLICIES
from plantcompress.training.device import create_device_context, is_cuda_usable
from plantcompress.training.image_loader import ImageLoader
from plantcompress.training.losses import ClassificationTask
from plantcompress.training.trainer import Trainer

DEVICE = os.environ.get("PLANTCOMPRESS_TEST_DEVICE", "cuda")
IMAGE_SIZE = 48
CONFIG = TrainingConfig(
    epochs=8,
    batch_size=16,
    optimizer="muon",
    lr=8e-3,
    min_lr=0,
    schedule="linear",
    warmup=0.05,
    gamma=0.9,
    weight_decay=0.05,
    augment="transfer",
    label_smoothing=0.1,
    balance="auto",
    seed=0,
    device=DEVICE,
    precision="auto",
    distillation=None,
)
DISTILLATION = DistillationConfig(
    temperature=2, soft_weight=0.5, divergence="forward", feature_weight=4, views=2
)
RECIPE_TEMPLATE = """
data: {{path: {directory}, image_size: {image_size}}}
defaults: {{device: {device}, allow_collapse: true}}
stages:
  - train:    {{arch: leafnet2-xs, epochs: 8, batch_size: 16}}
  - prune:    {{epochs: 2, views: 1}}
  - quantize: {{method: qat, epochs: 1, views: 1, max_drop: 1}}
"""

pytestmark = pytest.mark.skipif(DEVICE == "cuda" and not is_cuda_usable(), reason="requires a CUDA device")


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("leaves")
    write_synthetic_dataset(directory, images_per_class=60)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("PLANTCOMPRESS_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield directory


@pytest.fixture(scope="module")
def dataset(image_directory):
    return open_dataset(DataSpec(path=str(image_directory)), IMAGE_SIZE)


def create_student(dataset):
    torch.manual_seed(0)
    return create_model("leafnet2-xs", dataset.classes, IMAGE_SIZE, pretrained=True)


def sample_epoch(dataset, device):
    images = dataset.get_train_images()
    loader = ImageLoader(
        model=create_student(dataset),
        images=images,
        labels=images.labels,
        device_context=create_device_context(device),
        augment="transfer",
        image_sizes=[IMAGE_SIZE],
    )
    rng = np.random.default_rng(0)
    return loader.sample_epoch(rng.integers(len(images), size=(4, 32)), rng)


def test_batches_match_those_of_a_cpu(dataset):
    epoch = sample_epoch(dataset, DEVICE)
    cpu_epoch = sample_epoch(dataset, "cpu")
    for step in range(4):
        inputs = epoch.load_batch(step, progress=0).inputs
        assert inputs.device.type == DEVICE
        errors = (inputs.cpu() - cpu_epoch.load_batch(step, progress=0).inputs).abs()
        assert errors.mean((1, 2, 3)).max() < 0.1


@pytest.mark.skipif(DEVICE != "cuda", reason="only CUDA reports synchronization")
def test_step_does_not_synchronize_with_the_host(dataset):
    epoch = sample_epoch(dataset, DEVICE)
    device_context = epoch.loader.device_context
    task = ClassificationTask(epoch.loader.model.network, label_smoothing=0.1).train()
    device_context.move_module(task)
    epoch.load_batch(0, progress=0)  # The first step uploads the constants.

    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = task(epoch.load_batch(1, progress=0))
        loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")

    assert all(values.is_cuda for values in epoch.plan[:4])
    assert loss.isfinite()


@pytest.mark.parametrize(("augment", "precision"), [("transfer", "auto"), ("standard", "float32")])
def test_student_of_a_linear_probe_learns(dataset, tmp_path, augment, precision):
    config = replace(CONFIG, augment=augment, precision=precision)
    teacher = create_student(dataset)
    Trainer("probe", replace(config, optimizer="adamw"), dataset, tmp_path / "probe").train_head(teacher)
    trainer = Trainer(
        "student", replace(config, distillation=DISTILLATION), dataset, tmp_path / "student", teacher
    )

    history = trainer.train(create_student(dataset), has_new_head=True)

    assert history[-1].val_accuracy > 2 / len(dataset.classes)


@pytest.mark.parametrize("augment", POLICIES)
def test_policy_of_a_paper_trains(dataset, tmp_path, augment):
    trainer = Trainer("student", replace(CONFIG, augment=augment, epochs=2), dataset, tmp_path / "student")
    history = trainer.train(create_student(dataset), has_new_head=True)
    assert history[1].loss < history[0].loss


def test_resumed_training_is_bit_identical(dataset, tmp_path):
    def train_student(name):
        model = create_student(dataset)
        Trainer(name, replace(CONFIG, epochs=2), dataset, tmp_path / name).train(model)
        return model.network.state_dict()

    def interrupt_after_checkpoint(*_):
        if (tmp_path / "resumed").exists():
            raise KeyboardInterrupt

    with register_optimizer_step_pre_hook(interrupt_after_checkpoint), pytest.raises(KeyboardInterrupt):
        train_student("resumed")

    torch.testing.assert_close(train_student("resumed"), train_student("uninterrupted"), atol=0, rtol=0)


@pytest.mark.skipif(DEVICE != "cuda", reason="tests/integration runs these stages on a CPU")
def test_recipe_trains_prunes_and_quantizes(image_directory, dataset, tmp_path):
    for module_name in ("onnxruntime", "onnxscript", "torchao", "torch_pruning", "neural_compressor"):
        pytest.importorskip(module_name)
    recipe_file = tmp_path / "recipe.yaml"
    recipe_file.write_text(
        RECIPE_TEMPLATE.format(directory=image_directory, image_size=IMAGE_SIZE, device=DEVICE)
    )

    report = plantcompress.run(recipe_file, out=tmp_path / "run")

    assert report.model("quantize").accuracy > 2 / len(dataset.classes)
