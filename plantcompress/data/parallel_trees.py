"""Refuse directories that are versions of one dataset, and not classes: `original/rust`, `augmented/rust`."""

from collections import Counter, defaultdict
from collections.abc import Collection
from pathlib import Path

from plantcompress.data.labels import get_label_key
from plantcompress.data.samples import GENERIC_WORDS, split_words
from plantcompress.errors import InputError

# `apple/healthy` and `grape/healthy` are two classes. Only the names distinguish this from parallel trees.
CROP_NAMES = frozenset(
    """alfalfa almond apple apricot avocado banana barley basil bean beet blackgram blueberry brinjal broccoli
    cabbage cacao canola carrot cashew cassava cauliflower cherry chickpea chili chilli citrus cocoa coconut
    coffee corn cotton cowpea cucumber eggplant fig garlic ginger gourd grape grapevine groundnut guava
    jackfruit jamun lemon lentil lettuce lime maize mango melon millet oat okra olive onion orange paddy palm
    papaya pea peach peanut pear pepper pineapple plum pomegranate potato pumpkin radish rapeseed raspberry
    rice rose rye sorghum soy soybean spinach squash strawberry sugarcane sunflower tea tobacco tomato walnut
    watermelon wheat yam zucchini""".split()  # noqa: SIM905 - a list literal takes a hundred lines
)
ANNOTATION_WORDS = frozenset({"mask", "masks", "annotations", "labels", "thumbnails", "segmentation"})
MIN_SHARED_CLASS_COUNT = 2


def check_class_directories(root: Path, labels: Collection[str]) -> None:
    """Raise `InputError` if `labels`, which are directory paths below `root`, do not denote classes."""
    if len(labels) > 1 and all(label.lower() in {*GENERIC_WORDS, *ANNOTATION_WORDS} for label in labels):
        raise InputError(
            f"{root}: the directories {', '.join(sorted(labels))} are not classes. Segmentation and "
            "detection data is not supported. Use one directory for each class, or a table of labels."
        )
    trees = _find_parallel_trees(labels)
    if trees is not None:
        first_tree, second_tree = (root / tree for tree in trees)
        raise InputError(
            f"{first_tree} and {second_tree} have the same class names, so each class would be counted "
            "twice. Set data.path to one of them. To merge them, map the nested names (DIRECTORY/CLASS) in "
            "data.class_names; if they are different classes, list them in data.classes."
        )


def _find_parallel_trees(labels: Collection[str]) -> tuple[str, str] | None:
    """Return two directories, not of different crops, that share most of their class names."""
    names_by_tree = defaultdict(set)
    for label in sorted(labels):
        tree, _, name = label.rpartition("/")
        names_by_tree[tree].add(get_label_key(name))
    has_several_crops = len(set(map(_find_crop_names, names_by_tree)) - {frozenset()}) > 1
    first_trees: dict[tuple[frozenset[str], str], str] = {}
    for tree, names in names_by_tree.items():
        crops = _find_crop_names(tree) if has_several_crops else frozenset()
        shared_counts = Counter(first_trees.setdefault((crops, name), tree) for name in sorted(names))
        for other_tree, shared_count in shared_counts.items():
            smaller_count = min(len(names), len(names_by_tree[other_tree]))
            if other_tree != tree and shared_count >= max(MIN_SHARED_CLASS_COUNT, smaller_count / 2):
                return other_tree, tree
    return None


def _find_crop_names(name: str) -> frozenset[str]:
    singulars = (word.removesuffix(suffix) for word in split_words(name) for suffix in ("", "s", "es"))
    return CROP_NAMES.intersection(singulars)
