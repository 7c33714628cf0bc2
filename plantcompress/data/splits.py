"""Hash-based train/val/test splits, which are stable when samples are added.

The unit of assignment is a cluster: a connected set of samples that share a group or are duplicates.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import xxhash

from plantcompress.data.duplicates import find_connected_components, find_equal_pairs
from plantcompress.data.image_index import ImageIndex
from plantcompress.data.pixel_cache import DigestArray
from plantcompress.data.samples import SPLITS, Sample
from plantcompress.data.storage import IndexArray

# Split IDs: indices into `SPLITS`.
TRAIN, VAL, TEST = range(3)
EXCLUDED = -1
# The recorded split of an image that no model has seen. It is above every split ID.
UNRECORDED = len(SPLITS)
SPLIT_FRACTIONS = {TRAIN: 0.7, VAL: 0.1, TEST: 0.2}


class SplitHash(NamedTuple):
    """A uniform hash `value` in [0, 1].

    A cluster takes the minimum over its samples, so a group name's hash has priority over a content hash.
    """

    is_content_hash: bool
    value: float


def split_indexed_samples(
    samples: list[Sample], image_index: ImageIndex, seed: int, recorded_splits: IndexArray | None = None
) -> IndexArray:
    """Apply `assign_splits` to the readable samples. The split ID of any other sample is `EXCLUDED`."""
    split_ids = np.full(len(samples), EXCLUDED)
    readable_indices = image_index.get_readable_indices()
    if len(readable_indices) > 0:
        split_ids[readable_indices] = assign_splits(
            samples=[samples[index] for index in readable_indices],
            digests=image_index.digests[readable_indices],
            near_duplicate_pairs=np.searchsorted(readable_indices, image_index.near_duplicate_pairs),
            seed=seed,
            recorded_splits=None if recorded_splits is None else recorded_splits[readable_indices],
        )
    return split_ids


def assign_splits(
    samples: list[Sample],
    digests: DigestArray,
    near_duplicate_pairs: IndexArray,
    seed: int,
    recorded_splits: IndexArray | None = None,
) -> IndexArray:
    """Return the split ID of each sample.

    Predefined val and test splits are kept, and those that are missing are taken from train. A cluster's
    split depends only on the hash of its group name or content, unless a class would have an empty split.
    A duplicate of a predefined val or test image stays in train.

    Args:
        samples: The samples. One with no predefined split counts as train.
        digests: The content digest of each sample.
        near_duplicate_pairs: Indices into `samples`, as [pair_count, 2].
        seed: The seed of the hash.
        recorded_splits: The split ID that each sample had when a model was trained, or `UNRECORDED`. The
            lowest in a cluster replaces its hash.
    """
    split_ids = np.array([SPLITS.index(sample.split or "train") for sample in samples])
    missing_splits = [split for split in (VAL, TEST) if split not in split_ids]
    if not missing_splits:
        return split_ids
    target_splits = [TRAIN, *missing_splits]
    exact_pairs = find_equal_pairs(digests, np.arange(len(samples)))
    duplicate_pairs = np.concatenate([exact_pairs, near_duplicate_pairs])
    canonical_indices = find_connected_components(len(samples), duplicate_pairs)
    is_assignable = ~np.isin(canonical_indices, canonical_indices[split_ids != TRAIN])
    assignable_indices = np.flatnonzero(is_assignable).tolist()

    cluster_ids = _find_clusters(samples, duplicate_pairs)
    cluster_hashes: dict[int, SplitHash] = {}
    clusters_by_class: dict[str, set[int]] = defaultdict(set)
    pinned_splits: dict[int, int] = {}
    for index in assignable_indices:
        cluster = cluster_ids[index]
        sample_hash = _hash_sample(samples[index], digests[index], seed)
        cluster_hashes[cluster] = min(cluster_hashes.get(cluster, sample_hash), sample_hash)
        clusters_by_class[samples[index].label].add(cluster)
        if recorded_splits is not None and recorded_splits[index] in target_splits:
            pinned_splits[cluster] = min(pinned_splits.get(cluster, UNRECORDED), recorded_splits[index])

    cluster_splits = _assign_clusters_by_hash(cluster_hashes, target_splits) | pinned_splits
    fixed_clusters = set(pinned_splits)
    for label in sorted(clusters_by_class):
        clusters = sorted(clusters_by_class[label], key=lambda cluster: cluster_hashes[cluster].value)
        _fill_empty_splits(clusters, target_splits, cluster_splits, fixed_clusters)
    split_ids[assignable_indices] = [cluster_splits[cluster_ids[index]] for index in assignable_indices]
    return split_ids


def split_without_duplicates(
    samples: list[Sample], image_index: ImageIndex, seed: int, recorded_splits: IndexArray
) -> IndexArray:
    """Apply `split_indexed_samples`, and exclude each duplicate of an image in a later split."""
    is_test_copy = image_index.find_copies(np.array([sample.split == "test" for sample in samples]))
    # A predefined val split that only repeats test is thereby missing, and is taken from train.
    samples = [
        sample._replace(split="train") if is_copy and sample.split == "val" else sample
        for sample, is_copy in zip(samples, is_test_copy, strict=True)
    ]
    split_ids = split_indexed_samples(samples, image_index, seed, recorded_splits)
    split_ids[(split_ids == TRAIN) & image_index.find_copies(split_ids > TRAIN)] = EXCLUDED
    return split_ids


def find_groups_across_splits(samples: list[Sample]) -> list[str]:
    """Return the sorted names of the groups whose samples are in more than one predefined split."""
    splits_by_group = defaultdict(set)
    for sample in samples:
        if sample.group is not None:
            splits_by_group[sample.group].add(sample.split or "train")
    return sorted(group for group, splits in splits_by_group.items() if len(splits) > 1)


def _find_clusters(samples: list[Sample], duplicate_pairs: IndexArray) -> list[int]:
    """Return the cluster ID of each sample."""
    group_hashes = [xxhash.xxh3_64_intdigest((sample.group or "").encode()) for sample in samples]
    grouped_indices = np.flatnonzero([sample.group is not None for sample in samples])
    group_pairs = find_equal_pairs(np.array(group_hashes, np.uint64), grouped_indices)
    edges = np.concatenate([duplicate_pairs, group_pairs])
    return find_connected_components(len(samples), edges).tolist()


def _hash_sample(sample: Sample, digest: bytes, seed: int) -> SplitHash:
    key = sample.group.encode() if sample.group else digest
    value = xxhash.xxh3_64_intdigest(key, seed) / 2**64
    return SplitHash(is_content_hash=sample.group is None, value=value)


def _assign_clusters_by_hash(
    cluster_hashes: dict[int, SplitHash], target_splits: list[int]
) -> dict[int, int]:
    """Divide [0, 1] among `target_splits` by their fractions, and return the split ID of each cluster."""
    fractions = [SPLIT_FRACTIONS[split] for split in target_splits]
    upper_bounds = np.cumsum(fractions) / sum(fractions)
    hash_values = [split_hash.value for split_hash in cluster_hashes.values()]
    bins = np.searchsorted(upper_bounds[:-1], hash_values).tolist()
    return {cluster: target_splits[index] for cluster, index in zip(cluster_hashes, bins, strict=True)}


def _fill_empty_splits(
    clusters: list[int], target_splits: list[int], cluster_splits: dict[int, int], fixed_clusters: set[int]
) -> None:
    """Move one cluster from a class's largest split to each split in which the class has none.

    Args:
        clusters: The clusters of the class, sorted by hash value.
        target_splits: The split IDs to fill.
        cluster_splits: The split ID of every cluster. Updated in place.
        fixed_clusters: The clusters that must not move. Updated in place, so that a cluster that spans
            several classes moves at most once.
    """
    for destination in sorted(target_splits, key=lambda split: -SPLIT_FRACTIONS[split]):
        clusters_by_split: dict[int, list[int]] = {split: [] for split in target_splits}
        for cluster in clusters:
            clusters_by_split[cluster_splits[cluster]].append(cluster)
        if clusters_by_split[destination]:
            continue
        source = max(target_splits, key=lambda split: len(clusters_by_split[split]))
        # Only train may take the last cluster of another split.
        if len(clusters_by_split[source]) == 1 and destination != TRAIN:
            continue
        candidates = [cluster for cluster in clusters_by_split[source] if cluster not in fixed_clusters]
        if not candidates:
            continue
        # Move the cluster whose hash is closest to the destination's interval.
        cluster = candidates[0] if destination < source else candidates[-1]
        cluster_splits[cluster] = destination
        fixed_clusters.add(cluster)
