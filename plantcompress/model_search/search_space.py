"""Select the students and the teacher of a search from its limits and this machine's measured throughput."""

from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import product
from typing import Any

from plantcompress.model_search.budget import ModelLimits
from plantcompress.models.builder import create_model
from plantcompress.models.complexity import count_gflops
from plantcompress.models.model import Model
from plantcompress.pipeline.cost_model import DatasetSize
from plantcompress.pipeline.defaults import choose_augment, compute_fine_tuning_epochs, should_freeze_stem
from plantcompress.stages.footprint import estimate_footprint
from plantcompress.targets import TARGETS
from plantcompress.training.frozen_stem import freeze_stem
from plantcompress.training.resolution import compute_mean_pixel_count
from plantcompress.training.step_benchmark import measure_training_throughput
from plantcompress.training.throughput import estimate_encoding_speed

# In ascending order of size.
PACKAGED_ARCHS = ("leafnet2-xs", "leafnet2-s", "leafnet2-m")
IMAGENET_ARCHS = ("mobilenetv3_small_100.lamb_in1k", "mobilenetv3_large_100.ra_in1k")
IMAGE_SIZES = (32, 48, 64, 80, 96, 112, 128, 144, 160, 192)
# Below this size, pruning channels loses less accuracy than a smaller input does.
MIN_PREFERRED_IMAGE_SIZE = 64
# From this size, a larger network gains more than a larger input does.
SUFFICIENT_IMAGE_SIZE = 128
# Augmentation, the optimizer and validation add this to the forward and backward passes.
TRAINING_OVERHEAD_FACTOR = 1.25

# A network within this multiple of `max_size` is not pruned: `quantize` stores a few layers as int4.
MAX_UNPRUNED_SIZE_RATIO = 1.12
# A network beyond this multiple of a limit loses too much to pruning.
MAX_PRUNED_RATIO = 2.4
# The input is the largest at which the time allows this fraction of the default epochs.
MIN_IMAGENET_EPOCH_FRACTION = 0.7
# Up to `SUFFICIENT_IMAGE_SIZE`, a larger packaged network or input gains more than epochs do.
MIN_SMALL_INPUT_EPOCH_FRACTION = 0.3
MIN_LARGE_INPUT_EPOCH_FRACTION = 1.2

TEACHER_ARCH = "dinov2-s"
TEACHER_IMAGE_SIZES = (168, 140, 112)
# `augment: transfer` needs one view. Other augmentation distills only on the cached views.
PACKAGED_VIEW_COUNTS = (1,)
IMAGENET_VIEW_COUNTS = (8, 6, 4, 3, 2)


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """A network that the search may train, with its estimated cost and its training speed."""

    arch: str
    image_size: int
    size_bytes: float
    ram_bytes: float
    gflops: float
    images_per_second: float

    @property
    def name(self) -> str:
        return self.arch.partition("_100")[0]

    @property
    def is_packaged(self) -> bool:
        return self.arch in PACKAGED_ARCHS

    def get_stage_values(self) -> dict[str, Any]:
        """Return the recipe keys with which a stage creates this network."""
        return {"arch": self.arch, "image_size": self.image_size}

    def compute_limit_ratio(self, limits: ModelLimits) -> float:
        """Return the largest of the costs as a multiple of its limit."""
        return max(self.size_bytes / limits.max_size, self.compute_activation_ratio(limits))

    def compute_activation_ratio(self, limits: ModelLimits) -> float:
        """Return the larger of the two ratios that depend on the input size."""
        return max(self.ram_bytes / limits.max_ram, self.gflops / limits.max_gflops)

    def needs_pruning(self, limits: ModelLimits) -> bool:
        is_too_large = self.size_bytes > MAX_UNPRUNED_SIZE_RATIO * limits.max_size
        return is_too_large or self.compute_activation_ratio(limits) > 1


@dataclass(frozen=True)
class TeacherChoice:
    """The input size of a DINOv2-S linear probe, and its number of cached views of each training image."""

    image_size: int
    view_count: int


@dataclass(frozen=True, kw_only=True)
class SearchSpace:
    dataset_size: DatasetSize
    source_image_size: int
    """The typical size of the image files in pixels. A larger input adds no information."""
    limits: ModelLimits
    target: str
    _pixels_per_second: dict[tuple[str, bool], float] = field(default_factory=dict)

    def select_students(self, training_seconds: float) -> list[Candidate]:
        """Return the networks worth a trial, smallest first, each at the largest input that time allows."""
        # Full-integer targets have no kernels for MobileNetV3's hard-swish and squeeze-and-excitation.
        archs = PACKAGED_ARCHS if TARGETS[self.target].is_full_integer else PACKAGED_ARCHS + IMAGENET_ARCHS
        min_image_size = min(MIN_PREFERRED_IMAGE_SIZE, self._list_image_sizes()[-1])
        students: list[Candidate] = []
        for arch in archs:
            student = self.create_candidate(arch, min_image_size)
            if students and student.compute_limit_ratio(self.limits) > MAX_PRUNED_RATIO:
                break
            if students and not self._is_affordable(student, training_seconds):
                continue
            student = self._enlarge_input(student, training_seconds)
            if student.is_packaged and not student.needs_pruning(self.limits):
                # A smaller network competes only if the time gives it a usefully larger input.
                students = [
                    smaller
                    for smaller in students
                    if student.image_size < min(smaller.image_size, SUFFICIENT_IMAGE_SIZE)
                ]
            students.append(student)
        return students

    def select_teacher(self, student: Candidate, encoding_seconds: float) -> TeacherChoice | None:
        """Return the teacher at the largest input size whose views can be encoded in `encoding_seconds`."""
        image_sizes = [size for size in TEACHER_IMAGE_SIZES if size <= self.source_image_size]
        if not image_sizes or encoding_seconds <= 0:
            return None
        model = create_model(TEACHER_ARCH, self.dataset_size.classes, image_sizes[-1])
        speed = estimate_encoding_speed(model, self.dataset_size.train_count)
        pixels_per_second = speed.images_per_second * image_sizes[-1] ** 2
        pixel_budget = (encoding_seconds - speed.setup_seconds) * pixels_per_second
        view_counts = PACKAGED_VIEW_COUNTS if student.is_packaged else IMAGENET_VIEW_COUNTS
        for image_size, view_count in product(image_sizes, view_counts):
            # Validation images are encoded twice, and the report scores in float32, which is slower.
            image_count = view_count * self.dataset_size.train_count + 3 * self.dataset_size.eval_count
            if image_count * image_size**2 <= pixel_budget:
                return TeacherChoice(image_size, view_count)
        return None

    def create_candidate(self, arch: str, image_size: int, width: float | None = None) -> Candidate:
        classes = self.dataset_size.classes
        model = create_model(arch, classes, image_size, width)
        footprint = estimate_footprint(model, self.target)
        gflops = count_gflops(model)
        return Candidate(
            arch=arch,
            image_size=image_size,
            size_bytes=footprint.size_bytes,
            ram_bytes=footprint.ram_bytes,
            gflops=gflops,
            images_per_second=self._estimate_training_speed(model),
        )

    def _estimate_training_speed(self, model: Model) -> float:
        """Return the images per second of fine-tuning. Measurements are reused across input sizes."""
        arch = model.metadata.arch
        image_size = model.metadata.image_size
        has_frozen_stem = should_freeze_stem(arch, image_size, self.dataset_size.train_count)
        if (arch, has_frozen_stem) not in self._pixels_per_second:
            with freeze_stem(model.network) if has_frozen_stem else nullcontext():
                images_per_second = measure_training_throughput(model) / TRAINING_OVERHEAD_FACTOR
            self._pixels_per_second[arch, has_frozen_stem] = images_per_second * image_size**2
        augment = choose_augment(is_tiny_fine_tuning=arch in PACKAGED_ARCHS)
        mean_pixel_count = compute_mean_pixel_count(image_size, augment, from_scratch=False)
        return self._pixels_per_second[arch, has_frozen_stem] / mean_pixel_count

    def _list_image_sizes(self) -> list[int]:
        return [size for size in IMAGE_SIZES if size <= self.source_image_size] or [IMAGE_SIZES[0]]

    def _enlarge_input(self, student: Candidate, training_seconds: float) -> Candidate:
        """Return `student` at the largest input size that the limits and the time allow."""
        for image_size in self._list_image_sizes():
            if image_size <= student.image_size:
                continue
            candidate = self.create_candidate(student.arch, image_size)
            # Pruning for size also reduces the other costs.
            allowed_ratio = (
                max(1, candidate.size_bytes / self.limits.max_size / MAX_UNPRUNED_SIZE_RATIO) ** 0.5
            )
            if candidate.compute_activation_ratio(self.limits) > allowed_ratio:
                break
            if not self._is_affordable(candidate, training_seconds):
                break
            student = candidate
        return student

    def _is_affordable(self, candidate: Candidate, training_seconds: float) -> bool:
        train_count = self.dataset_size.train_count
        if not candidate.is_packaged:
            epoch_fraction = MIN_IMAGENET_EPOCH_FRACTION
        elif candidate.image_size <= SUFFICIENT_IMAGE_SIZE:
            epoch_fraction = MIN_SMALL_INPUT_EPOCH_FRACTION
        else:
            epoch_fraction = MIN_LARGE_INPUT_EPOCH_FRACTION
        epochs = epoch_fraction * compute_fine_tuning_epochs(candidate.arch, train_count)
        return epochs * train_count / candidate.images_per_second <= training_seconds
