"""Compare distillation speed with a plain PyTorch loop and torchdistill, on the same models and data.

    python benchmarks/distilling.py data/plantvillage --work DIR

Each side has its best start at the size of `leafnet2-s`: plantcompress has its packaged weights, and the
peers, which have no pretrained network of that size, train the same architecture from random weights.

plantcompress is timed end to end from an empty cache: decoding, the teacher's forward pass, its linear probe
and training. Its throughput is extrapolated from its longest run. The peers would take hours, so each is
timed on a subset and extrapolated, without the probe. Their epochs to the target accuracy are a lower bound,
from plantcompress's loop with their start and their optimizer, AdamW, for as many epochs as `--minutes`
leaves: one more than that if it misses the target, and as many as plantcompress needs otherwise.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import torch
from stage_configs import resolve_stage_config
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, RandomSampler, Subset
from torchdistill.core.distillation import DistillationBox
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from plantcompress.console import configure_logging
from plantcompress.data.dataset import Dataset
from plantcompress.data.dataset_loading import open_dataset
from plantcompress.models.builder import create_model
from plantcompress.models.model import Model
from plantcompress.recipe.config import TrainConfig
from plantcompress.recipe.schema import DataSpec
from plantcompress.reporting.markdown import render_table
from plantcompress.training.device import configure_allocator
from plantcompress.training.trainer import Trainer

TEACHER_ARCH = "resnet50.a1_in1k"
STUDENT_ARCH = "leafnet2-s"
BATCH_SIZE = 64
PEER_LEARNING_RATE = 3e-3
PEER_TRAINING_KEYS = {"pretrained": False, "optimizer": "adamw", "lr": PEER_LEARNING_RATE}
TEMPERATURE = 2.0
SOFT_WEIGHT = 0.5
THROUGHPUT_EPOCHS = 20
CANDIDATE_EPOCHS = (2, 3, 5, 8)
TARGET_ACCURACY = 0.97
PEER_SUBSET_SIZE = 512
TEACHER_STAGE = {
    "train": {
        "arch": TEACHER_ARCH,
        "freeze": "encoder",
        "epochs": 10,
        "batch_size": 256,
        "optimizer": "adamw",
        "lr": 1e-3,
        "augment": "none",
    }
}


@dataclass(frozen=True, kw_only=True)
class Experiment:
    """The dataset and the probed teacher that all implementations share."""

    dataset: Dataset
    teacher: Model
    work_directory: Path
    setup_seconds: float

    @property
    def train_count(self) -> int:
        return len(self.dataset.split_indices["train"])

    def create_student(self, pretrained: bool) -> Model:
        image_size = self.teacher.metadata.image_size
        return create_model(STUDENT_ARCH, self.dataset.classes, image_size, pretrained=pretrained)


@dataclass(frozen=True, kw_only=True)
class TrainingResult:
    epochs: int
    val_accuracy: float
    epoch_seconds: float


@dataclass(frozen=True, kw_only=True)
class Timing:
    """The time to train on the whole dataset. The first epoch includes any set-up."""

    first_epoch_seconds: float
    later_epoch_seconds: float

    def extrapolate_seconds(self, epochs: int) -> float:
        return self.first_epoch_seconds + (epochs - 1) * self.later_epoch_seconds


def create_experiment(dataset_directory: Path, image_size: int, work_directory: Path) -> Experiment:
    """Decode the dataset and fit the teacher's linear probe."""
    start_time = time.monotonic()
    dataset = open_dataset(DataSpec(path=str(dataset_directory)), image_size)
    teacher = create_model(TEACHER_ARCH, dataset.classes, image_size, pretrained=True)
    config = resolve_stage_config([TEACHER_STAGE], TrainConfig, len(dataset.split_indices["train"]))
    Trainer("teacher", config.training, dataset, work_directory / "probe.checkpoint").train_head(teacher)
    setup_seconds = time.monotonic() - start_time
    return Experiment(
        dataset=dataset, teacher=teacher, work_directory=work_directory, setup_seconds=setup_seconds
    )


def distill_with_plantcompress(
    experiment: Experiment, epochs: int, training_keys: dict[str, Any]
) -> TrainingResult:
    """Distill a new student. Feature matching is disabled, because the peers match only the logits."""
    shared_keys = {
        "arch": STUDENT_ARCH,
        "epochs": epochs,
        "batch_size": BATCH_SIZE,
        "temperature": TEMPERATURE,
        "soft_weight": SOFT_WEIGHT,
        "feature_weight": 0,
        "views": 1,
    }
    stages: list[dict[str, Any]] = [TEACHER_STAGE, {"distill": shared_keys | training_keys}]
    config = resolve_stage_config(stages, TrainConfig, experiment.train_count)
    name = f"{'pretrained' if config.pretrained else 'from scratch'}, {epochs} epochs"
    checkpoint_file = experiment.work_directory / f"{name}.checkpoint"
    trainer = Trainer(name, config.training, experiment.dataset, checkpoint_file, experiment.teacher)

    torch.manual_seed(0)
    start_time = time.monotonic()
    student = experiment.create_student(pretrained=bool(config.pretrained))
    history = trainer.train(student, config.freeze, from_scratch=not config.pretrained, has_new_head=True)
    seconds = time.monotonic() - start_time
    val_accuracy = history[-1].val_accuracy or 0
    print(f"{name}: val accuracy {val_accuracy:.2%} in {seconds:.0f} s", flush=True)
    return TrainingResult(epochs=epochs, val_accuracy=val_accuracy, epoch_seconds=seconds / epochs)


def find_shortest_schedule(experiment: Experiment, deadline: float) -> TrainingResult:
    """Return the first run of `CANDIDATE_EPOCHS` at `TARGET_ACCURACY`, or the last before `deadline`."""
    result = distill_with_plantcompress(experiment, CANDIDATE_EPOCHS[0], {})
    for epochs in CANDIDATE_EPOCHS[1:]:
        end_time = time.monotonic() + epochs * result.epoch_seconds
        if result.val_accuracy >= TARGET_ACCURACY or end_time > deadline:
            break
        result = distill_with_plantcompress(experiment, epochs, {})
    return result


def estimate_peer_epochs(experiment: Experiment, shortest_run: TrainingResult, deadline: float) -> int:
    """Return a lower bound on the epochs that AdamW needs from random weights to reach `TARGET_ACCURACY`."""
    epochs = min(THROUGHPUT_EPOCHS, int((deadline - time.monotonic()) / shortest_run.epoch_seconds))
    if epochs < shortest_run.epochs:
        return shortest_run.epochs
    result = distill_with_plantcompress(experiment, epochs, PEER_TRAINING_KEYS)
    return epochs + 1 if result.val_accuracy < TARGET_ACCURACY else shortest_run.epochs


def extrapolate_timing(subset: Subset[Any], first_epoch_seconds: float, later_epoch_seconds: float) -> Timing:
    """Scale the epoch times on `subset` to the dataset from which it was drawn."""
    scale = len(cast(Sized, subset.dataset)) / len(subset)
    return Timing(
        first_epoch_seconds=scale * first_epoch_seconds, later_epoch_seconds=scale * later_epoch_seconds
    )


def time_plain_loop(teacher: nn.Module, student: nn.Module, subset: Subset[Any]) -> Timing:
    """Time one epoch of a PyTorch loop that runs the teacher on every batch."""
    start_time = time.monotonic()
    optimizer = torch.optim.AdamW(student.parameters(), lr=PEER_LEARNING_RATE)
    for images, labels in DataLoader(subset, BATCH_SIZE, shuffle=True):
        with torch.no_grad():
            teacher_probabilities = (teacher(images) / TEMPERATURE).softmax(dim=1)
        student_logits = student(images)
        student_log_probabilities = (student_logits / TEMPERATURE).log_softmax(dim=1)
        divergence = functional.kl_div(
            student_log_probabilities, teacher_probabilities, reduction="batchmean"
        )
        label_loss = functional.cross_entropy(student_logits, labels)
        loss = (1 - SOFT_WEIGHT) * label_loss + SOFT_WEIGHT * TEMPERATURE**2 * divergence
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    seconds = time.monotonic() - start_time
    return extrapolate_timing(subset, first_epoch_seconds=seconds, later_epoch_seconds=seconds)


def build_torchdistill_config(cache_directory: Path) -> dict[str, Any]:
    loss_arguments = {
        "student_module_path": ".",
        "student_module_io": "output",
        "teacher_module_path": ".",
        "teacher_module_io": "output",
        "temperature": TEMPERATURE,
        "alpha": 1 - SOFT_WEIGHT,
    }
    loss_term = {"criterion": {"key": "KDLoss", "kwargs": loss_arguments}, "weight": 1.0}
    return {
        "num_epochs": 2,
        "train_data_loader": {
            "dataset_id": "train",
            "sampler": {"class_or_func": RandomSampler},
            "kwargs": {"batch_size": BATCH_SIZE},
            "cache_output": str(cache_directory),
        },
        "teacher": {"forward_proc": "forward_batch_only", "requires_grad": False},
        "student": {"forward_proc": "forward_batch_only"},
        "optimizer": {"key": "AdamW", "kwargs": {"lr": PEER_LEARNING_RATE}},
        "criterion": {"key": "WeightedSumLoss", "kwargs": {"sub_terms": {"kd": loss_term}}},
    }


def time_torchdistill(
    teacher: nn.Module, student: nn.Module, subset: Subset[Any], cache_directory: Path
) -> Timing:
    """Time the epoch that writes torchdistill's teacher cache, and one that reads it."""
    box = DistillationBox(
        teacher_model=teacher,
        student_model=student,
        dataset_dict={"train": subset},
        train_config=build_torchdistill_config(cache_directory),
        device=torch.device("cpu"),
        device_ids=None,
        distributed=False,
        lr_factor=1,
    )

    def time_epoch() -> float:
        start_time = time.monotonic()
        box.pre_epoch_process(epoch=0)
        for images, labels, cache_entries in box.train_data_loader:
            box.post_forward_process(loss=box.forward_process(images, labels, cache_entries))
        return time.monotonic() - start_time

    first_epoch_seconds = time_epoch()
    later_epoch_seconds = time_epoch()
    return extrapolate_timing(
        subset, first_epoch_seconds=first_epoch_seconds, later_epoch_seconds=later_epoch_seconds
    )


def time_peers(experiment: Experiment, train_directory: Path) -> dict[str, Timing]:
    """Time each peer on the same random subset of the images in `train_directory`."""
    metadata = experiment.teacher.metadata
    transform = v2.Compose(
        [
            v2.RandomResizedCrop(metadata.image_size, scale=(0.5, 1)),
            v2.RandomHorizontalFlip(),
            v2.ToImage(),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize(metadata.mean, metadata.std),
        ]
    )
    train_dataset = ImageFolder(train_directory, transform)
    subset = Subset(train_dataset, torch.randperm(len(train_dataset))[:PEER_SUBSET_SIZE].tolist())
    # The peers run in PyTorch's default memory format.
    teacher = experiment.teacher.network.eval().to(memory_format=torch.contiguous_format)
    student = experiment.create_student(pretrained=False).network.train()
    return {
        "Plain loop": time_plain_loop(teacher, student, subset),
        "torchdistill": time_torchdistill(
            teacher, student, subset, experiment.work_directory / "torchdistill"
        ),
    }


def render_results(
    experiment: Experiment, run: TrainingResult, peer_timings: dict[str, Timing], peer_epochs: int
) -> str:
    """Return the table of throughput and of time to `TARGET_ACCURACY`, with plantcompress's speedups."""
    timing = Timing(
        first_epoch_seconds=experiment.setup_seconds + run.epoch_seconds,
        later_epoch_seconds=run.epoch_seconds,
    )
    full_seconds = timing.extrapolate_seconds(THROUGHPUT_EPOCHS)
    target_seconds = timing.extrapolate_seconds(run.epochs)
    has_reached_target = run.val_accuracy >= TARGET_ACCURACY
    sample_count = THROUGHPUT_EPOCHS * experiment.train_count
    target_cell = f"{target_seconds:,.0f} s, {run.epochs} epochs" if has_reached_target else "not reached"
    rows = [["plantcompress", f"{sample_count / full_seconds:,.0f}", "", target_cell, ""]]

    for name, peer_timing in peer_timings.items():
        peer_seconds = peer_timing.extrapolate_seconds(THROUGHPUT_EPOCHS)
        row = [name, f"{sample_count / peer_seconds:,.0f}", f"{peer_seconds / full_seconds:.1f}x"]
        if has_reached_target:
            peer_seconds = peer_timing.extrapolate_seconds(peer_epochs)
            row.append(f"{peer_seconds:,.0f} s, at least {peer_epochs} epochs")
            row.append(f"{peer_seconds / target_seconds:.1f}x")
        else:
            row += ["not measured", ""]
        rows.append(row)
    throughput_heading = f"Images per second, {THROUGHPUT_EPOCHS} epochs"
    target_heading = f"Time to {TARGET_ACCURACY:.0%} val accuracy"
    return render_table(["", throughput_heading, "Speedup", target_heading, "Speedup"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="Dataset with a train/ directory.")
    parser.add_argument("--work", type=Path, required=True, help="Directory for caches and checkpoints.")
    parser.add_argument("--image-size", type=int, default=96, help="Input size in pixels.")
    parser.add_argument("--minutes", type=float, default=14, help="No run starts that would end after this.")
    args = parser.parse_args()
    deadline = time.monotonic() + 60 * args.minutes
    configure_logging()
    configure_allocator()

    args.work.mkdir(parents=True, exist_ok=True)
    work_directory = Path(tempfile.mkdtemp(dir=args.work))
    os.environ["PLANTCOMPRESS_CACHE"] = str(work_directory / "cache")
    experiment = create_experiment(args.data, args.image_size, work_directory)

    print(f"plantcompress's set-up took {experiment.setup_seconds:.0f} s.", flush=True)
    peer_timings = time_peers(experiment, args.data / "train")
    shortest_run = find_shortest_schedule(experiment, deadline)
    peer_epochs = estimate_peer_epochs(experiment, shortest_run, deadline)
    print(render_results(experiment, shortest_run, peer_timings, peer_epochs))


if __name__ == "__main__":
    main()
