"""The image sizes and view counts of training. The cost model reads them too, so this imports no torch."""

from statistics import fmean

LINEAR_PROBE_VIEW_COUNT = 4
# Early steps learn as much from small images as from full-size ones, in a fraction of the time.
PROGRESSIVE_SIZE_FRACTIONS = [0.5, 0.625, 0.75, 0.875]
FINE_TUNING_SIZE_FRACTIONS = PROGRESSIVE_SIZE_FRACTIONS[-1:]
# The crops of `augment: transfer` enlarge a leaf, so at 7/8 of the size it has the scale of inference.
# The repeats leave a tenth of the steps for the full size.
TRANSFER_SIZE_FRACTIONS = sorted(3 * PROGRESSIVE_SIZE_FRACTIONS[1:])
# A smaller input loses faint lesions at those fractions.
MIN_TRANSFER_IMAGE_SIZE = 112
MIN_PROGRESSIVE_SIZE = 48
IMAGE_SIZE_MULTIPLE = 8


def list_progressive_sizes(image_size: int, augment: str, from_scratch: bool) -> list[int]:
    """Return the image sizes of progressive resizing, in pixels. Each gets an equal fraction of the steps.

    The last is exactly `image_size`.
    """
    if augment not in ("light", "standard", "transfer"):
        return [image_size]
    if from_scratch:
        fractions = PROGRESSIVE_SIZE_FRACTIONS
    elif augment == "transfer" and image_size >= MIN_TRANSFER_IMAGE_SIZE:
        fractions = TRANSFER_SIZE_FRACTIONS
    else:
        fractions = FINE_TUNING_SIZE_FRACTIONS
    reduced_sizes = [
        max(MIN_PROGRESSIVE_SIZE, IMAGE_SIZE_MULTIPLE * round(fraction * image_size / IMAGE_SIZE_MULTIPLE))
        for fraction in fractions
    ]
    return [min(size, image_size) for size in reduced_sizes] + [image_size]


def compute_mean_pixel_count(image_size: int, augment: str, from_scratch: bool) -> float:
    """Return the pixels of one training image, averaged over the steps of progressive resizing."""
    return fmean(size**2 for size in list_progressive_sizes(image_size, augment, from_scratch))
