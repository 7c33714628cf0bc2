"""The distribution that each value of the recipe key `augment` denotes. This module imports no torch."""

from dataclasses import dataclass

# Crops and photometric changes slow convergence, and a large dataset needs them less. Their probability is
# FULLY_AUGMENTED_IMAGE_COUNT / dataset size + MIN_FULL_AUGMENTATION_PROBABILITY.
FULLY_AUGMENTED_IMAGE_COUNT = 4000
MIN_FULL_AUGMENTATION_PROBABILITY = 0.2


@dataclass(frozen=True, kw_only=True)
class AugmentationSpec:
    """The distribution of each image's transform, on every device. The default is the identity."""

    min_crop_fraction: float = 1.0
    flip_probability: float = 0.0
    rotation_probability: float = 0.0
    """The probability of drawing 0 to 3 quarter turns."""
    jpeg_probability: float = 0.0
    has_jitter: bool = False
    """Whether lighting varies."""
    mixing_probability: float = 0.0
    """The probability of CutMix or mixup in a step without a teacher."""
    has_exact_teacher_views: bool = True
    """If False, every image gets a random transform, and the teacher's outputs on any cached view of it."""
    recomputes_batch_norm: bool = False
    """Whether training ends by estimating the batch normalization statistics on unaugmented images."""

    def compute_full_probability(self, dataset_size: int) -> float:
        """Return the probability of anything beyond flips and rotations. Without jitter it is always 1."""
        if not self.has_jitter:
            return 1.0
        return min(1.0, FULLY_AUGMENTED_IMAGE_COUNT / dataset_size + MIN_FULL_AUGMENTATION_PROBABILITY)


AUGMENTATION_SPECS = {
    "none": AugmentationSpec(),
    "light": AugmentationSpec(
        min_crop_fraction=0.85, flip_probability=0.5, jpeg_probability=0.35, has_jitter=True
    ),
    "standard": AugmentationSpec(
        min_crop_fraction=0.72,
        flip_probability=0.5,
        rotation_probability=1,
        jpeg_probability=0.35,
        has_jitter=True,
    ),
    "transfer": AugmentationSpec(
        min_crop_fraction=0.65,
        flip_probability=0.5,
        rotation_probability=0.5,
        jpeg_probability=0.15,
        has_jitter=True,
        mixing_probability=0.6,
        has_exact_teacher_views=False,
        recomputes_batch_norm=True,
    ),
    "jpeg": AugmentationSpec(flip_probability=0.5, rotation_probability=1, jpeg_probability=0.7),
}


def get_augmentation_spec(augment: str) -> AugmentationSpec:
    """Return the spec of a value of the recipe key `augment`. For a paper's policy it is the identity."""
    return AUGMENTATION_SPECS.get(augment, AugmentationSpec())
