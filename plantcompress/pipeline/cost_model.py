"""Estimate the time and disk space of a recipe, for `--dry-run` and `search`.

Costs are in effective GFLOPs: the GFLOPs of a large matrix product that takes equally long.
"""

import json
import math
import platform
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from plantcompress.cache import compute_digest, get_or_compute_text, hash_source_code
from plantcompress.concurrency import get_cpu_count
from plantcompress.data.image_index import CROP_HEADROOM
from plantcompress.data.samples import Sample
from plantcompress.data.sources import list_samples
from plantcompress.data.splits import SPLIT_FRACTIONS, TRAIN, VAL
from plantcompress.errors import InputError
from plantcompress.evaluation.robustness import CORRUPTIONS, ROBUSTNESS_SAMPLE_COUNT
from plantcompress.models.registry import is_transformers_arch
from plantcompress.pipeline.base_network import resolve_base_network
from plantcompress.pipeline.config_resolution import resolve_config
from plantcompress.pipeline.graph import Node
from plantcompress.recipe.config import QuantizeConfig, StageConfig, TrainConfig
from plantcompress.recipe.paths import SYNTHETIC_DATASETS
from plantcompress.recipe.schema import DataSpec, LoadSpec, NetworkSpec, RecipeSpec
from plantcompress.reporting.number_formats import format_size
from plantcompress.training.resolution import LINEAR_PROBE_VIEW_COUNT, compute_mean_pixel_count

ASSUMED_IMAGE_COUNT = 10_000
ASSUMED_CLASS_COUNT = 10
# The cost of a training step, in forward passes.
FORWARD_PASSES_PER_STEP = 3
# The cost of evaluating one image, in forward passes: it runs in float32, at about a third of the throughput.
FORWARD_PASSES_PER_EVALUATION = 2.5
DECODING_GFLOPS_PER_IMAGE = 0.12
# Augmentation and the optimizer step, in each epoch.
STEP_OVERHEAD_GFLOPS_PER_IMAGE = 0.04
EXPORT_BASE_GFLOPS = 400
EXPORT_GFLOPS_PER_PARAMETER = 1e-4
# A float32 value in the ONNX file and in the weights file, both in the cache and in the run directory.
DISK_BYTES_PER_PARAMETER = 16


@dataclass(frozen=True, kw_only=True)
class ComputeCost:
    """The size of a network, and the cost of its forward pass on one image of `image_size` pixels."""

    parameter_count: float
    gflops: float
    int8_bytes: float
    effective_gflops: float
    feature_count: float
    image_size: int


@dataclass(frozen=True, kw_only=True)
class DatasetSize:
    """The size of a dataset before it is opened. `train_count` is an estimate."""

    image_count: int
    train_count: int
    classes: list[str]

    @property
    def eval_count(self) -> int:
        """The number of validation and test images."""
        return self.image_count - self.train_count


@dataclass(frozen=True, kw_only=True)
class RunEstimate:
    """The result of `--dry-run`. The field names are those of its JSON output."""

    photos: int
    photos_counted: bool
    seconds: int
    disk_bytes: int
    left_out: list[str]
    """The models whose architecture is unknown until their files are loaded."""

    def __str__(self) -> str:
        images = f"{self.photos:,} images" if self.photos_counted else f"an assumed {self.photos:,} images"
        exclusions = f", excluding {', '.join(self.left_out)}" if self.left_out else ""
        return (
            f"Estimate for {images} on this machine, with an empty cache{exclusions}: "
            f"{timedelta(seconds=self.seconds)} and {format_size(self.disk_bytes)} of disk space."
        )


def get_compute_cost(arch: str, width: float | None, image_size: int, classes: list[str]) -> ComputeCost:
    """Return the cost of an architecture. Only a cache miss imports torch."""

    def profile_as_json() -> str:
        from plantcompress.training.throughput import profile_architecture

        return json.dumps(profile_architecture(arch, width, image_size, classes))

    code_hash = hash_source_code(("models", "training"), ("torch", "timm"))
    cache_key = compute_digest(arch, width, image_size, classes, code_hash)
    return ComputeCost(**json.loads(get_or_compute_text("cost", cache_key, profile_as_json)))


def get_machine_throughput(device: str = "auto") -> float:
    """Return the effective GFLOPs per second of `device`, "auto" or "cpu", measured once and cached.

    Decoding, export and evaluation always run on the CPU.
    """

    def measure_as_text() -> str:
        from plantcompress.training.throughput import measure_gflops_per_second

        return str(measure_gflops_per_second(device))

    cache_key = compute_digest(platform.uname(), get_cpu_count(), device)
    return float(get_or_compute_text("throughput", cache_key, measure_as_text))


def estimate_epoch_gflops(
    cost: ComputeCost, train_count: int, from_scratch: bool, augment: str = "standard"
) -> float:
    """Return the mean cost of one epoch over `train_count` images, with progressive resizing."""
    area_fraction = compute_mean_pixel_count(cost.image_size, augment, from_scratch) / cost.image_size**2
    network_gflops = FORWARD_PASSES_PER_STEP * cost.effective_gflops * area_fraction
    return train_count * (network_gflops + STEP_OVERHEAD_GFLOPS_PER_IMAGE)


def estimate_stage_overhead_gflops(cost: ComputeCost, eval_count: int = 0) -> float:
    """Return the cost of exporting a model and evaluating it on `eval_count` images, with corruptions."""
    export_gflops = EXPORT_BASE_GFLOPS + EXPORT_GFLOPS_PER_PARAMETER * cost.parameter_count
    corrupted_count = len(CORRUPTIONS) * min(ROBUSTNESS_SAMPLE_COUNT, eval_count)
    gflops_per_image = FORWARD_PASSES_PER_EVALUATION * cost.effective_gflops
    return export_gflops + gflops_per_image * (eval_count + corrupted_count)


def estimate_dataset_size(samples: list[Sample]) -> DatasetSize:
    """Count `samples` and their classes, and estimate the size of the training split."""
    splits = [sample.split for sample in samples]
    train_count: float = splits.count("train")
    if "val" not in splits:
        # The validation split will be taken from the given training split.
        train_count *= SPLIT_FRACTIONS[TRAIN] / (SPLIT_FRACTIONS[TRAIN] + SPLIT_FRACTIONS[VAL])
    train_count += SPLIT_FRACTIONS[TRAIN] * splits.count(None)
    return DatasetSize(
        image_count=len(samples),
        train_count=max(1, round(train_count)),
        classes=sorted({sample.label for sample in samples}),
    )


def estimate_run(nodes: list[Node], recipe_spec: RecipeSpec) -> RunEstimate:
    """Estimate building `nodes` with an empty cache. A pruned model is counted at the cost of its parent."""
    counted_size = _find_dataset_size(recipe_spec.data)
    size = counted_size or _create_assumed_dataset_size()
    seconds = DECODING_GFLOPS_PER_IMAGE * size.image_count / get_machine_throughput("cpu")
    disk_bytes = 0.0
    max_image_size = recipe_spec.data.image_size
    costs: dict[str, ComputeCost] = {}
    cached_view_counts: dict[str, int] = {}
    encoder_throughputs: dict[str, float] = {}

    for node in nodes:
        root_spec = node.root.spec
        if not isinstance(root_spec, LoadSpec | NetworkSpec) or not _has_known_architecture(root_spec):
            continue
        network = resolve_base_network(node, recipe_spec)
        config = resolve_config(node, recipe_spec, size.train_count)
        max_image_size = max(max_image_size, config.image_size)
        try:
            cost = get_compute_cost(network.arch, root_spec.width, config.image_size, size.classes)
        except InputError:  # Some networks cannot be built on the meta device.
            continue
        costs[node.name] = cost
        from_scratch = network.from_scratch and node.parent is None
        seconds += _estimate_stage_seconds(config, cost, size, from_scratch=from_scratch)
        disk_bytes += DISK_BYTES_PER_PARAMETER * cost.parameter_count
        for name, view_count in _count_cached_views(node, config).items():
            if name in costs:
                cached_view_counts[name] = max(cached_view_counts.get(name, 0), view_count)
                encoder_throughputs[name] = _get_stage_throughput(config)

    for name, view_count in cached_view_counts.items():
        forward_pass_count = view_count * size.train_count
        seconds += forward_pass_count * costs[name].effective_gflops / encoder_throughputs[name]
        # Features are cached in float16, logits in float32.
        disk_bytes += forward_pass_count * (2 * costs[name].feature_count + 4 * len(size.classes))
    # Every image is cached with headroom for cropping, and evaluation images again at the input size.
    disk_bytes += 3 * max_image_size**2 * (CROP_HEADROOM**2 * size.image_count + size.eval_count)
    return RunEstimate(
        photos=size.image_count,
        photos_counted=counted_size is not None,
        seconds=round(seconds),
        disk_bytes=round(disk_bytes),
        left_out=[node.name for node in nodes if node.name not in costs],
    )


def _find_dataset_size(data_spec: DataSpec) -> DatasetSize | None:
    """Return the size of the dataset, or None if it is absent or would have to be downloaded."""
    path = data_spec.path
    if path and (path in SYNTHETIC_DATASETS or Path(path).exists()):
        return estimate_dataset_size(list_samples(data_spec))
    return None


def _create_assumed_dataset_size() -> DatasetSize:
    return DatasetSize(
        image_count=ASSUMED_IMAGE_COUNT,
        train_count=round(ASSUMED_IMAGE_COUNT * SPLIT_FRACTIONS[TRAIN]),
        classes=[str(index) for index in range(ASSUMED_CLASS_COUNT)],
    )


def _has_known_architecture(spec: LoadSpec | NetworkSpec) -> bool:
    """Return False for a factory network, and for a model directory, whose network may have been pruned."""
    if isinstance(spec, LoadSpec) and (spec.factory or Path(str(spec.weights)).is_dir()):
        return False
    return spec.arch is not None and not is_transformers_arch(spec.arch)


def _is_linear_probe(config: StageConfig) -> bool:
    return isinstance(config, TrainConfig) and config.freeze == "encoder"


def _get_stage_throughput(config: StageConfig) -> float:
    return get_machine_throughput("cpu" if config.device == "cpu" else "auto")


def _estimate_stage_seconds(
    config: StageConfig, cost: ComputeCost, size: DatasetSize, from_scratch: bool
) -> float:
    """Return the time of training, export and evaluation. The feature cache is counted separately."""
    seconds = estimate_stage_overhead_gflops(cost, size.eval_count) / get_machine_throughput("cpu")
    if isinstance(config, QuantizeConfig):
        seconds *= 2
    training = config.get_training_config()
    if training and not _is_linear_probe(config):
        epoch_gflops = estimate_epoch_gflops(cost, size.train_count, from_scratch, training.augment)
        training_seconds = training.epochs * epoch_gflops / _get_stage_throughput(config)
        seconds += min(training_seconds, training.max_seconds or math.inf)
    return seconds


def _count_cached_views(node: Node, config: StageConfig) -> dict[str, int]:
    """Return the views of each training image that the stage puts in the feature cache, by encoder name."""
    view_counts: dict[str, int] = {}
    training = config.get_training_config()
    if training is None:
        return view_counts
    if _is_linear_probe(config):
        view_counts[node.name] = 1 if training.augment == "none" else LINEAR_PROBE_VIEW_COUNT
    if node.teacher and training.distillation:
        view_counts[node.teacher.name] = training.distillation.views
    return view_counts
